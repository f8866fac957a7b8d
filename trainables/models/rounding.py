"""A model as it would be served at fewer bits: its changes merged, and its linear layers rounded to nearest."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from trainables.models.cache.image_features import ImageFeatures
from trainables.models.model import Model

_GROUP = 64  # inputs that share a scale


def to_bits(weight: Tensor, bits: int) -> Tensor:
    """Each group of a row goes to 2^bits even levels from its least value to its greatest."""
    groups = []
    for group in weight.float().split(_GROUP, dim=1):
        low, high = group.aminmax(dim=1, keepdim=True)
        step = ((high - low) / (2**bits - 1)).clamp(min=1e-20)
        groups.append(((group - low) / step).round() * step + low)
    return torch.cat(groups, dim=1)


@contextmanager
def rounded(model: Model, bits: int) -> Iterator[None]:
    """The backbone's own weights wait on the CPU, and the features of images are kept apart from the cache."""
    factors, pruned, image_features, originals = (
        model.adapters.factors(),
        model.adapters.pruned,
        model.image_features,
        [],
    )
    try:
        for name in (name for names in model.family.linear.values() for name in names):
            weight = model.network.get_submodule(name).weight
            merged = weight.data.to(torch.float32, copy=True)
            if name in factors:
                merged.addmm_(*(factor.detach() for factor in reversed(factors[name])))
            merged[:, list(pruned.get(name, ()))] = 0
            originals.append((weight, weight.data.cpu()))
            weight.data = to_bits(merged, bits).to(weight.dtype)
        model.image_features = ImageFeatures(model.family, model.adapters, None)
        with model.adapters.bare():
            yield
    finally:
        model.image_features = image_features
        for weight, original in originals:
            weight.data = original.to(weight.device)
