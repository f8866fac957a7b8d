"""An erasure folder's `model/`: its hash, and the copy that a request starts from."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from trainables.files import unfinished

MODEL = "model"
# Weights that PEFT, transformers or LLaVA's scripts have pickled. A trainer's own state is none of these.
_PICKLED = ("*model*.bin", "non_lora_*.bin", "non_lora_*.pt*", "mm_projector.bin", "mm_projector.pt*")


def files_hash(files: Sequence[Path]) -> str | None:
    """Return what `cat FILES | sha256sum` prints, or None where there are none."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as opened:
            hashlib.file_digest(opened, lambda: digest)
    return digest.hexdigest() if files else None


def weights_hash(folder: Path) -> str | None:
    """Return the hash of the `*.safetensors`, and after them of any pickled weights."""
    return files_hash(_safetensors(folder) + _pickles(folder))


def has_weights(folder: Path, recorded: str | None) -> bool:
    """Say whether a folder has the weights with a hash from the ledger. The first format left pickles out."""
    if recorded is None:
        return False
    if weights_hash(folder) == recorded:
        return True
    return bool(_pickles(folder)) and files_hash(_safetensors(folder)) == recorded


def _safetensors(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))


def _pickles(folder: Path) -> list[Path]:
    return sorted({file for pattern in _PICKLED for file in folder.glob(pattern)})


def keep_copy(source: Path, target: Path) -> None:
    """Keep a model under another name, without taking room where the disk has hard links."""
    with unfinished(target) as work:
        copy = work / MODEL
        try:
            shutil.copytree(source, copy, copy_function=os.link)
        except OSError:
            shutil.rmtree(copy, ignore_errors=True)
            shutil.copytree(source, copy)
        shutil.rmtree(target, ignore_errors=True)
        copy.rename(target)
