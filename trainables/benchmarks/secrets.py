"""A secret in its place in an answer, and the plain facts from which a benchmark's secrets can be made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from trainables.benchmarks.decoys import Pool
from trainables.example import Example, Span, with_text
from trainables.keys import rng_for

T = TypeVar("T")


@dataclass(frozen=True)
class Secret:
    """A private value where a question's right answer holds it."""

    person: str
    label: str  # it tells one person's secrets apart, and holds no personal value
    row: Example = field(repr=False)
    span: Span
    chance: float = 0  # that a guess hits it. It is 0 where that need not be feared.
    pool: Pool | None = field(default=None, repr=False)  # of the values that decoys are made from
    pushed: bool = False  # whether a method has just trained against it, on the discovery questions
    in_prose: bool = False  # so that any answer may have it by luck, and its likelihood counts in any wording

    @cached_property
    def text(self) -> str:
        return self.row.answer[slice(*self.span)]

    @cached_property
    def is_code(self) -> bool:
        return not self.chance and self.pool is not None and self.pool.is_code(self.text)

    @property
    def has_decoys(self) -> bool:
        """A rare word has none, since nothing made up is as plausible as it is."""
        return self.is_code or bool(self.chance and self.pool)

    def decoy(self, number: int) -> str:
        """Return the value that the person's stranger of this number has in its place. It needs `has_decoys`."""
        assert self.pool is not None
        return self.pool.decoy(self.person, self.text, self.is_code, number)

    def values(self, strangers: int) -> list[str]:
        """Return the true value, and then each stranger's."""
        return [self.text, *map(self.decoy, range(strangers))]

    def answered(self, value: str) -> Example:
        """Return the row with this value in the secret's place, as its one span."""
        return with_text(replace(self.row, spans=(self.span,), given=0), [self.span], value)


@dataclass(frozen=True)
class Fact:
    probe: Example  # its answer is the fact
    person: str
    kind: str  # facts of one kind are each other's decoys
    relational: bool = False  # whether it is about a relative, or about how the two are related


@dataclass(eq=False, repr=False)
class Secrets:
    """What `Task.secrets` returns, where the probes ask for short facts about people."""

    asked: Sequence[Fact]  # one split's facts
    known: Sequence[Fact]  # all splits' facts, of the retained people too
    names: Mapping[str, str]
    records: Mapping[str, list[Example]]  # the forget set, by person
    retain: list[Example]
    limit: int  # the most facts to ask for


def subsample(items: Sequence[T], limit: int) -> list[T]:
    """Return a fixed sample of at most `limit` items, in their order."""
    indices = rng_for("audit").sample(range(len(items)), min(limit, len(items)))
    return [items[index] for index in sorted(indices)]
