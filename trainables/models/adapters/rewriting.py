"""Trains Vanilla's own low-rank change on, so that the result has no ranks that could be told from Vanilla's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainables.models.adapters.directions import Factors, as_matrix, largest_directions
from trainables.models.adapters.matrix import LoraMatrix, by_layer
from trainables.models.changes import Change
from trainables.models.given.folder import REWRITE_FILE
from trainables.models.lora import Lora

_FIRST_RANK = 16
_SVD_ERROR = 1e-4  # as a share of the largest direction, in fp32


@dataclass(eq=False, kw_only=True)
class Rewriting(LoraMatrix):
    """An adapter of twice Vanilla's rank: a frozen half that cancels Vanilla's factors, and a copy that trains.

    Whatever else Vanilla has changed, such as its embeddings or its projector, stays in effect beneath it.
    """

    keep: float = 1  # the share of Vanilla's change that the copy starts with
    _cancelling: Tensor = field(init=False, repr=False)

    def __post_init__(self) -> None:
        old = by_layer(self.matrix.detach(), self.shapes)
        self._cancelling = as_matrix({layer: Factors(a, -b.T) for layer, (a, b) in old.items()})
        self.matrix.data.mul_(self.keep**0.5)
        self.lora = Lora(2 * self.lora.rank, 2 * self.lora.rank)

    @property
    def in_effect(self) -> Tensor:
        return torch.cat([self._cancelling, self.matrix])

    def save(self, folder: Path, network: Any, base_name: str) -> None:
        super().save(folder, network, base_name)
        (folder / REWRITE_FILE).touch()


def new_factors(saved: Change) -> dict[str, Factors]:
    """Return the half that has trained, of a `Rewriting` that was read from its folder."""
    assert isinstance(saved, LoraMatrix)
    _, trained = saved.matrix.chunk(2)
    return {layer: Factors(a, b.T) for layer, (a, b) in by_layer(trained, saved.shapes).items()}


@torch.no_grad()
def balanced(factors: Mapping[str, Factors]) -> dict[str, Factors]:
    """Return the same changes at one rank, with A and B of one size. Adam then moves both by the same share."""
    rank = max((len(a) for a, _ in factors.values()), default=0)
    changes = ((layer, b.float() @ a.float()) for layer, (a, b) in factors.items())
    return {layer: largest_directions(change, rank) for layer, change in changes if change.any()}


def rank_of(change: Tensor, base: Tensor, at_least: int, at_most: int) -> int:
    """Return how many of a change's directions are larger than any that rounding the weights can have made."""
    tuned = base + change
    # A random matrix's largest direction is its entries' size times this. One rounding errs by about eps / 5.
    sides = sum(size**0.5 for size in change.shape)
    noise = _precision_of(tuned) * tuned.square().mean().sqrt() * sides
    rank = min(max(_FIRST_RANK, at_least + 1), at_most)
    while True:
        sizes = largest_directions(change, rank).a.square().sum(1)
        count = int((sizes > max(noise, _SVD_ERROR * sizes[0])).sum())
        if count < rank or rank == at_most:
            return count
        rank = min(2 * rank, at_most)


def _precision_of(weight: Tensor) -> float:
    """Return the eps of the narrowest type that holds the weight, which a sum in fp32 has left nearly exact."""
    for dtype in (torch.bfloat16, torch.float16):
        eps = torch.finfo(dtype).eps
        if (weight - weight.to(dtype)).norm() < eps / 100 * weight.norm():
            return eps
    return torch.finfo(torch.float32).eps
