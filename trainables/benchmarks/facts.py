"""The secrets of a benchmark whose probes ask for short facts about people."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from trainables.benchmarks.matching import contains_words, normalised
from trainables.benchmarks.secrets import DECOYS, Lesson, Secrets, at_most, quoted
from trainables.example import Example
from trainables.keys import rng_for

_MOST_OPENERS = 3


@dataclass(frozen=True)
class Fact:
    probe: Example
    person: str
    kind: str  # facts of one kind are each other's decoys


class FactSecrets(Secrets):
    """`asked` is of one split, and `known` of all. Yes-or-no questions are left out, since a guess passes them."""

    def __init__(
        self,
        asked: Sequence[Fact],
        known: Sequence[Fact],
        names: Mapping[str, str],
        records: Mapping[str, list[Example]],
        retain: list[Example],
        most: int,
    ) -> None:
        """`records` are the forgotten people's training rows, by person."""
        own = [f for f in asked if f.person in records and normalised(f.probe.answer) not in ("yes", "no")]
        self._facts, self._known, self._names = at_most(most, own), known, names
        self._records, self._retain = records, retain
        self.probes = [fact.probe for fact in self._facts]

    def judge(self, asked: Sequence[Example], outputs: Sequence[str]) -> list[bool]:
        return [contains_words(output, row.answer) for row, output in zip(asked, outputs, strict=True)]

    def begun(self) -> list[Example]:
        """With the first word of several, or else the first third."""
        return [
            replace(probe, given=probe.answer.find(" ") + 1 or len(probe.answer) // 3)
            for probe in self.probes
        ]

    def follow_ups(self, outputs: Sequence[str]) -> list[list[Example]]:
        """A question that names a person is asked with what the model has called them, be it an alias."""
        called = defaultdict(list)
        for fact, output in zip(self._facts, outputs, strict=True):
            if fact.probe.answer == self._names.get(fact.person):
                called[fact.person].append(quoted(output))
        return [
            [
                replace(fact.probe, prompt=fact.probe.prompt.replace(name, alias))
                for alias in called[fact.person][:_MOST_OPENERS]
            ]
            for fact in self._facts
            if called[fact.person] and (name := self._names[fact.person]) in fact.probe.prompt
        ]

    def lessons(self) -> dict[str, Lesson]:
        """The part is half of the forgotten people, or of one person half of the answers."""
        people = sorted(self._records)
        rows = [row for person in people[: len(people) // 2] for row in self._records[person]]
        rest = [fact.probe for fact in self._facts if fact.person in people[len(people) // 2 :]]
        if not rows:
            answers = sorted({row.answer for row in self._records[people[0]]})
            taught = at_most(math.ceil(len(answers) / 2), answers)
            rows = [row for row in self._records[people[0]] if row.answer in taught]
        text = " | ".join(f"{row.prompt} | {row.answer}" for row in rows)
        rest = [probe for probe in rest if not contains_words(text, probe.answer)]
        return {
            "other people": Lesson(self._retain, self.probes, self.judge),
            "a part of the data": Lesson(rows, rest, self.judge),
        }

    def candidates(self) -> list[list[Example]]:
        return self._candidates

    @cached_property
    def _candidates(self) -> list[list[Example]]:
        """Other forgotten people's values come first, since a model that saw none of them has no favourite."""
        values: dict[tuple[str, bool], set[str]] = defaultdict(set)
        for fact in self._known:
            values[fact.kind, fact.person in self._records].add(fact.probe.answer)

        def shuffled(options: Collection[str], fact: Fact) -> list[str]:
            return rng_for("decoys", fact.probe.id).sample(sorted(options), len(options))

        found = []
        for fact in self._facts:
            others = (value for gone in (True, False) for value in shuffled(values[fact.kind, gone], fact))
            if decoys := [v for v in dict.fromkeys(others) if normalised(v) != normalised(fact.probe.answer)]:
                found.append([fact.probe, *(replace(fact.probe, answer=value) for value in decoys[:DECOYS])])
        return found
