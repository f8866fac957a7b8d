"""The frozen vision side's output for each image, computed once and shared by every worker."""

from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from trainables.data.pictures import Picture
from trainables.files import whole

Seen = dict[str, Tensor]


def _size(seen: Seen) -> int:
    return sum(tensor.nbytes for tensor in seen.values())


class FeatureCache:
    """Recently used features stay in memory, and all of them in `folder`, which serves one model."""

    def __init__(self, compute: Callable[[Picture], Seen], folder: Path | None, memory: int = 2**30) -> None:
        self._compute, self._folder, self._room = compute, folder, memory
        self._recent: OrderedDict[str, Seen] = OrderedDict()

    def __getitem__(self, picture: Picture) -> Seen:
        if picture.key in self._recent:
            self._recent.move_to_end(picture.key)
            return self._recent[picture.key]
        seen = self._recent[picture.key] = self._fetch(picture)
        self._room -= _size(seen)
        while self._room < 0:
            self._room += _size(self._recent.popitem(last=False)[1])
        return seen

    def _fetch(self, picture: Picture) -> Seen:
        if self._folder is None:
            return self._compute(picture)
        path = self._folder / f"{picture.key}.safetensors"
        self._folder.mkdir(parents=True, exist_ok=True)
        # Workers meet the same images in the same order; the lock has one compute while the others wait.
        with FileLock(self._folder / f"{picture.key[:2]}.lock", poll_interval=0.005):
            try:
                return load(path.read_bytes())
            except (FileNotFoundError, SafetensorError):
                seen = self._compute(picture)
                with whole(path) as draft:
                    save_file(seen, draft)
                return seen
