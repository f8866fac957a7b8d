"""The precision that a checkpoint is stored and served in. Needs no torch."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open

from trainables.models.damage import read_config
from trainables.models.files import weight_files
from trainables.models.given.checkpoint import is_checkpoint
from trainables.models.source import Source

TORCH_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
DTYPE_KEYS = ("dtype", "torch_dtype")  # of config.json. Older versions of transformers write the second.
_IN_FILES = {"F64": "fp32", "F32": "fp32", "BF16": "bf16", "F16": "fp16"}


def given_precision(source: Source, adapters: Sequence[Path]) -> str:
    """Return the precision of a whole Vanilla, or else of the base under the adapters."""
    return stored_precision(adapters[0] if adapters and is_checkpoint(adapters[0]) else source.folder())


def stored_precision(folder: Path) -> str:
    """Return fp32, bf16 or fp16: that of most of a checkpoint's weights, so that a few norms in fp32 do not decide.

    Files in fp32 whose config names 16 bits count as that, since transformers and servers round them on loading.
    """
    counts = weight_counts(folder)
    in_files = max(counts, key=counts.__getitem__, default="fp32")
    if in_files != "fp32":
        return in_files
    return declared_precision(read_config(folder / "config.json")) or in_files


def weight_counts(folder: Path) -> Counter[str]:
    """Return how many numbers a checkpoint holds in each precision. Only the files' headers are read."""
    counts: Counter[str] = Counter()
    for file in weight_files(folder):
        with safe_open(file, "numpy") as opened:
            for tensor in map(opened.get_slice, opened.offset_keys()):
                if tensor.get_dtype() in _IN_FILES:
                    counts[_IN_FILES[tensor.get_dtype()]] += math.prod(tensor.get_shape())
    return counts


def declared_precision(config: dict[str, Any]) -> str | None:
    """Return what a loader's "auto" reads from a config: the model's own dtype, or else its language model's."""
    parts = config, config.get("text_config") or {}
    declared = next((part[key] for part in parts for key in DTYPE_KEYS if part.get(key)), None)
    return next((precision for precision, name in TORCH_NAMES.items() if name == declared), None)
