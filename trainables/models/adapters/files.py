"""Reads a saved change from its folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft.tuners.tuners_utils import check_target_module_exists
from safetensors.torch import load_file
from torch import Tensor, nn

from trainables.keys import file_key, key_of
from trainables.models.adapters.full import FullWeights, WithProjector, as_delta
from trainables.models.adapters.in_peft import PeftLayers
from trainables.models.adapters.matrix import WEIGHTS_FILE, LoraMatrix, Shapes, joined, tensor_names
from trainables.models.changes import PRUNED_FILE, Change, Pruning
from trainables.models.families import Family
from trainables.models.given.checkpoint import is_checkpoint
from trainables.models.given.folder import CONFIG, DELTAS_FILE, SCALE_FILE, AdapterFolder
from trainables.models.given.loader import ReplacementLoader
from trainables.models.given.tensors import Names, SavedAdapter, read_adapter
from trainables.models.lora import Lora
from trainables.models.source import Source


class Reader:
    """`modules` are the backbone's own, by name."""

    def __init__(self, family: Family, source: Source, modules: Mapping[str, Any], peft: PeftLayers) -> None:
        self._family = family
        self._network = family.network
        self._modules = modules
        self._peft = peft
        self._replacements = ReplacementLoader(family, source, modules)

    def read(self, folder: Path, name: str, is_lowest: bool) -> Change:
        if is_checkpoint(folder):
            assert is_lowest  # a whole checkpoint is Vanilla
            return self._replacements.of_checkpoint(name, folder)
        files = (folder / file for file in (PRUNED_FILE, DELTAS_FILE, WEIGHTS_FILE, CONFIG, SCALE_FILE))
        key = key_of([file_key(file) for file in files if file.exists()])
        if (folder / PRUNED_FILE).exists():
            neurons = json.loads((folder / PRUNED_FILE).read_bytes())
            return Pruning(name=name, folder=folder, key=key, neurons=neurons)
        scale = json.loads((folder / SCALE_FILE).read_bytes()) if (folder / SCALE_FILE).exists() else 1
        about: dict[str, Any] = {"name": name, "folder": folder, "key": key, "vanilla_scale": scale}
        full = FullWeights(deltas=self._deltas(folder), **about) if (folder / DELTAS_FILE).exists() else None
        if full and not (folder / CONFIG).exists():
            return full

        adapter = read_adapter(AdapterFolder.read(folder), Names(self._network, self._modules))
        if adapter.folder.beyond_lora:
            if not is_lowest:
                advice = "Merge the lower one into the model first."
                adapter.folder.require_lora("An adapter on top of another", advice)
            return self._replacements.of_adapter(name, adapter)
        if adapter.folder.weights.name != WEIGHTS_FILE:
            about["key"] = adapter.folder.key
        shapes = self._shapes_if_uniform(adapter)
        if shapes is None:
            return self._peft.load(adapter, **about)
        about["shapes"] = shapes
        about["matrix"] = joined(adapter.tensors, shapes).to(self._network.device)
        about["lora"] = Lora(adapter.config.r, adapter.config.lora_alpha)
        if full:
            return WithProjector(projector=full, in_language_model=False, **about)
        return LoraMatrix(in_language_model=all(map(self._family.in_language_model, shapes)), **about)

    def _deltas(self, folder: Path) -> dict[str, Tensor]:
        deltas = {}
        # On a CPU the file stays mapped, so an export does not have to hold it.
        for layer, values in load_file(folder / DELTAS_FILE).items():
            in_language_model = self._family.in_language_model(layer)
            deltas[layer] = as_delta(
                values.to(self._network.device), self._modules[layer], False, in_language_model
            )
        return deltas

    def _shapes_if_uniform(self, adapter: SavedAdapter) -> Shapes | None:
        """Return the layers of an adapter with one rank and one factor, on linear layers that it fits exactly.

        Any other is for PEFT to run, or to refuse.
        """
        config = adapter.config
        options = ("rank_pattern", "alpha_pattern", "use_rslora", "lora_bias", "fan_in_fan_out")
        if not config.target_modules or any(getattr(config, option) for option in options):
            return None
        layers = {n: module for n, module in self._modules.items() if check_target_module_exists(config, n)}
        if not layers or any(type(layer) is not nn.Linear for layer in layers.values()):
            return None
        expected: dict[str, tuple[int, int]] = {}
        for name, layer in layers.items():
            a, b = tensor_names(name)
            expected |= {a: (config.r, layer.in_features), b: (layer.out_features, config.r)}
        if expected != {name: tuple(tensor.shape) for name, tensor in adapter.tensors.items()}:
            return None
        return {name: (layer.in_features, layer.out_features) for name, layer in layers.items()}
