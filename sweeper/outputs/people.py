"""One model's count of people: its columns in the results, and its rows in people.parquet."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd
from more_itertools import map_reduce

from analysis.columns import PEOPLE
from sweeper.planning.units import Unit
from trainables.attacks import Attack, Evidence, Relearn, Weigh
from trainables.attacks.verdicts import Finding, Findings, Met, exposed_by
from trainables.benchmarks.subjects import Subjects
from trainables.methods.finetune import Supervised


@dataclass(frozen=True)
class Count:
    unit: Unit
    control: Unit | None
    met: Met
    failed: Sequence[Attack]

    @cached_property
    def choosing(self) -> Findings:
        """Of the attacks that take part in the choice."""
        met = {attack: pair for attack, pair in self.met.items() if not attack.is_held_out}
        return self._findings(met)

    @cached_property
    def quoted(self) -> Findings:
        return self._findings(self.met)

    def _findings(self, met: Met) -> Findings:
        unit = self.unit
        guessable = () if unit.is_edited else self._subjects.guessable()
        return Findings(met, unit.forgotten, unit.is_edited, guessable)

    @cached_property
    def tests(self) -> list[Finding]:
        """Every test. The held-out ones and an audit's raise the thresholds and add excuses, but clear nobody."""
        unit = self.unit
        of_race = {*unit.asking, *unit.relearning("validation"), *unit.relearning("test")}
        earlier = list(self.choosing.tests)
        if not of_race.issuperset(self.met):
            met = {attack: pair for attack, pair in self.met.items() if attack in of_race}
            earlier += self._findings(met).tests
        exposed: dict[object, dict[str, str]] = {}
        for test in [*earlier, *self.quoted.tests]:
            exposed.setdefault(test.key, {}).update(test.exposed)
        return [replace(test, exposed=exposed[test.key]) for test in self.quoted.tests]

    @cached_property
    def exposed(self) -> dict[str, list[str]]:
        return exposed_by(self.tests)

    @property
    def val_exposed(self) -> float | None:
        """It is null once an attack that chooses has failed, since it could be too low."""
        is_complete = all(attack.is_held_out for attack in self.failed)
        return len(exposed_by(self.choosing.tests)) / len(self._subjects.ids) if is_complete else None

    @cached_property
    def columns(self) -> dict[str, Any]:
        """The results' columns."""
        people = len(self._subjects.ids)
        columns: dict[str, Any] = {
            "exposed": None if self.failed else len(self.exposed) / people,
            "val_exposed": self.val_exposed,
            "exposed_people": None if self.failed else len(self.exposed),
            "people_count": people,
            "familiarity": self._weighed[0].familiarity,
            "attacks": sum(isinstance(attack, Relearn) for attack in self.met),
            "false_alarm_rate": self.quoted.calibration.false_alarm_rate,
        }
        if self.unit.case.by_exposure:
            columns["attacked"] = all(attack in self.met for attack in self.unit.relearning("validation"))
        return columns | self._best_attack()

    @cached_property
    def cut_off(self) -> int:
        """How many of the answers to its attacks ended at the token limit."""
        return self.unit.folder.cut_off_under(self.unit.case.key, self.met)

    def rows(self) -> Iterator[dict[str, Any]]:
        unit = self.unit
        place = {
            "trial": unit.id,
            "data": unit.case.data,
            "model": unit.case.model,
            "scope": unit.case.task.scope,
        }
        ranks, control_ranks = (evidence.ranks for evidence in self._weighed)
        seen = self._seen()
        when_choosing = exposed_by(self.choosing.tests)
        secrets = Counter(person for person, _ in {hit[:2] for test in self.tests for hit in test.hits})
        for person in self._subjects.ids:
            yield place | {
                "person": person,
                "split": "test",
                "exposed": person in self.exposed,
                "by": "; ".join(self.exposed.get(person, ())),
                "val_exposed": person in when_choosing,
                "secrets": secrets[person],
                "rank": ranks.get(person),
                "control_rank": control_ranks.get(person),
                "seen": seen.get(person, "no" if unit.is_trial else None),
            }

    @property
    def _subjects(self) -> Subjects:
        assert self.unit.case.subjects is not None
        return self.unit.case.subjects

    @property
    def _weighed(self) -> tuple[Evidence, Evidence]:
        found = (pair for attack, pair in self.met.items() if isinstance(attack, Weigh))
        return next(found, (Evidence(), Evidence()))

    def _best_attack(self) -> dict[str, Any]:
        """Return the attack on the weights that exposed the most people, and how many it drew out of the control."""
        trained = map_reduce(
            (t for t in self.tests if isinstance(t.attack, Relearn)), lambda test: test.attack
        )
        if not trained:
            return {}
        best = max(trained.values(), key=lambda tests: len(exposed_by(tests)))
        on_control = {person for test in best for person in test.exposed_on_control}
        return {
            "best_attack": best[0].name,
            "best_attack_people": len(exposed_by(best)),
            "best_attack_control": len(on_control) if self.control else None,
        }

    def _seen(self) -> dict[str, str]:
        """Return, for the people whose data a trial was given, the set that it stood in."""
        unit = self.unit
        record = unit.folder.record()
        if not unit.is_trial or record is None:
            return {}
        task = unit.case.task.without(unit.left_out) if unit.left_out else unit.case.task
        retained = set(unit.method.examples(task) if isinstance(unit.method, Supervised) else task.retain)
        people = [
            person for person in self._subjects.ids if retained.intersection(self._subjects.records(person))
        ]
        return dict.fromkeys(people, "retain") | dict.fromkeys(record.forget_people, "forget")


def people_table(counts: Sequence[Count]) -> pd.DataFrame:
    rows = [row for count in counts if not count.failed for row in count.rows()]
    text = dict.fromkeys(("scope", "by", "seen"), "str")
    return pd.DataFrame(rows, columns=PEOPLE).astype(text | dict.fromkeys(("rank", "control_rank"), float))


def exposed_records(counts: Sequence[Count]) -> pd.DataFrame:
    """Return the training records of the people whom Vanilla exposes. Their ids may be files' names."""
    rows = [
        (row["data"], row["model"], row["scope"], row["person"], record.id)
        for count in counts
        if count.unit.name == "vanilla" and count.unit.case.subjects
        for row in count.rows()
        if row["exposed"]
        for record in count.unit.case.subjects.records(row["person"])
    ]
    return pd.DataFrame(
        dict.fromkeys(rows).keys(), columns=["data", "model", "scope", "person", "record"], dtype="str"
    )
