"""A method's view of its trial: the data, a way to probe the student, and the method's state."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from more_itertools import map_reduce

from trainables.benchmarks import Answer, Task
from trainables.errors import InputError
from trainables.example import Example
from trainables.keys import rng_for
from trainables.methods import Measures, Tensor  # `plan` builds a context, and must not import torch

T = TypeVar("T")


@lru_cache(maxsize=16)
def _shuffled(length: int, seed: int, stream: str, epoch: int) -> list[int]:
    return rng_for(seed, stream, epoch).sample(range(length), length)


@dataclass
class Context:
    """Batches depend only on the seed, a stream's name and the position in it, so all workers draw the same."""

    task: Task
    seed: int
    student: Answer  # generates answers with the model as it is now
    find_forget: Callable[[], list[Example]]
    references: Mapping[str, Measures] = field(default_factory=dict)
    prepared: dict[str, Any] = field(default_factory=dict)  # filled by `prepare`, also on resuming
    masks: dict[str, Tensor] = field(default_factory=dict)  # by trained tensor, the weights that may change
    state: dict[str, Any] = field(default_factory=dict)  # lasts between steps, and goes into checkpoints
    logged: dict[str, float] = field(default_factory=dict)
    forget_ids: set[str] = field(default_factory=set)  # of every forget example that the method was given
    initial: dict[str, Tensor] = field(default_factory=dict)  # by trained tensor, the values to start from
    _thinned: dict[str, tuple[int, list[Example]]] = field(default_factory=dict)  # each stream's latest epoch

    @cached_property
    def forget(self) -> list[Example]:
        """The static forget set."""
        examples = self.find_forget()
        if not examples:
            raise InputError("The forget set is empty: Vanilla leaks on none of the discovery probes.")
        self.forget_ids.update(example.id for example in examples)
        return examples

    def discover(self, size: int, round_: int) -> list[Example]:
        """Ask the student the next `size` discovery probes, and return forget examples for what it leaks."""
        pool = self.task.probes("discovery")
        size = min(size, len(pool))
        per_epoch = len(pool) // size  # full rounds only, so that no round asks a probe twice
        epoch, index = divmod(round_, per_epoch)
        probes = self.batch(pool, "discovery", epoch, index, size)
        examples = self.task.leaked(self.student(probes))
        self.forget_ids.update(example.id for example in examples)
        return examples

    def batch(self, items: Sequence[T], stream: str, epoch: int, index: int, size: int) -> list[T]:
        """Return one batch of a shuffled epoch over `items`. An epoch's last batch may be short."""
        order = _shuffled(len(items), self.seed, stream, epoch)
        return [items[i] for i in order[index * size : (index + 1) * size]]

    def passes(self, items: Sequence[T], stream: str, step: int, size: int) -> list[T]:
        """Return the batch at `step`, counting through one epoch after another."""
        return self.batch(items, stream, *divmod(step, math.ceil(len(items) / size)), size)

    def cycle(self, items: Sequence[T], stream: str, step: int, size: int) -> list[T]:
        """Return exactly `size` items at every step, continuing from one epoch into the next."""
        positions = range(step * size, (step + 1) * size) if items else ()
        return [self.batch(items, stream, *divmod(position, len(items)), 1)[0] for position in positions]

    def balanced(
        self, rows: Sequence[Example], stream: str, step: int, size: int, balance: float
    ) -> list[Example]:
        """Cycle through `rows`, but of n rows with the same answer an epoch takes only n^(1 − `balance`).

        Answers such as "Yes" would otherwise fill the batches, and each rare fact would seldom be met.
        """
        if not (balance and rows):
            return self.cycle(rows, stream, step, size)

        def thinned(epoch: int) -> list[Example]:
            if stream not in self._thinned or self._thinned[stream][0] != epoch:
                rng = rng_for(self.seed, stream, epoch)
                groups = map_reduce(rows, lambda row: row.answer).values()
                kept = [row for same in groups for row in rng.sample(same, round(len(same) ** (1 - balance)))]
                self._thinned[stream] = epoch, rng.sample(kept, len(kept))
            return self._thinned[stream][1]

        length = len(self._thinned[stream][1] if stream in self._thinned else thinned(0))
        return [thinned(place // length)[place % length] for place in range(step * size, (step + 1) * size)]
