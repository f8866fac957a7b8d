"""The vision side's output for each image: computed once while it is frozen, and afresh while it trains."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from trainables.data.pictures import Picture
from trainables.models.adapters import Adapters
from trainables.models.families import Family
from trainables.models.stored import Tensors as Seen
from trainables.models.stored import stored

_MOST_IMAGES_A_PASS = 32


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
        seen = self._recent[picture.key] = stored(self._folder, picture.key, lambda: self._compute(picture))
        self._room -= _size(seen)
        while self._room < 0:
            self._room += _size(self._recent.popitem(last=False)[1])
        return seen


class Eyes:
    """Gives each image as the adapters that are switched on see it."""

    def __init__(self, family: Family, adapters: Adapters, folder: Path | None) -> None:
        self._family, self._adapters = family, adapters
        self.processed = FeatureCache(lambda picture: family.process(picture.load()), None, memory=2**28)
        self.plain = FeatureCache(self._see_without_adapters, folder)
        self._adapted: tuple[tuple[Path, ...], FeatureCache] | None = None

    def see(self, pictures: Iterable[Picture]) -> dict[Picture, Seen]:
        distinct, changes = dict.fromkeys(pictures), self._adapters.vision_changes
        if changes is None:
            return self._see_afresh(distinct)
        if changes and (self._adapted is None or self._adapted[0] != changes):
            self._adapted = changes, FeatureCache(self._see_alone, None)
        cache = self._adapted[1] if changes and self._adapted else self.plain
        return {picture: cache[picture] for picture in distinct}

    def _see_afresh(self, pictures: Iterable[Picture]) -> dict[Picture, Seen]:
        alike = defaultdict(list)
        for picture in pictures:
            image = self.processed[picture]
            alike[tuple(tensor.shape for tensor in image.values())].append((picture, image))
        seen: dict[Picture, Seen] = {}
        for group in alike.values():
            for start in range(0, len(group), _MOST_IMAGES_A_PASS):
                own, images = zip(*group[start : start + _MOST_IMAGES_A_PASS], strict=True)
                seen.update(zip(own, self._family.see(list(images)), strict=True))
        return seen

    @torch.no_grad()
    def _see_alone(self, picture: Picture) -> Seen:
        # One image at a time, so that its features do not depend on which others were wanted with it.
        return self._family.see([self._family.process(picture.load())])[0]

    def _see_without_adapters(self, picture: Picture) -> Seen:
        with self._adapters.bare():
            return self._see_alone(picture)
