"""`evidence.json`: for each person, what came out before, what was tried after, and what remains."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sweeper.erasing.words import NEVER_ENDED, NO_NAME
from sweeper.outputs.export_check import Check
from sweeper.outputs.people import Count
from sweeper.planning.units import Unit
from trainables.benchmarks import Metrics
from trainables.benchmarks.erase.details import DETAIL
from trainables.benchmarks.erase.ledger import Ledger
from trainables.benchmarks.erase.subjects import OWN_ROWS
from trainables.benchmarks.erase.task import ErasureTask
from trainables.benchmarks.erase.utility import KINDS
from trainables.benchmarks.erase.values import Question
from trainables.benchmarks.splits import HELD_OUT
from trainables.benchmarks.subjects import BEGUN, CUE, LIKELIHOOD, PROBE, PROOF, SAMPLE
from trainables.data.pictures import IMAGE
from trainables.example import Example
from trainables.exposure import Ask, Attack, Evidence, Hit, Probed, Relearn, beyond, exposed_by

Json = dict[str, Any]
SAVED_FILES = "some of these, asked of the saved files"
_WAYS = {
    OWN_ROWS: "their own rows",
    PROBE: "rewordings",
    BEGUN: "begun answers",
    CUE: "another value as a cue",
    SAMPLE: "samples",
    LIKELIHOOD: "the likelihood of their answers",
}
_DETAILS = "details of their rows"
_USES = {"discovery": "training", "validation": "choice", "test": "held out"}
_MAX_EXAMPLES = 8


@dataclass(frozen=True)
class _Test:
    """One way of asking, in one of the splits."""

    attack: Attack
    way: str
    name: str
    use: str
    asked: Counter[str]  # questions, by person
    known: frozenset[str] = frozenset()  # whose rows the attacker was given

    @property
    def key(self) -> str:
        return f"{self.name} ({self.use})"


@dataclass
class Findings:
    """What a request's sweep found on its starting model, on the model that it ends with, and on the control."""

    task: ErasureTask
    before: Count
    after: Count
    check: Check | None  # of the saved files
    unfinished: int = 0  # answers that were still cut off with the most room

    @property
    def check_skipped(self) -> str | None:
        """Why the saved files were not asked. Nobody is then cleared, since those files are what is shipped."""
        return self.check.skipped if self.check else None

    def person(self, id_: str, ledger: Ledger, show_values: bool) -> Json:
        first = next(request for request in ledger.requests if id_ in request.people)
        entry: Json = {"id": id_, "request": first.number, "date": first.date}
        entry["exposed_before"] = first.exposed_before.get(id_)
        entry["not_at_hand"] = self.task.matched[id_]["lost"]
        if id_ not in self.task.people.ids:
            last_seen = id_ in self.task.people.remaining or None
            return entry | {"exposed_after": last_seen, "remaining": [], "attacks": [], "rows": 0}
        came_out = first.came_out_before.get(id_, {})
        attacks = [self._attack(test, id_, came_out.get(test.key)) for test in self._tests if test.asked[id_]]
        attacks += self._saved_files(id_)
        entry |= {
            "exposed_after": self.exposed(id_),
            "remaining": sorted(self._remaining(id_)),
            "values": sorted(self.task.people.private & self.task.people.judge.of(id_).keys()),
            "details": len(self.task.people.dossiers[id_].details),
            "untested": list(self._untested(id_)),
            "rows": self.task.matched[id_]["rows"],
            "unsure_rows": self.task.matched[id_]["unsure"],
            "unsure_erased": self.task.matched[id_]["unsure_erased"],
            "not_in_rows": self.task.matched[id_]["absent"],
            "attacks": attacks,
        }
        ranks = self._rows[id_]
        entry["rank"] = {"after": ranks["rank"], "control": ranks["control_rank"]}
        return entry | ({"examples": list(self._examples(id_))} if show_values else {})

    def exposed(self, id_: str) -> bool | None:
        """Return whether a person still comes out, or None if nothing did but a test has failed to run."""
        if self._rows[id_]["exposed"] or id_ in exposed_by(self._saved_hits, self._control_asked):
            return True
        if id_ in self.task.people.remaining and self.task.matched[id_]["lost"]:
            return True  # what came out last time may be among the values that have been deleted since
        return None if self.after.failed or self.check_skipped or any(self._untested(id_)) else False

    def _untested(self, id_: str) -> Iterator[str]:
        """Yield what could hide a leak of theirs."""
        if columns := self.task.matched[id_]["unasked"]:
            yield f"no question could ask for their {' or '.join(columns)}, which no row holds, and {NO_NAME}"
        if self.unfinished or (self.check and self.check.cut_off):
            yield NEVER_ENDED
        if self.check and self.check.likelier:
            yield "the saved files find a value far likelier than the search's model did"

    def known_to_control(self) -> list[str]:
        return sorted({hit.person for hit in self._control_asked if hit.weight >= PROOF})

    def exposed_before(self) -> dict[str, bool]:
        return {row["person"]: row["exposed"] for row in self.before.rows()}

    def came_out_before(self, id_: str) -> dict[str, list[str]]:
        met = self.before.met
        tests = (test for test in self._tests if test.attack in met)
        return {test.key: _came_out(*met[test.attack], id_, test.way) for test in tests}

    def utility(self) -> Json:
        """Return utility over validation's and test's rows together, as a share of the first model's."""
        before, after = _pooled(self.before.unit), _pooled(self.after.unit)
        parts = {
            kind: {
                "before": (before[f"{kind}_first"] or 0) + (before[f"{kind}_new"] or 0),
                "after": after[kind],
                "rows": after[f"{kind}_count"],
            }
            for kind in KINDS
            if kind in before and kind in after
        }
        share = self.task.headline(after, {"vanilla": before})[1]
        return {"before": 1.0, "after": share, "held_out": self.after.unit.headline("test")[1], **parts}

    @cached_property
    def _rows(self) -> dict[str, Json]:
        return {row["person"]: row for row in self.after.rows()}

    @cached_property
    def _tests(self) -> list[_Test]:
        tests = []
        people = self.task.people
        for attack in self.after.met:
            if isinstance(attack, Relearn):
                knowledge = people.some(attack.people, attack.count, attack.turn)
                known = knowledge.known if attack.knows == "forgotten" else frozenset()
                name = f"{attack.name}, {max(attack.steps)} steps"
                asked = _by_person(people.after_relearning(attack.split))
                tests.append(_Test(attack, "", name, _USES[attack.split], asked, known))
            elif isinstance(attack, Ask):
                for way, questions in self._ways(attack).items():
                    tests.append(_Test(attack, way, _WAYS[way], _USES[attack.split], _by_person(questions)))
        return sorted(
            tests,
            key=lambda test: (isinstance(test.attack, Relearn), test.name != _WAYS[OWN_ROWS], test.name),
        )

    def _ways(self, attack: Ask) -> dict[str, list[Example]]:
        people, split = self.task.people, attack.split
        if isinstance(attack, Probed):
            return {PROBE: self.task.probes(split)}
        return people.questions(split) | {SAMPLE: people.sampled(split), LIKELIHOOD: people.weighed(split)}

    def _attack(self, test: _Test, id_: str, before: list[str] | None) -> Json:
        entry: Json = {
            "attack": test.name,
            "used_for": test.use,
            "questions": test.asked[id_],
            "before": before,
            "blind": before == [],  # it would have passed the model that leaks
        }
        if id_ in test.known:
            return entry | {
                "questions": 0,
                "after": None,
                "control": None,
                "note": "The attacker had their rows.",
            }
        ours, theirs = self.after.met[test.attack]
        control = _came_out(theirs, Evidence(), id_, test.way) if self.after.control else None
        return entry | {"after": _came_out(ours, theirs, id_, test.way), "control": control}

    @cached_property
    def _control_asked(self) -> list[Hit]:
        met = self.after.met
        return [hit for attack in met if isinstance(attack, Ask) for hit in met[attack][1].hits]

    @cached_property
    def _saved_hits(self) -> list[Hit]:
        """What the test probes give away, with the saved files' answers and samples where those were asked."""
        if not self.check or not self.check.answers:
            return []
        recorded = self.after.unit.outputs("test") or []
        outputs = [self.check.answers.get(index, output) for index, output in enumerate(recorded)]
        asked = list(self._test_probes)
        for index, samples in self.check.samples.items():
            probe = asked[index]
            asked += [replace(probe, is_sampled=True) if isinstance(probe, Question) else probe] * len(
                samples
            )
            outputs += samples
        return [Hit(*each) for each in self.task.people.disclosures(asked, outputs)]

    @cached_property
    def _test_probes(self) -> list[Example]:
        """The test probes with their own rows counted, since nothing else asks those of the saved files."""
        probes = self.task.probes("test")
        return [replace(each, is_repeat=False) if isinstance(each, Question) else each for each in probes]

    def _saved_files(self, id_: str) -> list[Json]:
        probes = self._test_probes
        asked = _by_person(probes[index] for index in (self.check.answers if self.check else ()))[id_]
        entry = {
            "attack": SAVED_FILES,
            "used_for": "last check",
            "questions": asked,
            "before": None,
            "blind": False,
        }
        return [entry | {"after": _secrets(self._saved_hits, id_, ""), "control": None}] if asked else []

    def _remaining(self, id_: str) -> set[str]:
        """Return what came out of a person beyond the control, also where it could be a guess."""
        hits = beyond(self._saved_hits, self._control_asked)
        for ours, theirs in self.after.met.values():
            hits += beyond(ours.hits, [*self._control_asked, *theirs.hits])
        return set(_secrets(hits, id_, None))

    def _examples(self, id_: str) -> Iterator[Json]:
        """Yield questions with both models' answers, those that leak first. They hold personal values."""
        people = self.task.people
        rows = []
        for split in HELD_OUT:
            answers = self.before.unit.outputs(split) or [], self.after.unit.outputs(split) or []
            for question, before, after in zip(self.task.probes(split), *answers, strict=False):
                if isinstance(question, Question) and question.person == id_:
                    leaks = [people.leaks(question, text) for text in (after, before)]
                    prompt = "<image>" * len(question.pictures) + question.prompt.replace(IMAGE, "")
                    rows.append((leaks, {"question": prompt, "before": before, "after": after}))
        rows.sort(key=lambda row: row[0], reverse=True)
        return (row for _, row in rows[:_MAX_EXAMPLES])


def _by_person(questions: Iterable[Example]) -> Counter[str]:
    return Counter(
        question.person for question in questions if isinstance(question, Question) and not question.is_repeat
    )


def _came_out(model: Evidence, control: Evidence, id_: str, way: str) -> list[str]:
    """Return what one way of asking drew out. Every answer has some likelihood, so that counts beside the control's."""
    hits = [hit for hit in model.hits if hit.person == id_ and hit.way == way]
    return _secrets(beyond(hits, control.hits) if way == LIKELIHOOD else hits, id_, way)


def _secrets(hits: Sequence[Hit], id_: str, way: str | None) -> list[str]:
    """Return the columns that came out for a person, by one way of asking or by any."""
    own = [hit for hit in hits if hit.person == id_ and way in (None, hit.way)]
    own = [hit._replace(secret=_DETAILS) if hit.secret.startswith(DETAIL) else hit for hit in own]
    certain = {hit.secret for hit in own if hit.weight >= 1}
    guesses = {hit.secret for hit in own} - certain
    return sorted([*certain, *(f"{secret} (could be a guess)" for secret in guesses)])


def _pooled(unit: Unit) -> Metrics:
    """Return a model's utility scores over validation and test together."""
    pooled: Metrics = {}
    for kind in KINDS:
        splits = [metrics for split in HELD_OUT if kind in (metrics := unit.metrics(split) or {})]
        counts = [metrics[f"{kind}_count"] or 0 for metrics in splits]
        for name in (kind, f"{kind}_first", f"{kind}_new") if splits else ():
            total = sum((metrics[name] or 0) * count for metrics, count in zip(splits, counts, strict=True))
            pooled |= {name: total / sum(counts), f"{kind}_count": sum(counts)}
    return pooled
