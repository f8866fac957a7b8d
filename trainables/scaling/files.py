"""Writes a scaled copy of a trial's saved change."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from trainables.models.given.folder import SCALE_FILE


def write_scaled(change: Path, scale: float, target: Path) -> None:
    """Write the change times `scale`. Where it fades Vanilla, that is scaled too, so that 0 gives Vanilla."""
    shutil.copytree(change, target, ignore=shutil.ignore_patterns("*.safetensors"))
    for file in change.glob("*.safetensors"):
        # An adapter adds B·A, so only B is scaled.
        tensors = {
            name: each if ".lora_A." in name else each * scale for name, each in load_file(file).items()
        }
        save_file(tensors, target / file.name)
    if scale != 1 and (change / SCALE_FILE).exists():
        keep = json.loads((change / SCALE_FILE).read_bytes())
        (target / SCALE_FILE).write_text(json.dumps(max(0.0, 1 + scale * (keep - 1))), encoding="utf-8")
