"""Gets a hub model's weights to the workers of a cluster, with one download where storage is shared."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from sweeper.runtime.cluster import nodes
from sweeper.store.folder import RunFolder
from trainables.models.source import Source


class SharedWeights:
    """Shares the driver's copy of each hub model, which it has downloaded to pin the version."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._copies: dict[str, Path] = {}

    def __call__(self, source: Source) -> Source:
        """Return the source as a worker should get it."""
        if source.path is not None:
            return source
        if source.version not in self._copies:
            self._copies[source.version] = self._shared_copy(source)
        return replace(source, shared_copy=self._copies[source.version], token=_drivers_token())

    def _shared_copy(self, source: Source) -> Path:
        downloaded = source.folder()
        if nodes.all_see(downloaded) or not isinstance(self._folder.path, Path):
            return downloaded  # a node that does not see it downloads the model itself
        copy = self._folder.scratch / "weights" / source.version  # removed when the run ends
        source.copy_files(copy)
        return copy


def _drivers_token() -> Callable[[], str] | None:
    """Pass the hub token through Ray's object store, since Ray logs a job's arguments and environment."""
    import ray
    from huggingface_hub import get_token

    token = get_token()
    return partial(ray.get, ray.put(token)) if token else None
