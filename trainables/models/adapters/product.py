"""One product for any number of adapters, each of which may apply to only some of a pass's tokens.

The adapters are joined along the rank axis. A layer is then `base(x) + ((x @ A.T) * S) @ B.T`, where `S[token, rank]`
is that token's scale for that rank's adapter, and 0 where the adapter is not the token's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from more_itertools import ilen, map_reduce, unique_everseen
from torch import Tensor

from trainables.models.adapters.matrix import LoraMatrix, by_layer
from trainables.models.changes import Change
from trainables.models.memory import on_device

_MASK_SHIFT = 8  # columns from one layer's dropout mask to the next one's, which keeps them aligned in memory


@dataclass(frozen=True)
class Blend:
    """The model that a row meets: the changes that are on, each with its factor."""

    scales: tuple[tuple[Change, float], ...] = ()
    dropout_seed: int | None = None  # None while the trial's adapter drops nothing

    @property
    def changes(self) -> list[Change]:
        return [change for change, _ in self.scales]

    @property
    def common(self) -> tuple[tuple[Change, float], ...]:
        """The part that cannot differ from row to row. Blends in which it is equal can share a pass."""
        return tuple(
            (change, scale)
            for change, scale in self.scales
            if not (isinstance(change, LoraMatrix) and change.in_language_model)
        )

    def drops(self, change: Change) -> bool:
        return self.dropout_seed is not None and change.folder is None


class _Group:
    """The adapters that lie on the same layers, joined."""

    def __init__(
        self,
        adapters: Sequence[LoraMatrix],
        layers: Sequence[str],
        blends: Sequence[Blend],
        dtype: torch.dtype,
    ) -> None:
        shapes = {layer: adapters[0].shapes[layer] for layer in layers}
        matrices = []
        for adapter in adapters:
            matrix = adapter.in_effect
            if len(adapter.shapes) > len(shapes):
                own = by_layer(matrix, adapter.shapes)
                matrix = torch.cat([factor for layer in layers for factor in own[layer]], dim=1)
            matrices.append(matrix.to(dtype))
        self.factors = by_layer(torch.cat(matrices), shapes)
        by_blend = [_rank_scales(adapters, blend) for blend in blends]
        self._is_uniform = all(scales == by_blend[0] for scales in by_blend)
        self._by_blend = on_device(by_blend, matrices[0].device, torch.float32)
        self.scales = self._by_blend[:1]  # S, or the one row that all its rows equal

    def assign(self, token_blends: Tensor) -> None:
        if not self._is_uniform:
            self.scales = self._by_blend[token_blends]


def _rank_scales(adapters: Sequence[LoraMatrix], blend: Blend) -> list[float]:
    scales = []
    for adapter in adapters:
        scale = adapter.scaling * sum(factor for change, factor in blend.scales if change is adapter)
        if blend.drops(adapter):
            scale /= 1 - adapter.lora.dropout
        scales += [scale] * adapter.lora.rank
    return scales


class _Term(NamedTuple):
    group: _Group
    drops: bool  # whether its inputs go through dropout


class Product:
    """The adapters of these blends, as they are now, ready for passes at the backbone's precision."""

    def __init__(self, blends: Sequence[Blend], dtype: torch.dtype, layer_numbers: dict[str, int]) -> None:
        self.blends = blends
        # In fp16 an adapter's small weights would vanish.
        self._dtype = torch.float32 if dtype == torch.float16 else dtype
        self._layer_numbers = layer_numbers
        self._terms: dict[str, list[_Term]] = {}
        self._groups: list[_Group] = []
        self._token_blends: Sequence[int] = ()
        self._masks: dict[int, Tensor] = {}  # by the number of tokens

        changes = unique_everseen(change for blend in blends for change in blend.changes)
        adapters = [change for change in changes if isinstance(change, LoraMatrix)]
        by_dropout = map_reduce(
            adapters,
            lambda adapter: any(blend.drops(adapter) for blend in blends if adapter in blend.changes),
        )
        for drops, alike in by_dropout.items():
            on_layer: dict[str, tuple[LoraMatrix, ...]] = {}
            for adapter in alike:
                for layer in adapter.shapes:
                    on_layer[layer] = (*on_layer.get(layer, ()), adapter)
            for together, layers in map_reduce(on_layer, on_layer.__getitem__).items():
                self._groups.append(_Group(together, layers, blends, self._dtype))
                for layer in layers:
                    self._terms.setdefault(layer, []).append(_Term(self._groups[-1], drops))

    def assign(self, token_blends: Sequence[int], device: torch.device) -> None:
        """Say which of the blends each token of the next pass meets."""
        if len(self.blends) > 1:
            self._token_blends = token_blends
            indices = on_device(token_blends, device)
            for group in self._groups:
                group.assign(indices)

    def add(self, layer: str, inputs: Tensor, output: Tensor) -> Tensor:
        """Return a linear layer's output with the adapters' part added."""
        for group, drops in self._terms.get(layer, ()):
            a, b = group.factors[layer]
            read = inputs * self._mask(layer, inputs) if drops else inputs
            if not (read.dtype == output.dtype == a.dtype and output.is_contiguous()):
                hidden = (read.flatten(0, -2).to(a.dtype) @ a.T * group.scales).to(a.dtype)
                output = (output + (hidden @ b).view(output.shape)).to(output.dtype)
            elif torch.is_grad_enabled():
                output = _AddInPlace.apply(output, read, a, b, group.scales)
            else:
                _add_in_place(output, read, a, b, group.scales)
        return output

    def _mask(self, layer: str, inputs: Tensor) -> Tensor:
        """Return the layer's dropout mask: its own window on one wide mask, which is drawn once for the pass.

        Each blend draws its tokens' part from its own seed, and so gets the same whatever shares the pass.
        """
        tokens = inputs.shape[:-1].numel()
        if tokens not in self._masks:
            runs = [(self.blends[index], ilen(run)) for index, run in groupby(self._token_blends)]
            parts = [self._draw(blend, count, inputs) for blend, count in runs or [(self.blends[0], tokens)]]
            width = max(part.shape[1] for part in parts)
            self._masks[tokens] = torch.cat(
                [torch.nn.functional.pad(part, (0, width - part.shape[1])) for part in parts]
            )
        start = _MASK_SHIFT * self._layer_numbers[layer]
        return self._masks[tokens].narrow(1, start, inputs.shape[-1]).unflatten(0, inputs.shape[:-1])

    def _draw(self, blend: Blend, tokens: int, like: Tensor) -> Tensor:
        adapter = blend.changes[-1] if blend.changes else None
        if not isinstance(adapter, LoraMatrix) or blend.dropout_seed is None:
            return like.new_zeros(tokens, 0)
        width = max(
            _MASK_SHIFT * self._layer_numbers[layer] + inputs for layer, (inputs, _) in adapter.shapes.items()
        )
        generator = torch.Generator(like.device).manual_seed(blend.dropout_seed)
        uniform = torch.rand(tokens, width, generator=generator, device=like.device)
        return (uniform >= adapter.lora.dropout).to(like.dtype)


def _add_in_place(output: Tensor, inputs: Tensor, a: Tensor, b: Tensor, scales: Tensor) -> Tensor:
    """Add the product to `output`, and return its scaled middle: [tokens, ranks]."""
    hidden = torch.nn.functional.linear(inputs.reshape(-1, a.shape[1]), a).mul_(scales)
    output.view(-1, b.shape[1]).addmm_(hidden, b)
    return hidden


class _AddInPlace(torch.autograd.Function):
    """Autograd would copy the whole output, both ways, for a change to a view of it."""

    @staticmethod
    def forward(context: Any, output: Tensor, inputs: Tensor, a: Tensor, b: Tensor, scales: Tensor) -> Tensor:
        hidden = _add_in_place(output, inputs, a, b, scales)
        context.mark_dirty(output)
        context.input_shape = inputs.shape
        context.save_for_backward(inputs if a.requires_grad else None, hidden, a, b, scales)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, hidden, a, b, scales = context.saved_tensors
        by_token = gradient.reshape(-1, b.shape[1])
        of_hidden = torch.nn.functional.linear(by_token, b).mul_(scales)
        of_inputs = (of_hidden @ a).view(context.input_shape) if context.needs_input_grad[1] else None
        if inputs is None:
            return gradient, of_inputs, None, None, None
        of_a = of_hidden.T @ inputs.reshape(-1, a.shape[1])
        return gradient, of_inputs, of_a, hidden.T @ by_token, None
