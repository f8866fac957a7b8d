"""Tensors that one worker computes and every other reads."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from trainables.files import whole
from trainables.ranks import Ranks

Tensors = dict[str, Tensor]


def stored(folder: Path | None, key: str, compute: Callable[[], Tensors]) -> Tensors:
    """What `compute` gives, on the CPU, from `folder` if it lies there whole."""

    def fresh() -> Tensors:
        return {name: tensor.detach().cpu().contiguous().clone() for name, tensor in compute().items()}

    if folder is None:
        return fresh()
    path = folder / f"{key}.safetensors"
    folder.mkdir(parents=True, exist_ok=True)
    # Workers want the same things in the same order; the lock has one compute while the others wait.
    lock = FileLock(folder / f"{key[:2]}.lock", poll_interval=0.005)
    with nullcontext() if Ranks.current().interdependent else lock:
        try:
            return load(path.read_bytes())
        except (FileNotFoundError, SafetensorError):
            tensors = fresh()
            with whole(path, durable=False) as draft:
                save_file(tensors, draft)
            return tensors
