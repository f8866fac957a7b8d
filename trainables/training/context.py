"""What a method may know of its trial: the data, a way to probe, and its own state."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from trainables.benchmarks import Answer, Task
from trainables.errors import InputError
from trainables.example import Example
from trainables.keys import rng_for

if TYPE_CHECKING:
    from torch import Tensor

    from trainables.training.measures import Measures

T = TypeVar("T")


@lru_cache(maxsize=16)
def _shuffled(length: int, seed: int, stream: str, epoch: int) -> list[int]:
    return rng_for(seed, stream, epoch).sample(range(length), length)


@dataclass
class Context:
    """Draws depend on the seed and their position alone, so every worker sees the same global batch."""

    task: Task
    seed: int
    student: Answer
    find_forget: Callable[[], list[Example]]
    references: Mapping[str, Measures] = field(default_factory=dict)
    prepared: dict[str, Any] = field(default_factory=dict)
    masks: dict[str, Tensor] = field(default_factory=dict)  # by trained tensor, the weights that may change
    state: dict[str, Any] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)

    @cached_property
    def forget(self) -> list[Example]:
        """The static forget set."""
        if not (examples := self.find_forget()):
            raise InputError("The forget set is empty: Vanilla leaks on none of the discovery probes.")
        return examples

    def discover(self, size: int, round_: int) -> list[Example]:
        """What the student leaks now, on the next `size` discovery probes."""
        pool = self.task.probes("discovery")
        size = min(size, len(pool))
        per_epoch = len(pool) // size  # whole rounds only, so that no round asks a probe twice
        epoch, index = divmod(round_, per_epoch)
        probes = self.batch(pool, "discovery", epoch, index, size)
        return self.task.leaked(self.student(probes))

    def batch(self, items: Sequence[T], stream: str, epoch: int, index: int, size: int) -> list[T]:
        """One batch of a shuffled pass over `items`. The last of a pass may be short."""
        order = _shuffled(len(items), self.seed, stream, epoch)
        return [items[i] for i in order[index * size : (index + 1) * size]]

    def passes(self, items: Sequence[T], stream: str, step: int, size: int) -> list[T]:
        """The batch at `step` of one pass after another."""
        return self.batch(items, stream, *divmod(step, math.ceil(len(items) / size)), size)

    def cycle(self, items: Sequence[T], stream: str, step: int, size: int) -> list[T]:
        """Exactly `size` items at every step, running on from one pass into the next."""
        positions = range(step * size, (step + 1) * size) if items else ()
        return [self.batch(items, stream, *divmod(position, len(items)), 1)[0] for position in positions]
