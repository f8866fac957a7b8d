"""The teacher's hidden states at the answers' positions, which every trial on one Vanilla shares."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trainables.example import Example
from trainables.keys import key_of
from trainables.models.cache.tensors import Cache, Tensors

if TYPE_CHECKING:
    from trainables.models.model import Model

_MEMORY, _DISK = 2**28, 2**33


@dataclass(frozen=True)
class _Wanted:
    key: str
    example: Example = field(compare=False)
    block: int | None


class Teacher:
    """`folder` serves one model at one precision. The key adds the frozen adapters' content and the example's."""

    def __init__(self, model: Model, folder: Path | None) -> None:
        self._model, self._cache = model, Cache(self._compute, folder, _MEMORY, _DISK)

    def states(self, examples: Sequence[Example], block: int | None = None, base: bool = False) -> Tensor:
        """Vanilla's, or with `base` those of the backbone alone."""
        adapters = self._model.adapters
        weights = "" if base else adapters.saved_key
        rules = self._model.input_rules
        wanted = [
            _Wanted(key_of(weights, [p.key for p in e.pictures], e.prompt, e.answer, block, *rules), e, block)
            for e in examples
        ]
        with adapters.bare() if base else adapters.teacher():
            if self._model.in_lockstep:  # a rank that found its rows in the cache would leave out a pass
                with torch.no_grad():
                    return self._model.states(examples, block)
            self._cache.provide(wanted)
            return torch.cat([self._cache[own]["states"] for own in wanted]).to(self._model.device)

    @torch.no_grad()
    def _compute(self, wanted: _Wanted) -> Tensors:
        # One row at a time, so that its rounding does not depend on which trial wanted it first.
        return {"states": self._model.states([wanted.example], wanted.block)}
