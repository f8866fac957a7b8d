"""A stack of changes as it is shipped. Rounding to half precision can undo most of a small change."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from trainables.models.changes import Merger
from trainables.models.given.replacement import Replacement


@contextmanager
def rounded_weights(
    merger: Merger, backbone: Mapping[str, nn.Module], dtype: torch.dtype
) -> Iterator[dict[str, nn.Parameter]]:
    """Yield the weights that differ from the backbone's, once merged in fp32 and rounded as an export does it.

    A whole checkpoint's own weights wait on the CPU meanwhile, so that a GPU holds two models and not three.
    """
    lowest = merger.lowest
    whole = lowest.weights if isinstance(lowest, Replacement) and not lowest.wrappers else {}
    devices = {weight: weight.device for weight in whole.values()}
    last_names = {weight: name for name, weight in whole.items()}  # a tied weight is read twice
    changed = merger.changed
    weights = {}
    try:
        for layer, module in backbone.items():
            for kind, own in module.named_parameters(recurse=False):
                name = f"{layer}.{kind}"
                if not own.is_floating_point() or (own.dtype == dtype and name not in changed):
                    continue
                merged = merger.merge(name, own.data.to(torch.float32, copy=True))
                merged = merged.to(dtype).to(own.device, own.dtype)
                if not torch.equal(merged, own):
                    weights[name] = nn.Parameter(merged, requires_grad=False)
                if name in whole and last_names[whole[name]] == name:
                    whole[name].data = whole[name].data.cpu()
        yield weights
    finally:
        weights.clear()
        for weight, device in devices.items():
            weight.data = weight.data.to(device)
