"""Writes a scaled copy of a trial's saved change."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from trainables.models.given.folder import REWRITE_FILE, SCALE_FILE


def write_scaled(change: Path, scale: float, target: Path) -> None:
    """Write the change times `scale`. Where it fades Vanilla, that is scaled too, so that 0 gives Vanilla."""
    shutil.copytree(change, target, ignore=shutil.ignore_patterns("*.safetensors"))
    scaled = _moved_back if (change / REWRITE_FILE).exists() else _scaled
    for file in change.glob("*.safetensors"):
        tensors = {name: scaled(name, tensor, scale) for name, tensor in load_file(file).items()}
        save_file(tensors, target / file.name)
    if scale != 1 and (change / SCALE_FILE).exists():
        keep = json.loads((change / SCALE_FILE).read_bytes())
        (target / SCALE_FILE).write_text(json.dumps(max(0.0, 1 + scale * (keep - 1))), encoding="utf-8")


def _scaled(name: str, tensor: Tensor, scale: float) -> Tensor:
    """An adapter adds B·A, so only B is scaled."""
    return tensor if ".lora_A." in name else tensor * scale


def _moved_back(name: str, tensor: Tensor, scale: float) -> Tensor:
    """Move a rewritten factor toward Vanilla's. A mix of the two products would hold Vanilla's ranks as they were."""
    if ".lora_A." in name:
        old, new = tensor.chunk(2)
        return torch.cat([old, old.lerp(new, scale)])
    negated, new = tensor.chunk(2, dim=1)
    return torch.cat([negated, (-negated).lerp(new, scale)], dim=1)
