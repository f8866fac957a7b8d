"""Joins a stack's changes into what they do to each of the backbone's weights."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from trainables.models.adapters.full import FullWeights, WithProjector
from trainables.models.adapters.in_peft import PeftAdapter
from trainables.models.adapters.matrix import LoraMatrix, by_layer
from trainables.models.adapters.product import Blend
from trainables.models.changes import Merger, Pruning
from trainables.models.given.replacement import Replacement


def merger_of(blend: Blend) -> Merger:
    a_parts: dict[str, list[Tensor]] = defaultdict(list)
    b_parts: dict[str, list[Tensor]] = defaultdict(list)
    biases: dict[str, Tensor] = {}
    deltas = []
    pruned: dict[str, Sequence[int]] = {}
    checkpoint = None
    for change, scale in blend.scales:
        if isinstance(change, WithProjector):
            deltas.append((change.projector.deltas, scale))
        if isinstance(change, LoraMatrix):
            for layer, (a, transposed_b) in by_layer(change.in_effect.detach(), change.shapes).items():
                a_parts[layer].append(a)
                b_parts[layer].append(transposed_b.T * (scale * change.scaling))
        elif isinstance(change, PeftAdapter):
            for layer, a, b, bias in change.factors():
                a_parts[layer].append(a)
                b_parts[layer].append(b * scale)
                if bias is not None:
                    biases[layer] = biases.get(layer, 0) + bias * scale
        elif isinstance(change, FullWeights):
            deltas.append((change.deltas, scale))
        elif isinstance(change, Pruning):
            pruned.update(change.neurons)
        elif isinstance(change, Replacement):  # it is always the lowest
            checkpoint = change
    factors = {layer: (torch.cat(a_parts[layer]), torch.cat(b_parts[layer], dim=1)) for layer in a_parts}
    vanilla_scale = math.prod(change.vanilla_scale for change, _ in blend.scales)
    return Merger(factors, deltas, pruned, biases, checkpoint, vanilla_scale)
