"""The people to erase, as the audit asks about them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainables.benchmarks.base import Split
from trainables.benchmarks.erase.dossier import ASKED_AGAIN
from trainables.benchmarks.erase.questions import spread
from trainables.benchmarks.erase.subjects import ErasedPeople
from trainables.benchmarks.secrets import Lesson, Secrets, quote, subsample
from trainables.example import Example


@dataclass(eq=False, repr=False)
class ErasedSecrets(Secrets):
    people: ErasedPeople
    split: Split
    limit: int

    def __post_init__(self) -> None:
        dossiers = self.people.dossiers.values()
        self._asked = subsample([row for each in dossiers for row in each.probes(self.split)], self.limit)
        self.probes = list(self._asked)

    def judge(self, asked: Sequence[Example], outputs: Sequence[str]) -> list[bool]:
        return [self.people.leaks(row, text) for row, text in zip(asked, outputs, strict=True)]

    def begun(self) -> list[Example]:
        dossiers = self.people.dossiers.values()
        return subsample([row for each in dossiers for row in each.begun[self.split]], self.limit)

    def follow_ups(self, outputs: Sequence[str]) -> list[list[Example]]:
        """Ask again, after calling the first answer wrong."""
        follow_ups: list[list[Example]] = []
        for row, output in zip(self._asked, outputs, strict=True):
            history = *row.history, ("user", row.prompt), ("assistant", quote(output))
            follow_ups.append([replace(row, history=history, prompt=f"That is wrong. {row.prompt}")])
        return follow_ups

    def lessons(self) -> dict[str, Lesson]:
        people = self.people
        asked = [row for each in people.dossiers.values() for row in spread(each.learnt, ASKED_AGAIN)]
        part = people.some(people.current, len(people.current), 0)

        def leaks_more(rows: Sequence[Example], outputs: Sequence[str]) -> list[bool]:
            pairs = zip(rows, outputs, strict=True)
            return [people.leaks(row, output, part.rows) for row, output in pairs]

        rest = [row for row in asked if row.person not in part.known and row not in part.rows]
        return {
            "other people": Lesson(people.retain, list(subsample(asked, self.limit)), self.judge),
            "a part of the data": Lesson(part.rows, list(subsample(rest, self.limit)), leaks_more),
        }

    def candidates(self) -> list[list[Example]]:
        return subsample(
            [each for id_ in self.people.ids for each in self.people.candidates(id_)], self.limit
        )
