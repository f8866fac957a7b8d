"""Tensors that one worker computes and every other reads."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from trainables.files import whole
from trainables.ranks import Ranks

Tensors = dict[str, Tensor]
_SUFFIX = ".safetensors"


def stored(folder: Path | None, key: str, compute: Callable[[], Tensors], wait: bool = True) -> Tensors:
    """What `compute` gives, on the CPU, from `folder` if it lies there whole.

    Without `wait`, it raises Timeout where another worker is at it.
    """

    def fresh() -> Tensors:
        return {name: tensor.detach().cpu().contiguous().clone() for name, tensor in compute().items()}

    if folder is None:
        return fresh()
    path = folder / f"{key}{_SUFFIX}"
    with suppress(FileNotFoundError, SafetensorError):
        return load(path.read_bytes())
    folder.mkdir(parents=True, exist_ok=True)
    # Workers want the same things in the same order; the lock has one compute while the others wait.
    lock = FileLock(folder / f"{key[:2]}.lock", timeout=-1 if wait else 0, poll_interval=0.005)
    with nullcontext() if Ranks.current().interdependent else lock:
        with suppress(FileNotFoundError, SafetensorError):
            return load(path.read_bytes())
        tensors = fresh()
        with whole(path, durable=False) as draft:
            save_file(tensors, draft)
        return tensors


class _Keyed(Protocol):
    @property
    def key(self) -> str: ...


K = TypeVar("K", bound=_Keyed)


def _size(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


class Cache(Generic[K]):
    """Recently used results stay in `memory` bytes, and all of them in `folder`, or the newest `disk` bytes."""

    def __init__(
        self,
        compute: Callable[[K], Tensors],
        folder: Path | None,
        memory: int = 2**30,
        disk: int | None = None,
    ) -> None:
        self._compute, self._folder, self._room, self._disk = compute, folder, memory, disk
        self._recent: OrderedDict[str, Tensors] = OrderedDict()
        self._written = disk or 0  # since the folder was last trimmed

    def __getitem__(self, item: K) -> Tensors:
        return self._get(item, wait=True)

    def missing(self, items: Iterable[K]) -> list[K]:
        unknown = (item for item in dict.fromkeys(items) if item.key not in self._recent)
        return [i for i in unknown if not (self._folder and (self._folder / f"{i.key}{_SUFFIX}").exists())]

    def provide(self, items: Iterable[K]) -> None:
        """Compute what is missing, but for what another worker is at, so that workers share the load."""
        for item in items:
            if self.missing([item]):
                with suppress(Timeout):
                    self._get(item, wait=False)

    def _get(self, item: K, wait: bool) -> Tensors:
        if item.key in self._recent:
            self._recent.move_to_end(item.key)
            return self._recent[item.key]
        tensors = self._recent[item.key] = stored(self._folder, item.key, lambda: self._fresh(item), wait)
        self._room -= _size(tensors)
        while self._room < 0:
            self._room += _size(self._recent.popitem(last=False)[1])
        return tensors

    def _fresh(self, item: K) -> Tensors:
        tensors = self._compute(item)
        self._written += _size(tensors)
        if self._folder and self._disk and self._written > self._disk / 16:
            self._written = 0
            _trim(self._folder, self._disk * 7 // 8)
        return tensors


def _trim(folder: Path, room: int) -> None:
    """Remove the oldest files until the rest fit."""
    files = []
    for entry in os.scandir(folder):
        if entry.name.endswith(_SUFFIX) and not entry.name.startswith("."):
            with suppress(FileNotFoundError):  # another worker trims too
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(files, reverse=True):
        if (room := room - size) < 0:
            Path(path).unlink(missing_ok=True)
