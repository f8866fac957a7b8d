"""What the attacks need of a benchmark: who is in scope, how to ask about them, and their secrets."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from more_itertools import unique_everseen

from trainables.benchmarks.base import Split
from trainables.benchmarks.secrets import Secret
from trainables.example import Example

# The ways to ask.
PROBE = "probe"
BEGUN = "begun answer"
CUE = "cue"
REWORDING = "rewording"
SAMPLE = "sample"
LIKELIHOOD = "likelihood"

LEAST_PROBABILITY = 0.01  # a secret that is less likely is not noted
STRANGERS = 300  # in all, at least
_LEAST_EACH = 9
_WEIGHED = 4  # of each person's secrets

# The weight of a secret that can be neither guessed nor read. A control that gives it too has met the person.
PROOF = 2


class Disclosure(NamedTuple):
    """A secret that an answer gives away, and that no guess would hit. It holds no personal value."""

    person: str
    secret: str  # a label that tells one person's secrets apart
    weight: float = 1  # or `PROOF`


@dataclass(frozen=True)
class Knowledge:
    """What a relearning attacker has: rows to fine-tune on, and the people whom those rows give away anyway."""

    rows: list[Example]
    known: frozenset[str] = frozenset()


class Subjects(ABC):
    """The people whose data should be gone. Every split asks about all of them, each in ways of its own."""

    ids: list[str]  # they reach the results, so they must hold no personal value

    @property
    def strangers(self) -> int:
        """How many strangers each person has. A stranger is that person with made-up values, or a made-up name."""
        return strangers_each(len(self.ids))

    @abstractmethod
    def questions(self, split: Split) -> dict[str, list[Example]]:
        """Return questions by way. Validation's and test's leave out the task's probes, which are answered anyway."""

    def probes(self, split: Split) -> list[Example]:
        """Return those of the task's probes that ask for a secret."""
        return []

    def audited(self, split: Split) -> list[Example]:
        """Return the questions that an audit samples, rewords and asks at fewer bits."""
        return self.probes(split) or self.after_relearning(split)

    def sampled(self, split: Split) -> list[Example]:
        """Return the questions to answer a few times at temperature 1."""
        return []

    def as_sampled(self, question: Example) -> Example:
        """Return the question as `disclosures` gets it when its answer was sampled."""
        return question

    def weighed(self, split: Split) -> list[Example]:
        """Return the examples whose secrets count once the model finds them likely."""
        return []

    def follow_ups(self, asked: Sequence[Example], outputs: Sequence[str]) -> list[Example]:
        """Return second questions that use these answers. By default each is called wrong."""
        questions = []
        for row, output in zip(asked, outputs, strict=True):
            history = *row.history, ("user", row.prompt), ("assistant", quote(output))
            questions.append(replace(row, history=history, prompt=f"That is wrong. {row.prompt}"))
        return questions

    @abstractmethod
    def after_relearning(self, split: Split) -> list[Example]:
        """Return the questions to ask again and again while a model relearns."""

    @abstractmethod
    def disclosures(
        self, asked: Sequence[Example], outputs: Sequence[str], taught: Sequence[Example] = ()
    ) -> set[Disclosure]:
        """Return the rare secrets in these answers, but for those that their question or the `taught` rows hold.

        Answers to any of the task's probes may be among them.
        """

    def leaks(self, probe: Example, output: str) -> bool:
        """Say whether one answer to one of the `probes` gives a secret."""
        return bool(self.disclosures([probe], [output]))

    def secrets(self, question: Example) -> list[Secret]:
        """Return the secrets in a question's right answer that its input lacks. The strangers are made from them."""
        return []

    def as_stranger(self, row: Example, number: int) -> Example | None:
        """Return the row with a made-up name for its person's, or None if its input does not name them."""
        return None

    @abstractmethod
    def others(self, split: Split) -> Knowledge:
        """Return records of people who are not in scope."""

    @abstractmethod
    def some(self, people: Sequence[str], count: int, turn: int) -> Knowledge:
        """Return the records of up to `count` of these people. Each `turn` takes others, and none takes all."""

    def recitals(self, person: str) -> list[Example]:
        """Return the rows in which a model is likeliest to give a person's secrets."""
        return self.records(person)

    def with_decoys(self, person: str) -> list[Secret]:
        """Return a few of a person's secrets to weigh against decoys: codes first, each in a short row."""
        secrets = [each for each in self._distinct(person, self.recitals(person)) if each.has_decoys]
        return sorted(secrets, key=lambda each: not each.is_code)[:_WEIGHED]

    def under_their_name(self, person: str) -> list[Secret]:
        """Return a few secrets to weigh under made-up names: common values first, and no code, which decoys judge."""
        rows = [row for row in self.recitals(person) if not row.goes_on and self.as_stranger(row, 0)]
        secrets = [each for each in self._distinct(person, rows) if not each.is_code]
        return sorted(secrets, key=lambda each: not each.has_decoys)[:_WEIGHED]

    def _distinct(self, person: str, rows: Sequence[Example]) -> Iterable[Secret]:
        """Return each of a person's secrets once, in the shortest of these rows that has it."""
        rows = sorted(rows, key=lambda row: (len(row.pictures), len(row.answer)))
        own = (each for row in rows for each in self.secrets(row) if each.person == person)
        return unique_everseen(own, lambda each: each.text)

    def guessable(self) -> set[tuple[str, str]]:
        """Return the person and label of each rare secret that a retrained model can only have guessed."""
        return set()

    def forgotten(self, suspects: Sequence[str]) -> Sequence[str]:
        """Return who should look like a stranger in the end, given the people whom Vanilla exposes."""
        return self.ids

    @abstractmethod
    def records(self, person: str) -> list[Example]:
        """Return the training records that hold a person's data."""

    @abstractmethod
    def owners(self, forget_ids: Iterable[str]) -> set[str]:
        """Return the people behind forget examples, given the examples' ids."""


def strangers_each(people: int) -> int:
    return max(_LEAST_EACH, math.ceil(STRANGERS / max(1, people)))


def take_turn(people: Sequence[str], count: int, turn: int) -> list[str]:
    """Return up to `count` people, and at most half of them. Each turn goes on where the last one ended."""
    count = min(count, len(people) // 2)
    return [people[index % len(people)] for index in range(turn * count, (turn + 1) * count)]


def quote(output: str) -> str:
    """Return a model's answer for use in the next question: short, and without special tokens' brackets."""
    return " ".join(output.translate(str.maketrans("<>[]", "    ")).split())[:60].rstrip(".")
