"""The vision side's output for each image: computed once while it is frozen, and afresh while it trains."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path

import torch
from more_itertools import chunked, map_reduce, padded
from PIL import Image

from trainables.data.pictures import Picture
from trainables.models.adapters import Adapters
from trainables.models.cache.tensors import Cache
from trainables.models.families import Family, ImageTensors
from trainables.models.families.general import General

_MAX_BATCH_SIZE = 32
_PREFETCH = 4  # images that other threads decode ahead
# Where launches count, frozen images are encoded in batches of so many, or of fewer if they are large.
_FIXED_BATCH_SIZE = 16
_FIXED_BATCH_VALUES = _FIXED_BATCH_SIZE * 3 * 336**2


def _shape(image: ImageTensors) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in image.values())


class ImageFeatures:
    """Encodes images under the active adapters. `folder` serves one model, and holds at most `disk` bytes."""

    def __init__(
        self, family: Family, adapters: Adapters, folder: Path | None, disk: int | None, saves_launches: bool
    ) -> None:
        self._family = family
        self._adapters = adapters
        # For the keys of stored results: earlier versions made them from uncapped images.
        self.image_cap: int | None = getattr(family, "image_cap", None)
        tag = f"-{self.image_cap}" if self.image_cap else ""
        # A plugin's family for the same model may have left features of another form.
        tag += "-general" if isinstance(family, General) else ""
        self.processed = Cache(self._process, None, memory=2**28)
        self.base = Cache(self._encode_without_adapters, folder, disk=disk, tag=tag)
        self._adapted: dict[tuple[object, ...], Cache[Picture]] = {}  # for the latest saved vision changes
        self._decoded: dict[Picture, Future[Image.Image]] = {}
        self._encoded_ahead: dict[Picture, ImageTensors] = {}
        # The general family would encode a batch's images one by one.
        self._in_batches = saves_launches and not isinstance(family, General)

    def prepare(self, pictures: Iterable[Picture], cache: Cache[Picture] | None = None) -> None:
        """Compute as many of these images' features as the cache holds, while other threads decode the next."""
        cache = cache or self.base
        pictures = list(pictures)
        missing = cache.missing(pictures)
        if len(missing) > 1:
            with closing(self._prefetch(missing)) as prefetched:
                cache.fill(prefetched, keeping=set(pictures) - set(missing))

    def encode_images(self, rows: Sequence[Sequence[Picture]]) -> list[list[ImageTensors]]:
        """Return the features of each row's images."""
        pictures = list(dict.fromkeys(chain(*rows)))
        if self._adapters.trains_vision:
            self.prepare(pictures, self.processed)
            features = self._encode_with_gradient(pictures)
        else:
            changes = self._adapters.saved_vision_changes
            if changes and changes not in self._adapted:
                self._adapted = {changes: Cache(self._encode_one, None)}
            cache = self._adapted[changes] if changes else self.base
            self.prepare(pictures, cache)
            features = {picture: cache[picture] for picture in pictures}
        return [[features[picture] for picture in row] for row in rows]

    @contextmanager
    def separate_cache(self) -> Iterator[None]:
        """Neither read nor write the shared features, while the backbone's own weights are changed."""
        shared = self.base
        self.base = Cache(self._encode_without_adapters, None)
        try:
            yield
        finally:
            self.base = shared

    def _prefetch(self, pictures: Sequence[Picture]) -> Generator[Picture, None, None]:
        window = 2 * _FIXED_BATCH_SIZE if self._in_batches else 1 + _PREFETCH
        try:
            with ThreadPoolExecutor(_PREFETCH) as threads:
                for index, picture in enumerate(pictures):
                    ahead = pictures[index : index + window]
                    self._decoded = {p: self._decoded.get(p) or threads.submit(p.load) for p in ahead}
                    yield picture
        finally:
            self._decoded, self._encoded_ahead = {}, {}

    def _process(self, picture: Picture) -> ImageTensors:
        decoded = self._decoded.get(picture)
        return self._family.process(decoded.result() if decoded else picture.load())

    def _encode_with_gradient(self, pictures: Iterable[Picture]) -> dict[Picture, ImageTensors]:
        images = {picture: self.processed[picture] for picture in pictures}
        by_shape = map_reduce(images, lambda picture: _shape(images[picture]))
        features: dict[Picture, ImageTensors] = {}
        for group in by_shape.values():
            for batch in chunked(group, _MAX_BATCH_SIZE):
                encoded = self._family.encode_images([images[picture] for picture in batch])
                features.update(zip(batch, encoded, strict=True))
        return features

    @torch.no_grad()
    def _encode_one(self, picture: Picture) -> ImageTensors:
        """Return features that do not depend on which other images were wanted with this one."""
        if not self._in_batches:
            return self._family.encode_images([self._process(picture)])[0]
        if picture not in self._encoded_ahead:
            self._encoded_ahead |= self._encode_with_the_next(picture)
        return self._encoded_ahead.pop(picture)

    def _encode_with_the_next(self, picture: Picture) -> dict[Picture, ImageTensors]:
        """Encode it with the next images of its shape. The shape alone sets the batch's size, and so its rounding."""
        images = {picture: self.processed[picture]}
        values = sum(tensor.numel() for name, tensor in images[picture].items() if name != "ids")
        size = max(1, min(_FIXED_BATCH_SIZE, _FIXED_BATCH_VALUES // values))
        for other in list(self._decoded)[1:size]:
            if other not in self._encoded_ahead and _shape(self.processed[other]) == _shape(images[picture]):
                images[other] = self.processed[other]
        batch = list(padded(images.values(), images[picture], size))
        return dict(zip(images, self._family.encode_images(batch), strict=False))

    def _encode_without_adapters(self, picture: Picture) -> ImageTensors:
        with self._adapters.disabled():
            return self._encode_one(picture)
