"""The kinds of change that can lie on a backbone, and what a stack of them comes to in its weights."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from trainables.models.families import OUTPUTS

PRUNED_FILE = "pruned.json"
DELTAS_FILE = "weight_deltas.safetensors"

Neurons = Mapping[
    str, Sequence[int]
]  # a layer's name stands for its inputs, and with OUTPUTS for its outputs
IsActive = Callable[[], bool]


@dataclass(eq=False, kw_only=True)
class Change:
    name: str
    folder: Path | None = None  # None for the trial's change
    key: str = ""  # of a saved change's content
    on_vision: bool = False
    vanilla_scale: float = 1  # the factor on the lowest change, for as long as this one is on above it
    hooks: ExitStack = field(default_factory=ExitStack)  # closing it takes the change off the network

    @property
    def layers(self) -> list[str]:
        """The modules that it changes."""
        raise NotImplementedError

    def attach(self, network: Any, is_active: IsActive) -> None:
        """Put the change on the network, with whatever undoes that in `hooks`."""


@dataclass(eq=False, kw_only=True)
class Pruning(Change):
    """Holds neurons at 0."""

    neurons: Neurons

    @property
    def layers(self) -> list[str]:
        return [place.removesuffix(OUTPUTS) for place in self.neurons]

    def attach(self, network: Any, is_active: IsActive) -> None:
        def zero_inputs(indices: Tensor, layer: Any, inputs: tuple[Tensor, ...]) -> Tensor | None:
            return inputs[0].index_fill(-1, indices, 0) if is_active() else None

        def zero_outputs(indices: Tensor, layer: Any, inputs: Any, output: Tensor) -> Tensor | None:
            return output.index_fill(-1, indices, 0) if is_active() else None

        for place, neurons in self.neurons.items():
            layer = network.get_submodule(place.removesuffix(OUTPUTS))
            indices = torch.tensor(neurons, device=network.device)
            if place.endswith(OUTPUTS):
                self.hooks.enter_context(layer.register_forward_hook(partial(zero_outputs, indices)))
            else:
                self.hooks.enter_context(layer.register_forward_pre_hook(partial(zero_inputs, indices)))

    def save(self, folder: Path) -> None:
        (folder / PRUNED_FILE).write_text(json.dumps(self.neurons), encoding="utf-8")


@dataclass(eq=False, kw_only=True)
class FullWeights(Change):
    """Adds a whole matrix, in fp32, to the weight of each of some linear layers.

    A delta has the gradient of the weight itself, so training it from 0 is training that weight.
    """

    deltas: Mapping[str, nn.Parameter]  # by layer

    @property
    def layers(self) -> list[str]:
        return list(self.deltas)

    @property
    def weights(self) -> list[Any]:
        """The parameters that train."""
        return list(self.deltas.values())

    def named(self, like_weights: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return the weights, or their gradients or masks, by layer."""
        return dict(zip(self.deltas, like_weights, strict=True))

    def attach(self, network: Any, is_active: IsActive) -> None:
        def add(delta: Tensor, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
            # Added to the weight itself, a small delta would be lost to half precision.
            return output + nn.functional.linear(inputs[0], delta.to(output.dtype)) if is_active() else None

        attribute = f"delta_{self.name}"
        for name, delta in self.deltas.items():
            layer = network.get_submodule(name)
            layer.register_parameter(attribute, delta)
            self.hooks.callback(delattr, layer, attribute)
            self.hooks.enter_context(layer.register_forward_hook(partial(add, delta)))

    def save(self, folder: Path) -> None:
        # Copies, since under ZeRO the deltas are views of one buffer, which safetensors refuses.
        copies = {name: delta.detach().to("cpu", copy=True) for name, delta in self.deltas.items()}
        save_file(copies, folder / DELTAS_FILE)


def faded(base: Tensor, tuned: Tensor, scale: float) -> Tensor:
    """Return base + scale · (tuned − base) in fp32. What the fine-tuning left alone stays as it is, bit for bit."""
    if scale == 1 or not tuned.is_floating_point():
        return tuned
    return base.to(tuned.device, torch.float32).lerp(tuned.float(), scale)


class Mergeable(Protocol):
    """A change that gives its own merged tensors."""

    @property
    def changed(self) -> set[str]: ...

    def merged(self, name: str) -> Tensor | None: ...


@dataclass(frozen=True)
class Merger:
    """Merges a stack of changes into the backbone's tensors, one at a time."""

    factors: Mapping[str, tuple[Tensor, Tensor]]
    deltas: Sequence[Mapping[str, Tensor]]
    pruned: Neurons
    biases: Mapping[str, Tensor]  # what adapters with `lora_bias` add, by layer
    lowest: Mergeable | None
    vanilla_scale: float = 1  # the factor on `lowest`. `factors` and `biases` have it in them.

    @property
    def changed(self) -> set[str]:
        """The names of the tensors that the stack changes. A layer may lack the bias that is named."""
        layers = {place.removesuffix(OUTPUTS) for place in self.pruned}.union(self.factors, *self.deltas)
        names = {f"{layer}.weight" for layer in layers} | {f"{layer}.bias" for layer in self.biases}
        return names | (self.lowest.changed if self.lowest else set())

    @torch.no_grad()
    def merge(self, name: str, tensor: Tensor) -> Tensor:
        """Return a layer's weight or bias with every change in it, summed in fp32. It may overwrite `tensor`."""
        layer, _, kind = name.rpartition(".")
        if self.lowest and (replaced := self.lowest.merged(name)) is not None:
            tensor = faded(tensor, replaced, self.vanilla_scale)
        if kind == "bias" and layer in self.biases:
            tensor = tensor.float().add_(self.biases[layer])
        if kind == "weight":
            if layer in self.factors:
                a, b = self.factors[layer]
                tensor = tensor.float().add_((b.flatten(1) @ a.flatten(1)).view_as(tensor))
            for deltas in self.deltas:
                if layer in deltas:
                    tensor = tensor.float().add_(deltas[layer])
            if layer in self.pruned:
                tensor[:, list(self.pruned[layer])] = 0
        if layer + OUTPUTS in self.pruned:
            tensor[list(self.pruned[layer + OUTPUTS])] = 0
        return tensor
