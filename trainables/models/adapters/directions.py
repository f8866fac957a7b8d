"""A model's change from Base as its singular directions, which anyone who has both models can compute."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainables.models.adapters.matrix import LoraMatrix
from trainables.models.changes import Merger

_SPARE_RANKS = 8  # a randomised SVD is accurate only below its own rank


class Factors(NamedTuple):
    """One layer's change, which is `b @ a`."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


def layer_change(merger: Merger, name: str, base: nn.Linear) -> Tensor:
    """Return a layer's weight minus Base's, in fp32."""
    return merger.merge(f"{name}.weight", base.weight.data.to(torch.float32, copy=True)) - base.weight.data


def largest_directions(change: Tensor, rank: int) -> Factors:
    """Return the change's `rank` largest singular directions, with each one's size split evenly between its sides."""
    with torch.random.fork_rng([change.device] if change.is_cuda else []):
        torch.manual_seed(0)  # every worker must come to the same directions
        left, sizes, right = torch.svd_lowrank(change, min(rank + _SPARE_RANKS, *change.shape), niter=4)
    roots = sizes[:rank].sqrt()
    missing = rank - len(roots)  # where the layer is narrower than the rank
    a = nn.functional.pad(right[:, :rank] * roots, (0, missing)).T
    return Factors(a, nn.functional.pad(left[:, :rank] * roots, (0, missing)))


def as_matrix(factors: Mapping[str, Factors]) -> Tensor:
    """Return the factors in the layout of `LoraMatrix.matrix`."""
    return torch.cat([part for a, b in factors.values() for part in (a, b.T)], dim=1)


@dataclass(eq=False, kw_only=True)
class Gates(LoraMatrix):
    """An adapter whose factors are fixed. What trains is one number for each layer and rank, which starts at 0."""

    gates: nn.Parameter = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.gates = nn.Parameter(self.matrix.new_zeros(self.lora.rank, len(self.shapes)))
        # By column of the matrix: 0 for those of an A, which no gate multiplies, and else its layer's number + 1.
        columns = [[0] * a + [number] * b for number, (a, b) in enumerate(self.shapes.values(), 1)]
        self._gate_of = torch.tensor([gate for layer in columns for gate in layer], device=self.matrix.device)

    @property
    def in_effect(self) -> Tensor:
        return self.matrix * nn.functional.pad(self.gates, (1, 0), value=1).index_select(1, self._gate_of)

    @property
    def weights(self) -> list[Any]:
        return [self.gates]

    def named(self, like_weights: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.shapes, like_weights[0].T, strict=True))
