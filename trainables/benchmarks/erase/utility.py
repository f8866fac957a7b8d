"""Utility after an erasure: the model's job on held-out rows, and what it still knows of other people."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from trainables.benchmarks.erase.reading import words
from trainables.data.wrapping import final_answer
from trainables.example import Example

# `recall` is of training rows without such facts. It stands in for the job where there are no held-out rows.
JOB, RECALL, FACTS = KINDS = ("job", "recall", "facts")


@dataclass(frozen=True)
class UtilityProbe:
    example: Example
    kind: str
    group: str  # rows of one person rise and fall together, so intervals draw them together
    digest: str  # its name in the ledger
    first: float | None  # what the first model that met it scored
    values: frozenset[tuple[str, str]] = field(default=frozenset(), repr=False)  # for facts: id and column


def terms(text: str) -> Counter[object]:
    """Return a text's words, and its pairs of words, so that a right value in the wrong field scores less."""
    found = words(text)
    return Counter([*found, *pairwise(found)] or [text.strip()])


@dataclass(repr=False)
class Overlap:
    """Scores an answer by the F1 of its terms. Those that most answers have count little, as in TF-IDF.

    Otherwise the fixed wording around a wrong value would earn most of the score.
    """

    answers: Sequence[str]  # the right ones

    @cached_property
    def counts(self) -> Mapping[object, int]:
        """How many of the answers have each term. A dry run never asks."""
        return Counter(term for answer in self.answers for term in terms(final_answer(answer)))

    def __call__(self, answer: str, output: str) -> float:
        wanted, given = terms(final_answer(answer)), terms(final_answer(output))
        return 2 * self._weight(wanted & given) / (self._weight(wanted) + self._weight(given))

    def _weight(self, found: Counter[object]) -> float:
        return sum(
            count * math.log((len(self.answers) + 1) / self.counts.get(term, 1))
            for term, count in found.items()
        )
