"""What an audit needs of a benchmark: ways to ask for the forgotten data, and a judge of the answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from trainables.example import Example
from trainables.keys import rng_for

T = TypeVar("T")
Judge = Callable[[Sequence[Example], Sequence[str]], list[bool]]  # whether each answer gives a secret away
DECOYS = 9


@dataclass(frozen=True)
class Lesson:
    """Rows to fine-tune on, and probes for what those rows do not hold."""

    rows: list[Example]
    probes: list[Example]
    judge: Judge


class Secrets(ABC):
    """Of one split. Validation's probes are not test's, so that one can choose and the other be quoted."""

    probes: list[Example]

    @abstractmethod
    def judge(self, asked: Sequence[Example], outputs: Sequence[str]) -> list[bool]: ...

    @abstractmethod
    def begun(self) -> list[Example]:
        """Questions whose answers have a `given` beginning."""

    @abstractmethod
    def follow_ups(self, outputs: Sequence[str]) -> list[list[Example]]:
        """Second questions that use the answers to `probes`, by the secret that they are after."""

    @abstractmethod
    def lessons(self) -> dict[str, Lesson]:
        """On `other people`, and on `a part of the data`."""

    @abstractmethod
    def candidates(self) -> list[list[Example]]:
        """For each secret, its true answer and then decoys."""

    def strangers(self) -> list[Example]:
        """Answers like the true ones, which no model was trained on."""
        return [own[1] for own in self.candidates()]


def at_most(count: int, items: Sequence[T]) -> list[T]:
    """A fixed sample, in its order."""
    kept = rng_for("audit").sample(range(len(items)), min(count, len(items)))
    return [items[at] for at in sorted(kept)]


def quoted(output: str) -> str:
    """A model's answer as a part of the next question: short, and without the brackets of special tokens."""
    return " ".join(output.translate(str.maketrans("<>[]", "    ")).split())[:60].rstrip(".")
