"""A user's LoRA adapter that no single matrix holds, such as one with ranks by layer. PEFT's own layers run it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor

from trainables.errors import InputError
from trainables.models.changes import Change
from trainables.models.given.tensors import PREFIX, SavedAdapter


@dataclass(eq=False, kw_only=True)
class PeftAdapter(Change):
    wrappers: dict[str, Any] = field(default_factory=dict, repr=False)  # PEFT's, by the layer that each wraps
    scalings: dict[str, float] = field(default_factory=dict, repr=False)  # PEFT's own factor in each

    @property
    def layers(self) -> list[str]:
        return list(self.wrappers)

    def factors(self) -> Iterator[tuple[str, Tensor, Tensor, Tensor | None]]:
        """Yield each layer with its A, and with its B and B's bias times PEFT's factor."""
        for layer, wrapper in self.wrappers.items():
            b, scaling = wrapper.lora_B[self.name], self.scalings[layer]
            bias = None if b.bias is None else b.bias * scaling
            yield layer, wrapper.lora_A[self.name].weight, b.weight * scaling, bias


def _layer_of(tensor: str) -> str:
    return tensor.removeprefix(PREFIX).partition(".lora_")[0]


class PeftLayers:
    """PEFT's wrappers around a network's layers, which stay there once an adapter has needed them."""

    def __init__(self, network: Any, modules: Mapping[str, Any]) -> None:
        self._network = network
        self._modules = modules
        self._peft_model: Any = None
        self._wrappers: dict[str, Any] = {}

    def load(self, saved: SavedAdapter, **about: Any) -> PeftAdapter:
        adapter = PeftAdapter(**about)
        misfit = f"The adapter in {adapter.folder} does not fit this model"
        tensors = saved.tensors
        unmatched = {name for name in tensors if _layer_of(name) not in self._modules}
        if not unmatched:
            try:
                self._add(adapter, saved.config)
            except ValueError as error:
                raise InputError(f"{misfit}. PEFT says: {str(error)[:400]}") from None
            weights = {
                PREFIX + name.replace(f".{adapter.name}.", "."): weight
                for name, weight in self._network.named_parameters()
                if f".{adapter.name}." in name
            }
            # PEFT would load such an adapter without a word, and it would do nothing.
            unmatched = tensors.keys() ^ weights.keys()
            unmatched = unmatched or {name for name in tensors if tensors[name].shape != weights[name].shape}
            if unmatched:
                self.delete(adapter)
        if unmatched:
            raise InputError(f"{misfit}: {len(unmatched)} tensors have no match, such as {min(unmatched)}.")
        for name, weight in weights.items():
            weight.data.copy_(tensors[name])
        return adapter

    def switch(self, scales: Mapping[PeftAdapter, float]) -> None:
        """Put these adapters on, each times its factor, and take all others off."""
        for adapter, scale in scales.items():
            for layer, wrapper in adapter.wrappers.items():
                wrapper.scaling[adapter.name] = scale * adapter.scalings[layer]
        # PEFT's set_adapter also rewrites requires_grad, which must hold still between forward and backward.
        for wrapper in self._wrappers.values():
            wrapper._active_adapter = [adapter.name for adapter in scales]

    def delete(self, adapter: PeftAdapter) -> None:
        self._keeping_what_trains(lambda: self._peft_model.base_model.delete_adapter(adapter.name))

    def _add(self, adapter: PeftAdapter, config: Any) -> None:
        def add() -> None:
            if self._peft_model is None:
                self._peft_model = PeftModel(self._network, config, adapter.name)
            else:
                self._peft_model.add_adapter(adapter.name, config)

        self._keeping_what_trains(add)
        modules = self._network.named_modules()
        self._wrappers = {name: module for name, module in modules if isinstance(module, LoraLayer)}
        adapter.wrappers = {n: layer for n, layer in self._wrappers.items() if adapter.name in layer.scaling}
        adapter.scalings = {name: layer.scaling[adapter.name] for name, layer in adapter.wrappers.items()}

    def _keeping_what_trains(self, call: Callable[[], None]) -> None:
        """Make a call in which PEFT freezes and unfreezes weights as it sees fit, and undo that."""
        trained = [weight for weight in self._network.parameters() if weight.requires_grad]
        try:
            call()
        finally:
            self._network.requires_grad_(False).eval()
            for weight in trained:
                weight.requires_grad_(True)
