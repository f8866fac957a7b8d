"""Changes to the full weights of linear layers, which ZeRO-3 shards like the backbone's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from trainables.distributed.ranks import Ranks
from trainables.models.adapters.matrix import LoraMatrix, save_vanilla_scale
from trainables.models.changes import Change, Scale
from trainables.models.given.folder import DELTAS_FILE


def is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "ds_id")


def as_delta(values: Tensor, layer: Any, trains: bool, in_language_model: bool) -> Tensor:
    """Return a layer's delta. Under ZeRO-3 each is sharded at once, so that no rank ever holds them all."""
    if is_sharded(layer.weight) and not trains and not in_language_model:
        return values  # ranks differ in their passes over the vision side, so nothing there can be gathered
    delta = nn.Parameter(values, requires_grad=trains)
    if is_sharded(layer.weight) and in_language_model:
        layer.weight.convert_to_zero_parameters([delta])
    return delta


@dataclass(eq=False, kw_only=True)
class FullWeights(Change):
    """Adds a whole matrix, in fp32, to the weight of each of some linear layers.

    A delta has the gradient of the weight itself, so training it from 0 is training that weight.
    """

    deltas: Mapping[str, Tensor] = field(repr=False)  # by layer
    _collected: dict[str, Tensor] = field(default_factory=dict, repr=False)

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

    def attach(self, network: Any, scale: Scale) -> None:
        def add(delta: Tensor, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
            if not (factor := scale()):
                return None
            # Added to the weight itself, a small delta would be lost to half precision.
            return output.add(nn.functional.linear(inputs[0], delta.to(output.dtype)), alpha=factor)

        attribute = f"delta_{self.name}"
        for name, delta in self.deltas.items():
            layer = network.get_submodule(name)
            if isinstance(delta, nn.Parameter):
                layer.register_parameter(attribute, delta)
                self.hooks.callback(delattr, layer, attribute)
            # It comes before ZeRO-3's hook, which releases the layer's parameters.
            self.hooks.enter_context(layer.register_forward_hook(partial(add, delta), prepend=True))

    def collect(self) -> None:
        """Bring the shards to the first rank's host, one layer at a time. All ranks call it before that one saves."""
        for name, delta in self.deltas.items():
            if is_sharded(delta) and not delta.numel():
                from deepspeed.runtime.zero import GatheredParameters

                with GatheredParameters(delta):
                    if Ranks.current().rank == 0:
                        self._collected[name] = _host_copy(delta)

    def save(self, folder: Path) -> None:
        collected, self._collected = self._collected, {}
        copies = {
            name: collected[name] if name in collected else _host_copy(d) for name, d in self.deltas.items()
        }
        assert all(copy.numel() for copy in copies.values()), "the shards were not collected"
        save_file(copies, folder / DELTAS_FILE)
        save_vanilla_scale(self, folder)


def _host_copy(delta: Tensor) -> Tensor:
    return delta.detach().to(
        "cpu", copy=True
    )  # under ZeRO they are views of one buffer, which safetensors refuses


@dataclass(eq=False, kw_only=True)
class WithProjector(LoraMatrix):
    """An adapter that trains together with the projector's own weights."""

    projector: FullWeights

    @property
    def layers(self) -> list[str]:
        return [*self.shapes, *self.projector.layers]

    @property
    def weights(self) -> list[Any]:
        return [self.matrix, *self.projector.weights]

    def named(self, like_weights: Sequence[Tensor]) -> dict[str, Tensor]:
        return super().named(like_weights[:1]) | self.projector.named(like_weights[1:])

    def attach(self, network: Any, scale: Scale) -> None:
        super().attach(network, scale)
        self.projector.attach(network, scale)
        self.hooks.push(self.projector.hooks)

    def save(self, folder: Path, network: Any, base_name: str) -> None:
        super().save(folder, network, base_name)
        self.projector.save(folder)


def own_part(whole: Tensor, ranks: Ranks) -> Tensor:
    """Return a rank's part of a tensor as ZeRO-3 cuts it: flat, and padded to the same size for all."""
    padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % ranks.size))
    return padded.view(ranks.size, -1)[ranks.rank]


class _WeightGradient(torch.autograd.Function):
    """Leaves a linear layer's output as it is, and gives `sensor` the gradient of the layer's weight."""

    @staticmethod
    def forward(context: Any, output: Tensor, inputs: Tensor, sensor: Tensor) -> Tensor:
        context.save_for_backward(inputs)
        context.is_part = sensor.dim() == 1
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        whole = gradient.flatten(0, -2).T @ context.saved_tensors[0].flatten(0, -2)
        wanted = own_part(whole, Ranks.current()) if context.is_part else whole
        return gradient, None, wanted.to("cpu", torch.float32, copy=True)


@dataclass(eq=False, kw_only=True)
class Sensors(FullWeights):
    """Deltas that stay 0, and so take no memory. Their gradients go to the host: under ZeRO-3, this rank's part."""

    @staticmethod
    def of(layer: Any) -> Tensor:
        whole = torch.empty(layer.out_features, layer.in_features, device="meta")
        shape = (own_part(whole, Ranks.current()) if is_sharded(layer.weight) else whole).shape
        return torch.zeros(()).expand(shape).requires_grad_()

    def attach(self, network: Any, scale: Scale) -> None:
        def sense(sensor: Tensor, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
            return _WeightGradient.apply(output, inputs[0], sensor) if scale() else None

        for name, sensor in self.deltas.items():
            layer = network.get_submodule(name)
            self.hooks.enter_context(layer.register_forward_hook(partial(sense, sensor), prepend=True))
