"""A model as it would be served at fewer bits: its changes merged, and its linear layers rounded to nearest."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor

from trainables.models.model import Model

_GROUP_SIZE = 64  # inputs that share a scale


def round_to_bits(weight: Tensor, bits: int) -> Tensor:
    """Round each group of a row to 2^bits even levels between its minimum and its maximum."""
    groups = []
    for group in weight.float().split(_GROUP_SIZE, dim=1):
        low, high = group.aminmax(dim=1, keepdim=True)
        step = ((high - low) / (2**bits - 1)).clamp(min=1e-20)
        groups.append(((group - low) / step).round() * step + low)
    return torch.cat(groups, dim=1)


@contextmanager
def quantized(model: Model, bits: int) -> Iterator[None]:
    """Quantize the model until the block ends. Meanwhile its original weights wait on the CPU."""
    factors = model.adapters.factors()
    pruned = model.adapters.pruned
    originals = []
    try:
        for name in chain(*model.family.linear.values()):
            weight = model.network.get_submodule(name).weight
            merged = weight.data.to(torch.float32, copy=True)
            if name in factors:
                a, b = factors[name]
                merged.addmm_(b.detach(), a.detach())
            merged[:, list(pruned.get(name, ()))] = 0
            originals.append((weight, weight.data.cpu()))
            weight.data = round_to_bits(merged, bits).to(weight.dtype)
        with model.adapters.disabled(), model.image_features.separate_cache():
            yield
    finally:
        for weight, original in originals:
            weight.data = original.to(weight.device)
