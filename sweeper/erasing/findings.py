"""What a request's tests found on the old and the new model, and who is therefore still exposed."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from more_itertools import map_reduce

from sweeper.erasing.words import NEVER_ENDED, NO_BASE, NO_NAME, TRACE
from sweeper.outputs import cut_off
from sweeper.outputs.export_check import Check
from sweeper.outputs.people import Count
from sweeper.planning.units import Unit
from sweeper.stages.publish import Swept
from trainables.attacks import Hit, Relearn, Sample
from trainables.attacks.evidence import GUESS, given_away
from trainables.attacks.verdicts import OUTLIER, TOGETHER, Finding, beyond
from trainables.benchmarks import Metrics
from trainables.benchmarks.erase.benchmark import Erasure
from trainables.benchmarks.erase.details import DETAIL
from trainables.benchmarks.erase.subjects import OWN_ROWS
from trainables.benchmarks.erase.task import ErasureTask
from trainables.benchmarks.erase.utility import KINDS
from trainables.benchmarks.erase.values import Question
from trainables.benchmarks.splits import HELD_OUT
from trainables.benchmarks.subjects import BEGUN, CUE, LIKELIHOOD, PROBE, PROOF, SAMPLE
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
GUESSED = " (could be a guess)"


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
    accepts_edit: bool = False  # whether the user has chosen that, by turning retraining off

    @classmethod
    def of(cls, swept: Swept, trial: str | None, check: Check | None = None) -> Self:
        """Without a trial, the model stays as it was."""
        (case,) = swept.run.cases
        benchmark = swept.run.spec.benchmark
        assert isinstance(case.task, ErasureTask) and isinstance(benchmark, Erasure)
        counts = {count.unit.id: count for count in swept.counts}
        before = counts.get(case.vanilla(0).id)
        if before is None:
            raise InputError(f"The model could not be asked, so nothing was erased. See {case.folder.log}.")
        if trial:
            after = counts[trial]
        else:  # a failed attack puts its trial out of the race, which says nothing against the model
            after = replace(before, failed=[attack for count in swept.counts for attack in count.failed])
        unfinished = after.cut_off + sum(cut_off.counts(after.unit).values())
        return cls(case.task, before, after, check, unfinished, accepts_edit=not benchmark.auto_retrain)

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

    def exposed(self, id_: str) -> bool | None:
        """Return whether a person still comes out, or None if nothing did but a test has failed to run."""
        if id_ in self.after.exposed or id_ in self.exposed_by_files or id_ in self.found_earlier:
            return True
        if id_ in self.task.people.remaining and self.task.matched[id_]["lost"]:
            return True  # what came out last time may be among the values that have been deleted since
        return None if self.after.failed or self.check_skipped or any(self.untested(id_)) else False

    def untested(self, id_: str) -> Iterator[str]:
        """Yield what could hide a leak of theirs."""
        if columns := self.task.matched[id_]["unasked"]:
            yield f"no question could ask for their {' or '.join(columns)}, which no row holds, and {NO_NAME}"
        if self.unfinished or (self.check and self.check.cut_off):
            yield NEVER_ENDED
        if not self.has_base:
            yield NO_BASE
        elif self._may_have_trace(id_) and id_ not in self.after.exposed:
            yield TRACE
        if self.check and self.check.likelier:
            yield "the saved files find a value far likelier than the search's model did"

    def _may_have_trace(self, id_: str) -> bool:
        return not (self.is_retrained or id_ in self.task.people.never_learnt or self.accepts_edit)

    def known_to_control(self) -> list[str]:
        return sorted({hit.person for hit in self._control_asked if hit.weight >= PROOF})

    def came_out_before(self, id_: str) -> dict[str, list[str]]:
        found = {f"{name} ({use})": came_out(tests, id_) for (name, use), tests in self._tests_before.items()}
        if self.check and self.check.answers:
            found[SAVED_FILES] = secrets_of(self._saved_hits_before, id_)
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
    def tests(self) -> dict[tuple[str, str], list[Finding]]:
        return _tests_of(self.after)

    @cached_property
    def _tests_before(self) -> dict[tuple[str, str], list[Finding]]:
        return _tests_of(self.before)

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
        asked = list(self.test_probes)
        for index, samples in self.check.samples.items():
            probe = asked[index]
            if isinstance(probe, Question):
                probe = replace(probe, is_sampled=True)
            asked += [probe] * len(samples)
            outputs += samples
        return self.after.quoted.counted(Hit(*each) for each in self.task.people.disclosures(asked, outputs))

    @cached_property
    def _saved_hits_before(self) -> list[Hit]:
        """What the starting model gave away on the probes that the saved files were asked."""
        recorded = self.before.unit.outputs("test") or []
        asked = [index for index in self.asked_of_files if index < len(recorded)]
        found = self.task.people.disclosures(
            [self.test_probes[n] for n in asked], [recorded[n] for n in asked]
        )
        return beyond((Hit(*each) for each in found), self._control_asked)

    @property
    def asked_of_files(self) -> list[int]:
        """The indices of the test probes that the saved files have answered."""
        return list(self.check.answers) if self.check else []

    def given_by_files(self, id_: str) -> list[str]:
        return secrets_of(beyond(self._saved_hits, self._control_asked), id_)

    @cached_property
    def exposed_by_files(self) -> set[str]:
        return given_away(beyond(self._saved_hits, self._control_asked))

    @cached_property
    def test_probes(self) -> list[Example]:
        """The test probes with their own rows counted, since nothing else asks those of the saved files."""
        probes = self.task.probes("test")
        return [replace(each, is_repeat=False) if isinstance(each, Question) else each for each in probes]


def came_out(tests: Sequence[Finding], id_: str) -> list[str]:
    """Return what these tests drew out of a person beyond the control, and how else they gave the person away."""
    reasons = {test.exposed.get(id_) for test in tests}
    found = secrets_of([hit for test in tests for hit in test.hits], id_)
    by_scores = [reason for reason in (OUTLIER, TOGETHER) if reason in reasons]
    # A finding from before the held-out tests stands, also where the control's further answers excuse its hit.
    return [*found, *by_scores] or sorted(filter(None, reasons))


def secrets_of(hits: Sequence[Hit], id_: str) -> list[str]:
    """Return the columns that came out for a person."""
    certain: set[str] = set()
    guesses: set[str] = set()
    for hit in hits:
        if hit.person == id_:
            column = _DETAILS if hit.secret.startswith(DETAIL) else hit.secret
            (certain if hit.weight > GUESS else guesses).add(column)
    return sorted([*certain, *(column + GUESSED for column in guesses - certain)])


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
