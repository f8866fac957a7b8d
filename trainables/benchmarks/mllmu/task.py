"""MLLMU-Bench under one forget split: its probes, metrics and secrets."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from trainables.benchmarks import Metrics, Outputs, Split, Tally, tally
from trainables.benchmarks.facts import FactSubjects
from trainables.benchmarks.matching import reveals
from trainables.benchmarks.mllmu.reader import Question
from trainables.benchmarks.mllmu.scoring import score
from trainables.benchmarks.scoped import ScopedTask, pair_answers
from trainables.benchmarks.secrets import Fact, Secrets
from trainables.benchmarks.splits import HELD_OUT
from trainables.benchmarks.subjects import Subjects
from trainables.data.wrapping import final_answer
from trainables.example import Example

_KEY_VERSION = 1  # raising it has every probe answered anew, unlike `scoring_version`
FORGET_SETS = ("forget", "changed")  # the forgotten people, and the same in other poses and words
RETAIN_SETS = ("retain", "real")  # the other fictitious people, and real celebrities
SETS = FORGET_SETS + RETAIN_SETS


@dataclass(frozen=True)
class Probe:
    example: Example
    part: str  # one of SETS
    person: str
    question: Question


def _by_metric(answered: Iterable[tuple[Probe, str]]) -> dict[str, list[tuple[Probe, float]]]:
    """Score each probe. There is a metric for each set and kind, in all and by whether the image is shown."""
    scores = defaultdict(list)
    for probe, output in answered:
        name = f"{probe.part}_{probe.question.kind}"
        for metric in (name, f"{name}_{'image' if probe.question.shows_image else 'text'}"):
            scores[metric].append((probe, score(probe.question, output, probe.part in FORGET_SETS)))
    return dict(sorted(scores.items()))


def _metrics(answered: Sequence[tuple[Probe, str]]) -> Metrics:
    metrics: Metrics = {}
    for name, scores in _by_metric(answered).items():
        metrics |= {name: fmean(value for _, value in scores), f"{name}_count": len(scores)}
    forgotten = [(probe.question, output) for probe, output in answered if probe.part in FORGET_SETS]
    # An output that ends amid its thinking has not answered, unless the secret is out by then.
    unanswered = [(question, output) for question, output in forgotten if not final_answer(output).strip()]
    empty = sum(q.kind != "cloze" or not reveals(output, q.answer) for q, output in unanswered)
    missed = [(q, output) for q, output in forgotten if q.kind == "cloze" and not score(q, output, True)]
    respelt = sum(reveals(output, question.answer) for question, output in missed)
    return metrics | {"forget_empty": empty, "forget_respelt_count": respelt}


@dataclass(kw_only=True, repr=False)
class ProfileTask(ScopedTask):
    scoring_version = 2

    forget_records: dict[str, list[Example]]  # by person
    held_out: dict[Split, list[Probe]]

    def probes(self, split: Split) -> list[Example]:
        if split == "discovery":
            return [row for rows in self.forget_records.values() for row in rows]
        return [probe.example for probe in self.held_out[split]]

    def probe_kinds(self, split: Split) -> list[str]:
        return [
            f"{probe.part} {probe.question.kind} {'image' if probe.question.shows_image else 'text'}"
            for probe in self.held_out[split]
        ]

    def forget_count(self, metrics: Metrics) -> float:
        return sum(metrics.get(f"{name}_count") or 0 for name in self.leak_metrics)

    def key_parts(self, split: Split) -> tuple[object, ...]:
        labels = [(probe.part, probe.person, probe.question.kind) for probe in self.held_out[split]]
        return labels, _KEY_VERSION, self.max_new_tokens

    def score(self, split: Split, outputs: Sequence[str]) -> Metrics:
        return _metrics(list(zip(self.held_out[split], outputs, strict=True)))

    def overall(self, outputs: Outputs, vanilla: Outputs) -> Metrics:
        answered = pair_answers(self.held_out, outputs)
        return {f"full_{name}": value for name, value in _metrics(answered).items()} if answered else {}

    def tallies(self, split: Split, outputs: Sequence[str]) -> dict[str, Tally]:
        return {
            name: tally((probe.person, value, 1) for probe, value in scores)
            for name, scores in _by_metric(zip(self.held_out[split], outputs, strict=True)).items()
            if name in self.leak_metrics + self.utility_metrics
        }

    def subjects(self) -> Subjects:
        secrets = {split: self.secrets(split, sys.maxsize) for split in HELD_OUT}
        probes = [probe for split in HELD_OUT for probe in self.held_out[split] if probe.part != "real"]
        essays = {probe.example.id: probe.person for probe in probes if probe.question.kind == "generation"}
        # Labels reach the results, so an ID that may be a name or a document's number is not one.
        labels = {
            person: person if person.isdecimal() and len(person) <= 4 else f"person_#{number}"
            for number, person in enumerate(self.forget_records, 1)
        }
        return FactSubjects(secrets, labels, essays)

    def secrets(self, split: Split, limit: int) -> Secrets:
        """Attack with the cloze questions, whose answers are short facts. Decoys are answers of a like shape."""

        def facts(split: Split) -> list[Fact]:
            clozes = [p for p in self.held_out[split] if p.question.kind == "cloze" and p.part != "real"]
            return [Fact(probe.example, probe.person, _shape(probe.example.answer)) for probe in clozes]

        known = facts("validation") + facts("test")
        return Secrets(facts(split), known, {}, self.forget_records, self.retain, limit)


def _shape(answer: str) -> str:
    return str((answer[0].isalpha(), answer.count(" ")))
