"""The kinds of change that can lie on a backbone, and what a stack of them comes to in its weights."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from trainables.models.families import OUTPUTS

PRUNED_FILE = "pruned.json"

Neurons = Mapping[
    str, Sequence[int]
]  # a layer's name stands for its inputs, and with OUTPUTS for its outputs
Scale = Callable[[], float]  # a change's factor in the model that is in effect, and 0 while it is off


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

    def attach(self, network: Any, scale: Scale) -> None:
        """Put the change on the network, with whatever undoes that in `hooks`."""


@dataclass(eq=False, kw_only=True)
class Pruning(Change):
    """Holds neurons at 0."""

    neurons: Neurons

    @property
    def layers(self) -> list[str]:
        return [place.removesuffix(OUTPUTS) for place in self.neurons]

    def attach(self, network: Any, scale: Scale) -> None:
        def zero_inputs(indices: Tensor, layer: Any, inputs: tuple[Tensor, ...]) -> Tensor | None:
            return inputs[0].index_fill(-1, indices, 0) if scale() else None

        def zero_outputs(indices: Tensor, layer: Any, inputs: Any, output: Tensor) -> Tensor | None:
            return output.index_fill(-1, indices, 0) if scale() else None

        for place, neurons in self.neurons.items():
            layer = network.get_submodule(place.removesuffix(OUTPUTS))
            indices = torch.tensor(neurons, device=network.device)
            if place.endswith(OUTPUTS):
                self.hooks.enter_context(layer.register_forward_hook(partial(zero_outputs, indices)))
            else:
                self.hooks.enter_context(layer.register_forward_pre_hook(partial(zero_inputs, indices)))

    def save(self, folder: Path) -> None:
        (folder / PRUNED_FILE).write_text(json.dumps(self.neurons), encoding="utf-8")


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
    deltas: Sequence[tuple[Mapping[str, Tensor], float]]  # by layer, with their factor
    pruned: Neurons
    biases: Mapping[str, Tensor]  # what adapters with `lora_bias` add, by layer
    lowest: Mergeable | None
    vanilla_scale: float = 1  # the factor on `lowest`. `factors` and `biases` have it in them.

    @property
    def changed(self) -> set[str]:
        """The names of the tensors that the stack changes. A layer may lack the bias that is named."""
        layers = {place.removesuffix(OUTPUTS) for place in self.pruned}.union(self.factors)
        layers.update(layer for deltas, _ in self.deltas for layer in deltas)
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
            for deltas, scale in self.deltas:
                if layer in deltas:
                    tensor = tensor.float().add_(deltas[layer], alpha=scale)
            if layer in self.pruned:
                tensor[:, list(self.pruned[layer])] = 0
        if layer + OUTPUTS in self.pruned:
            tensor[list(self.pruned[layer + OUTPUTS])] = 0
        return tensor
