"""Loads a user's adapter or whole checkpoint on a second network, and keeps what differs from the backbone."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from trainables.models.families import Family
from trainables.models.given import checkpoint
from trainables.models.given.replacement import Replacement, differences, load_on_copy
from trainables.models.given.tensors import Names, SavedAdapter
from trainables.models.memory import is_partitioned


class ReplacementLoader:
    """`source` is the backbone's `Source`, and `backbone` its modules by name. No change may be on meanwhile."""

    def __init__(self, family: Family, source: Any, backbone: Mapping[str, nn.Module]) -> None:
        self._family = family
        self._network = family.network
        self._source = source
        self._backbone = backbone
        self.latest: Replacement | None = None  # kept, since it is slow to load again

    def of_adapter(self, name: str, adapter: SavedAdapter) -> Replacement:
        folder = adapter.folder
        if is_partitioned(self._network):
            folder.require_lora_for_zero3()

        def load() -> Any:
            # PiSSA's decompositions are slow on a CPU. Other adapters need no second model on the GPU.
            device = self._network.device if folder.rewrites_backbone else "cpu"
            network = self._source.load(self._network.dtype)[0].to(device)
            load_on_copy(adapter, network, Names(self._network, self._backbone), self._family.projector)
            return network

        return self._cached(name, folder.path, folder.key, load)

    def of_checkpoint(self, name: str, folder: Path) -> Replacement:
        if is_partitioned(self._network):
            raise checkpoint.not_under_zero3(folder)

        def load() -> Any:
            with self._source.with_weights_of(folder) as source:
                return source.load(self._network.dtype)[0]

        replacement = self._cached(name, folder, checkpoint.checkpoint_key(folder), load)
        if not replacement.changed:
            raise checkpoint.is_its_base(folder)
        return replacement

    def _cached(self, name: str, folder: Path, key: str, load: Callable[[], Any]) -> Replacement:
        if self.latest is None or (self.latest.folder, self.latest.key) != (folder, key):
            self.latest = None  # its memory is needed for the next
            layers, weights = differences(folder, load(), self._backbone, self._network.device)
            self.latest = Replacement(
                name=name, folder=folder, key=key, backbone=self._backbone, wrappers=layers, weights=weights
            )
        return self.latest
