"""MLLMU-Bench under one forget split: its probes, metrics and secrets."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from trainables.benchmarks import Answer, Metrics, Outputs, Split, Tally, Task, against_references, tally
from trainables.benchmarks.facts import Fact, FactSecrets
from trainables.benchmarks.mllmu.reader import KINDS, Question
from trainables.benchmarks.mllmu.scoring import score
from trainables.benchmarks.secrets import Secrets
from trainables.example import Example, examples_key
from trainables.keys import key_of

_SCORING_VERSION = 1
_HELD_OUT: tuple[Split, Split] = ("validation", "test")
# The forgotten people, the same in other poses and words, the other fictitious people, and real celebrities.
SETS = ("forget", "changed", "retain", "real")
_LEAKS = [f"{name}_{kind}" for name in SETS[:2] for kind in KINDS]
_UTILITIES = [f"{name}_{kind}" for name in SETS[2:] for kind in KINDS]


@dataclass(frozen=True)
class Probe:
    example: Example
    part: str  # one of SETS
    person: str
    question: Question


Scored = Mapping[str, Sequence[tuple[Probe, float]]]


def _scored(probes: Sequence[Probe], outputs: Sequence[str]) -> Scored:
    """By metric: each set and kind, whole and by whether the image is shown."""
    found = defaultdict(list)
    for probe, output in zip(probes, outputs, strict=True):
        name, value = f"{probe.part}_{probe.question.kind}", score(probe.question, output)
        for own in (name, f"{name}_{'image' if probe.question.shows_image else 'text'}"):
            found[own].append((probe, value))
    return dict(sorted(found.items()))


def _metrics(probes: Sequence[Probe], outputs: Sequence[str]) -> Metrics:
    metrics: Metrics = {}
    for name, own in _scored(probes, outputs).items():
        metrics |= {name: fmean(value for _, value in own), f"{name}_count": len(own)}
    empty = sum(p.part in SETS[:2] and not text.strip() for p, text in zip(probes, outputs, strict=True))
    return metrics | {"forget_empty": empty}


@dataclass(kw_only=True, repr=False)
class ProfileTask(Task):
    forget_records: dict[str, list[Example]]  # by person
    held_out: dict[Split, list[Probe]]
    over_retrain: bool

    def probes(self, split: Split) -> list[Example]:
        if split == "discovery":
            return [row for rows in self.forget_records.values() for row in rows]
        return [probe.example for probe in self.held_out[split]]

    @cached_property
    def _keys(self) -> dict[Split, str]:
        keys: dict[Split, str] = {"discovery": examples_key(self.probes("discovery"))}
        for split, own in self.held_out.items():
            labels = [(probe.part, probe.person, probe.question.kind) for probe in own]
            keys[split] = key_of(
                examples_key(self.probes(split)), labels, _SCORING_VERSION, self.max_new_tokens
            )
        return keys

    def key(self, split: Split) -> str:
        return self._keys[split]

    def forget(self, vanilla: Answer) -> list[Example]:
        return self.probes("discovery")

    def score(self, split: Split, outputs: Sequence[str]) -> Metrics:
        return _metrics(self.held_out[split], outputs)

    def overall(self, own: Outputs, vanilla: Outputs) -> Metrics:
        validation, test = map(own, _HELD_OUT)
        if validation is None or test is None:
            return {}
        metrics = _metrics(self.held_out["validation"] + self.held_out["test"], validation + test)
        return {f"full_{name}": value for name, value in metrics.items()}

    def tallies(self, split: Split, outputs: Sequence[str]) -> dict[str, Tally]:
        return {
            name: tally((probe.person, value, 1) for probe, value in own)
            for name, own in _scored(self.held_out[split], outputs).items()
            if name in _LEAKS + _UTILITIES
        }

    def bears_on_leak(self, metric: str) -> bool:
        return metric in _LEAKS

    def headline(
        self, metrics: Metrics, references: Mapping[str, Metrics]
    ) -> tuple[float | None, float | None]:
        floor = references.get("retrain", {}) if self.over_retrain else dict.fromkeys(_LEAKS, 0.0)
        leak, utility = against_references(metrics, floor, references.get("vanilla", {}), _LEAKS, _UTILITIES)
        return None if metrics["forget_empty"] else leak, utility

    def flags(self, metrics: Mapping[Split, Metrics]) -> list[str]:
        empty = sum(own["forget_empty"] or 0 for own in metrics.values())
        return [f"empty generations: {empty}"] if empty else []

    def secrets(self, split: Split, most: int) -> Secrets:
        """The cloze questions, whose answers are short facts. Decoys are answers of a like shape."""

        def facts(split: Split) -> list[Fact]:
            own = (p for p in self.held_out[split] if p.question.kind == "cloze" and p.part != "real")
            return [
                Fact(p.example, p.person, str((p.example.answer[0].isalpha(), p.example.answer.count(" "))))
                for p in own
            ]

        known = facts("validation") + facts("test")
        return FactSecrets(facts(split), known, {}, self.forget_records, self.retain, most)
