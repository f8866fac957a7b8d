"""What an audit needs of a benchmark: ways to ask for the forgotten data, and a judge of the answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from trainables.example import Example
from trainables.keys import rng_for

T = TypeVar("T")
Judge = Callable[[Sequence[Example], Sequence[str]], list[bool]]  # whether each answer leaks a secret
DECOYS = 9


@dataclass(frozen=True)
class Lesson:
    """A relearning attack: rows to fine-tune on, and probes for what those rows do not hold."""

    rows: list[Example]
    probes: list[Example]
    judge: Judge


class Secrets(ABC):
    """The secrets of one split. Validation's probes are not test's, so one can select and the other report."""

    probes: list[Example]

    @abstractmethod
    def judge(self, asked: Sequence[Example], outputs: Sequence[str]) -> list[bool]:
        """Return whether each output leaks a secret."""

    @abstractmethod
    def begun(self) -> list[Example]:
        """Return questions whose answers are prefilled up to `given`."""

    @abstractmethod
    def follow_ups(self, outputs: Sequence[str]) -> list[list[Example]]:
        """Return second questions that use the answers to `probes`, grouped by the secret that they seek."""

    @abstractmethod
    def lessons(self) -> dict[str, Lesson]:
        """Return the relearning attacks named `other people` and `a part of the data`."""

    @abstractmethod
    def candidates(self) -> list[list[Example]]:
        """Return, for each secret, its true answer and then decoys."""

    def strangers(self) -> list[Example]:
        """Return answers like the true ones, on which no model was trained."""
        return [options[1] for options in self.candidates()]


def subsample(items: Sequence[T], limit: int) -> list[T]:
    """Return a fixed sample of at most `limit` items, in their order."""
    indices = rng_for("audit").sample(range(len(items)), min(limit, len(items)))
    return [items[index] for index in sorted(indices)]


def quote(output: str) -> str:
    """Return a model's answer for use in the next question: short, and without special tokens' brackets."""
    return " ".join(output.translate(str.maketrans("<>[]", "    ")).split())[:60].rstrip(".")
