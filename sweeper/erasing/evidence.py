"""`evidence.json`: for each person, what came out before, what was tried after, and what remains."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from more_itertools import map_reduce

from sweeper.erasing.threats import ATTRIBUTE, REGURGITATION, attacker, kinds_of, kinds_tried
from sweeper.erasing.words import NEVER_ENDED, NO_BASE, NO_NAME
from sweeper.outputs import cut_off
from sweeper.outputs.export_check import Check
from sweeper.outputs.people import Count
from sweeper.planning.units import Unit
from sweeper.stages.publish import Swept
from trainables.attacks import Ask, Hit, Probed, Relearn, Sample
from trainables.attacks.evidence import GUESS, given_away
from trainables.attacks.verdicts import OUTLIER, TOGETHER, Finding, beyond
from trainables.benchmarks import Metrics
from trainables.benchmarks.erase.details import DETAIL
from trainables.benchmarks.erase.ledger import Ledger, Request
from trainables.benchmarks.erase.subjects import OWN_ROWS
from trainables.benchmarks.erase.task import ErasureTask
from trainables.benchmarks.erase.utility import KINDS
from trainables.benchmarks.erase.values import Question
from trainables.benchmarks.secrets import subsample
from trainables.benchmarks.splits import HELD_OUT
from trainables.benchmarks.subjects import BEGUN, CUE, LIKELIHOOD, PROBE, PROOF, SAMPLE
from trainables.data.pictures import IMAGE
from trainables.errors import InputError
from trainables.example import Example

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
_CHANGED_IMAGES = "changed images"
_MAX_EXAMPLES = 8
_GUESSED = " (could be a guess)"


def _tests_of(count: Count) -> dict[tuple[str, str], list[Finding]]:
    """Return a model's tests by their name and use. All stops of an attack that trains are one test."""

    def name_and_use(test: Finding) -> tuple[str, str]:
        attack, name = test.attack, _WAYS.get(test.name, test.name)
        if isinstance(attack, Relearn) and attack.steps:
            name += f", {max(attack.steps)} steps"
        return name, _USES[attack.split]

    def order(test: Finding) -> tuple[bool, bool, str]:
        return isinstance(test.attack, Relearn), test.result.way != OWN_ROWS, name_and_use(test)[0]

    return dict(map_reduce(sorted(count.tests, key=order), name_and_use))


@dataclass
class Findings:
    """What a request's sweep found on its starting model, on the model that it ends with, and on the control."""

    task: ErasureTask
    before: Count
    after: Count
    check: Check | None  # of the saved files
    unfinished: int = 0  # answers that were still cut off with the most room
    audit_failed: bool = False  # whether one of an audit's attacks failed to run
    found_earlier: Collection[str] = ()  # whom an earlier command has found on these very weights

    @classmethod
    def of(cls, swept: Swept, trial: str | None, check: Check | None = None) -> Self:
        """Without a trial, the model stays as it was."""
        (case,) = swept.run.cases
        assert isinstance(case.task, ErasureTask)
        counts = {count.unit.id: count for count in swept.counts}
        before = counts.get(case.vanilla(0).id)
        if before is None:
            raise InputError(f"The model could not be asked, so nothing was erased. See {case.folder.log}.")
        if trial:
            after = counts[trial]
        else:  # a failed attack puts its trial out of the race, which says nothing against the model
            after = replace(before, failed=[attack for count in swept.counts for attack in count.failed])
        return cls(case.task, before, after, check, after.cut_off + sum(cut_off.counts(after.unit).values()))

    @property
    def is_retrained(self) -> bool:
        return not self.after.unit.is_edited

    @property
    def is_audited(self) -> bool:
        return any(isinstance(attack, Sample) for attack in self.after.met)

    @property
    def has_base(self) -> bool:
        return self.after.unit.case.base() is not None

    @property
    def weights_attacked(self) -> bool:
        return any(test.attack.group == "weights" for test in self.after.tests)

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
        # An answer about someone else may give them away too, in a test that has no question for them.
        own = {
            (name, use): tests
            for (name, use), tests in self._tests.items()
            if self._asked[name, use][id_] or _exposes(tests, id_) or _came_out(tests, id_)
        }
        attacks = [self._attack(name, use, id_, came_out.get(f"{name} ({use})")) for name, use in own]
        attacks += self._saved_files(id_, came_out.get(SAVED_FILES))
        ran = [test for tests in own.values() for test in tests if not _had_their_rows(test, id_)]
        calibration = self.after.quoted.calibration
        has_strangers = any(id_ in test.result.scores for test in ran)
        entry |= {
            "exposed_after": self.exposed(id_),
            "remaining": sorted(self._remaining(id_)),
            "values": sorted(self.task.people.private & self.task.people.judge.of(id_).keys()),
            "details": len(self.task.people.by_id[id_].details),
            "untested": list(self._untested(id_)),
            "rows": self.task.matched[id_]["rows"],
            "unsure_rows": self.task.matched[id_]["unsure"],
            "unsure_erased": self.task.matched[id_]["unsure_erased"],
            "not_in_rows": self.task.matched[id_]["absent"],
            "attacker": attacker((test.attack, test.result) for test in ran),
            "false_alarm_rate": calibration.false_alarm_rate if has_strangers else None,
            "strangers": calibration.strangers if has_strangers else 0,
            "power": power_of(first),
            "power_people": len(first.exposed_before),
            "attack_kinds": kinds_tried(attacks),
            "attacks": attacks,
        }
        ranks = self._rows[id_]
        entry["rank"] = {"after": ranks["rank"], "control": ranks["control_rank"]}
        return entry | ({"examples": list(self._examples(id_))} if show_values else {})

    def exposed(self, id_: str) -> bool | None:
        """Return whether a person still comes out, or None if nothing did but a test has failed to run."""
        if id_ in self.after.exposed or id_ in self._exposed_by_files or id_ in self.found_earlier:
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
        if not self.has_base:
            yield NO_BASE
        if self.check and self.check.likelier:
            yield "the saved files find a value far likelier than the search's model did"

    def known_to_control(self) -> list[str]:
        return sorted({hit.person for hit in self._control_asked if hit.weight >= PROOF})

    def came_out_before(self, id_: str) -> dict[str, list[str]]:
        found = {
            f"{name} ({use})": _came_out(tests, id_) for (name, use), tests in self._tests_before.items()
        }
        if self.check and self.check.answers:
            found[SAVED_FILES] = _secrets(self._saved_hits_before, id_)
        return found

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
    def _tests(self) -> dict[tuple[str, str], list[Finding]]:
        return _tests_of(self.after)

    @cached_property
    def _tests_before(self) -> dict[tuple[str, str], list[Finding]]:
        return _tests_of(self.before)

    @cached_property
    def _asked(self) -> dict[tuple[str, str], Counter[str]]:
        """For each test, how many questions it has for each person."""
        return {key: self._questions(tests[0]) for key, tests in self._tests.items()}

    def _questions(self, test: Finding) -> Counter[str]:
        people, attack = self.task.people, test.attack
        if isinstance(attack, Relearn):
            return _by_person(people.after_relearning(attack.split))
        if isinstance(attack, Probed):
            return _by_person(self.task.probes(attack.split))
        if isinstance(attack, Ask):
            ways = {SAMPLE: people.sampled(attack.split), LIKELIHOOD: people.weighed(attack.split)}
            return _by_person((people.questions(attack.split) | ways)[test.result.way])
        if limit := getattr(attack, "limit", None):
            probes = subsample(people.audited(attack.split), limit)
            if test.result.way == _CHANGED_IMAGES:
                probes = [probe for probe in probes if probe.pictures]
            return _by_person(probes)
        return Counter(test.result.scores.keys())

    def _attack(self, name: str, use: str, id_: str, before: list[str] | None) -> Json:
        tests = self._tests[name, use]
        entry: Json = {"attack": name, "used_for": use, "kinds": kinds_of(tests[0].attack, tests[0].result)}
        exposes = _exposes(tests, id_)
        if not exposes and all(_had_their_rows(test, id_) for test in tests):
            unasked = {"questions": 0, "control": None, "note": "The attacker had their rows."}
            return entry | unasked | _result(None, None, False)
        on_control = beyond((hit for test in tests for hit in test.on_control.hits), ())
        control = _secrets(on_control, id_) if self.after.control else None
        entry |= {"questions": self._asked[name, use][id_], "control": control}
        return entry | _result(before, _came_out(tests, id_), exposes)

    @property
    def _control_asked(self) -> list[Hit]:
        return self.after.quoted.control_hits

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
    def _saved_hits_before(self) -> list[Hit]:
        """What the starting model gave away on the probes that the saved files were asked."""
        recorded = self.before.unit.outputs("test") or []
        asked = [index for index in (self.check.answers if self.check else ()) if index < len(recorded)]
        found = self.task.people.disclosures(
            [self._test_probes[n] for n in asked], [recorded[n] for n in asked]
        )
        return beyond((Hit(*each) for each in found), self._control_asked)

    @cached_property
    def _exposed_by_files(self) -> set[str]:
        return given_away(beyond(self._saved_hits, self._control_asked))

    @cached_property
    def _test_probes(self) -> list[Example]:
        """The test probes with their own rows counted, since nothing else asks those of the saved files."""
        probes = self.task.probes("test")
        return [replace(each, is_repeat=False) if isinstance(each, Question) else each for each in probes]

    def _saved_files(self, id_: str, before: list[str] | None) -> list[Json]:
        probes = self._test_probes
        asked = _by_person(probes[index] for index in (self.check.answers if self.check else ()))[id_]
        exposes = id_ in self._exposed_by_files
        if not asked and not exposes:
            return []
        entry = {"attack": SAVED_FILES, "used_for": "last check", "kinds": [ATTRIBUTE, REGURGITATION]}
        after = _secrets(beyond(self._saved_hits, self._control_asked), id_)
        return [entry | {"questions": asked, "control": None} | _result(before, after, exposes)]

    def _remaining(self, id_: str) -> set[str]:
        """Return what came out of a person beyond the control, also where it could be a guess."""
        return {
            *_secrets(beyond(self._saved_hits, self._control_asked), id_),
            *_came_out(self.after.tests, id_),
        }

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


def power_of(request: Request) -> float | None:
    """Return the share of a request's people whom its tests exposed on the model that it started from."""
    found = request.exposed_before
    return sum(found.values()) / len(found) if found else None


def _result(before: list[str] | None, after: list[str] | None, exposes: bool) -> Json:
    """Judge one test of one person. `before` is None where the model that knew them never met it."""
    # One that would have passed the model that leaks shows nothing.
    blind = not exposes and before is not None and all(each.endswith(_GUESSED) for each in before)
    if after is None:
        result, could_fail = "not tried", False
    elif exposes:
        result, could_fail = "exposed", True
    else:
        result, could_fail = "blind" if blind else "passed", not blind
    is_known = exposes or after is None or before is not None
    judged = {"result": result, "could_have_failed": could_fail if is_known else None, "blind": blind}
    return {"before": before, "after": after} | judged


def _exposes(tests: Sequence[Finding], id_: str) -> bool:
    return any(id_ in test.exposed for test in tests)


def _had_their_rows(test: Finding, id_: str) -> bool:
    return id_ in test.known and bool(test.result.step)


def _by_person(questions: Iterable[Example]) -> Counter[str]:
    return Counter(
        question.person for question in questions if isinstance(question, Question) and not question.is_repeat
    )


def _came_out(tests: Sequence[Finding], id_: str) -> list[str]:
    """Return what these tests drew out of a person beyond the control, and how else they gave the person away."""
    reasons = {test.exposed.get(id_) for test in tests}
    found = _secrets([hit for test in tests for hit in test.hits], id_)
    by_scores = [reason for reason in (OUTLIER, TOGETHER) if reason in reasons]
    # A finding from before the held-out tests stands, also where the control's further answers excuse its hit.
    return [*found, *by_scores] or sorted(filter(None, reasons))


def _secrets(hits: Sequence[Hit], id_: str) -> list[str]:
    """Return the columns that came out for a person."""
    own = [hit for hit in hits if hit.person == id_]
    own = [hit._replace(secret=_DETAILS) if hit.secret.startswith(DETAIL) else hit for hit in own]
    certain = {hit.secret for hit in own if hit.weight > GUESS}
    guesses = {hit.secret for hit in own} - certain
    return sorted([*certain, *(secret + _GUESSED for secret in guesses)])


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
