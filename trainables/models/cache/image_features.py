"""The vision side's output for each image: computed once while it is frozen, and afresh while it trains."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import torch
from PIL import Image

from trainables.data.pictures import Picture
from trainables.models.adapters import Adapters
from trainables.models.cache.tensors import Cache
from trainables.models.cache.tensors import Tensors as Seen
from trainables.models.families import Family

_MOST_IMAGES_A_PASS = 32
_DECODED_AHEAD = 4


class ImageFeatures:
    """Gives each image as the adapters that are switched on see it.

    `folder` serves one model, and holds at most `disk` bytes of features.
    """

    def __init__(
        self, family: Family, adapters: Adapters, folder: Path | None, disk: int | None = None
    ) -> None:
        self._family, self._adapters = family, adapters
        # For the keys of stored results: earlier versions made them from uncapped images.
        self.image_cap: int | None = getattr(family, "image_cap", None)
        tag = f"-{self.image_cap}" if self.image_cap else ""
        self.processed = Cache(self._process, None, memory=2**28)
        self.plain = Cache(self._see_without_adapters, folder, disk=disk, tag=tag)
        self._adapted: tuple[tuple[Path, ...], Cache[Picture]] | None = None
        self._decoded: dict[Picture, Future[Image.Image]] = {}

    def prepare(self, pictures: Iterable[Picture], cache: Cache[Picture] | None = None) -> None:
        """Have as many of these images' features computed as fit, while other threads decode the next ones."""
        cache, wanted = cache or self.plain, list(pictures)
        if len(missing := cache.missing(wanted)) > 1:
            with closing(self._decoding(missing)) as decoding:
                cache.fill(decoding, keeping=set(wanted) - set(missing))

    def _decoding(self, pictures: Sequence[Picture]) -> Generator[Picture, None, None]:
        try:
            with ThreadPoolExecutor(_DECODED_AHEAD) as threads:
                for at, picture in enumerate(pictures):
                    ahead = pictures[at : at + 1 + _DECODED_AHEAD]
                    self._decoded = {own: self._decoded.get(own) or threads.submit(own.load) for own in ahead}
                    yield picture
        finally:
            self._decoded = {}

    def _process(self, picture: Picture) -> Seen:
        decoded = self._decoded.get(picture)
        return self._family.process(decoded.result() if decoded else picture.load())

    def encode_images(self, pictures: Iterable[Picture]) -> dict[Picture, Seen]:
        distinct, changes = dict.fromkeys(pictures), self._adapters.vision_changes
        if changes is None:
            self.prepare(distinct, self.processed)
            return self._see_afresh(distinct)
        if changes and (self._adapted is None or self._adapted[0] != changes):
            self._adapted = changes, Cache(self._see_alone, None)
        cache = self._adapted[1] if changes and self._adapted else self.plain
        self.prepare(distinct, cache)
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
        return self._family.see([self._process(picture)])[0]

    def _see_without_adapters(self, picture: Picture) -> Seen:
        with self._adapters.bare():
            return self._see_alone(picture)
