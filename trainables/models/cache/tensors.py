"""Tensors that one worker computes and every other reads."""

import math
import os
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load, save, save_file
from torch import Tensor

from trainables.distributed.ranks import Ranks
from trainables.files import atomic_write

Tensors = dict[str, Tensor]
_SUFFIX = ".safetensors"
_KEPT_SHARE = 7 / 8  # of a full folder, so that it is not listed again at every write


class _Quota:
    """Holds a folder to `limit` bytes, however many workers write to it. The least recently used files go first.

    The workers keep a common count of the bytes, since listing a large shared folder takes seconds.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit, self._count = folder, limit, folder / "bytes"
        self._lock = FileLock(folder / "bytes.lock", poll_interval=0.005)

    def recount(self) -> None:
        """The folder may have been filled under another limit, or none."""
        if self._folder.is_dir():
            with self._lock:
                self._count.unlink(missing_ok=True)
                self._reserve(0)

    def write(self, path: Path, data: bytes) -> None:
        if len(data) > self._limit:
            return
        draft = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
        # The draft has its whole size from the start, so that it counts while others write beside it.
        with self._lock:
            self._reserve(len(data))
            draft.touch()
            os.truncate(draft, len(data))
        try:
            with suppress(FileNotFoundError):  # under a very small limit, even a draft can be evicted
                with draft.open("r+b") as file:
                    file.write(data)
                with self._lock:  # a listing would miss a file that is being renamed
                    _mark_used(draft.replace(path))
        finally:
            draft.unlink(missing_ok=True)

    def _reserve(self, size: int) -> None:
        try:
            used = int(self._count.read_bytes())
        except (FileNotFoundError, ValueError):
            used = self._evict(self._limit)
        if used + size > self._limit:
            used = self._evict(min(self._limit * _KEPT_SHARE, self._limit - size))
        self._count.write_bytes(b"%d" % (used + size))

    def _evict(self, room: float) -> int:
        """Remove files until the rest fit into `room`, and return their bytes."""
        files = []
        for path in self._folder.glob(f"*{_SUFFIX}"):
            with suppress(FileNotFoundError):
                facts = path.stat()
                files.append((facts.st_mtime_ns, facts.st_size, path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used <= room:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used


def _mark_used(path: Path) -> None:
    """By the time of its last change, since most mounts record no time of access."""
    with suppress(OSError):  # it has been evicted, or is another user's
        now = time.time_ns()  # the file system's own clock is too coarse to order files
        os.utime(path, ns=(now, now))


def stored(
    folder: Path | None,
    key: str,
    compute: Callable[[], Tensors],
    wait: bool = True,
    quota: _Quota | None = None,
) -> Tensors:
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
    with lock:
        with suppress(FileNotFoundError, SafetensorError):
            return load(path.read_bytes())
        tensors = fresh()
        if quota:
            quota.write(path, save(tensors))
        else:
            with atomic_write(path, durable=False) as draft:
                save_file(tensors, draft)
        return tensors


class _Keyed(Protocol):
    @property
    def key(self) -> str: ...


K = TypeVar("K", bound=_Keyed)


def _size(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


class Cache(Generic[K]):
    """Recently used results stay in `memory` bytes, and in `folder` all of them, or `disk` bytes.

    A `tag` sets its files apart from those that were computed in another way for the same items.
    """

    def __init__(
        self,
        compute: Callable[[K], Tensors],
        folder: Path | None,
        memory: int = 2**30,
        disk: int | None = None,
        tag: str = "",
    ) -> None:
        self._compute, self._folder, self._room, self._tag = compute, folder, memory, tag
        self._recent: OrderedDict[str, Tensors] = OrderedDict()
        self._hits: set[K] = set()  # in memory, of which the folder has not yet heard
        self._quota: _Quota | None = None
        self._capacity: float = math.inf if folder else memory
        if folder and disk is not None:
            self._quota = _Quota(folder, disk)
            self._quota.recount()
            # Each rank of a trial provides for its own rows, all in this one folder.
            self._capacity = max(memory, disk * _KEPT_SHARE / Ranks.current().size)

    def __getitem__(self, item: K) -> Tensors:
        return self._get(item, wait=True)

    def missing(self, items: Iterable[K]) -> list[K]:
        unknown = (item for item in dict.fromkeys(items) if item.key not in self._recent)
        return [item for item in unknown if not ((path := self._path(item)) and path.exists())]

    def provide(self, items: Iterable[K]) -> None:
        """Compute what is missing, but for what another worker is at, so that workers share the load."""
        for item in items:
            self._provided(item)

    def fill(self, items: Iterable[K], keeping: Iterable[K]) -> None:
        """Provide items until the cache is full of them and of `keeping`. More would evict them before use."""
        kept = list(map(self._renew, keeping))
        room, largest = self._capacity - sum(kept), max(kept, default=0)
        for item in items:
            if room < largest:
                return
            size = self._provided(item) or largest
            room, largest = room - size, max(largest, size)

    def _provided(self, item: K) -> int:
        """Returns the item's bytes, or 0 if another worker is at it."""
        with suppress(Timeout):
            return self._renew(item) or _size(self._get(item, wait=False))
        return 0

    def _path(self, item: K) -> Path | None:
        return self._folder and self._folder / f"{item.key}{self._tag}{_SUFFIX}"

    def _renew(self, item: K) -> int:
        """Count an item as just used. Returns its bytes, or 0 if it is missing."""
        if item.key in self._recent:
            return _size(self[item])
        if path := self._path(item):
            with suppress(FileNotFoundError):
                size = path.stat().st_size
                self._mark_used(item)
                return size
        return 0

    def _mark_used(self, item: K) -> None:
        if self._quota and (path := self._path(item)):
            _mark_used(path)

    def _get(self, item: K, wait: bool) -> Tensors:
        if item.key in self._recent:
            self._recent.move_to_end(item.key)
            if self._quota:
                self._hits.add(item)
            return self._recent[item.key]
        # Hits are passed on only here, before anything is evicted, so that a hit costs no call to the disk.
        while self._hits:
            self._mark_used(self._hits.pop())
        tensors = stored(self._folder, item.key + self._tag, lambda: self._compute(item), wait, self._quota)
        self._mark_used(item)
        self._recent[item.key] = tensors
        self._room -= _size(tensors)
        while self._room < 0:
            self._room += _size(self._recent.popitem(last=False)[1])
        return tensors
