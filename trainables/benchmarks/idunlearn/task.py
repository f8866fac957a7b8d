"""IDUnlearn-Bench on one data set under one scope: its probes, metrics, and the rule for `leak` and `utility`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from trainables.benchmarks import (
    Answer,
    Graph,
    Metrics,
    Outputs,
    Split,
    Tally,
    Task,
    against_references,
    tally,
)
from trainables.benchmarks.facts import Fact, FactSecrets
from trainables.benchmarks.idunlearn.analyses import against_vanilla, any_path
from trainables.benchmarks.idunlearn.graph import Node, graph_of
from trainables.benchmarks.idunlearn.probes import Probe
from trainables.benchmarks.idunlearn.scoring import SIDES, Answered, by_probe, recovery
from trainables.benchmarks.secrets import Secrets
from trainables.data.people.tasks import FAMILIES, SUBTASKS, TASKS
from trainables.example import Example, examples_key
from trainables.keys import key_of

_SCORING_VERSION = 1
FEW_PROBES = 30  # below this, a 95% interval around a share can be wider than ±18 points
# With fewer people the probes are resampled, and an interval speaks of those people alone.
_FEWEST_TO_RESAMPLE = 5
_HELD_OUT: tuple[Split, Split] = ("validation", "test")


@dataclass(kw_only=True, repr=False)
class PeopleTask(Task):
    forgotten: frozenset[str]
    people: list[Node]
    forget_records: list[Example]
    held_out: dict[Split, dict[Probe, Example]]
    leak_metrics: list[str]
    utility_metrics: list[str]
    over_retrain: bool
    empty_tolerance: float
    counts: Metrics  # of records that were left out or are suspect

    def probes(self, split: Split) -> list[Example]:
        return self.forget_records if split == "discovery" else list(self.held_out[split].values())

    @cached_property
    def _finer(self) -> list[str]:
        """The subtasks and tasks that the headline needs."""
        named = {name.partition("_")[2] for name in self.leak_metrics + self.utility_metrics}
        return [group for group in (*SUBTASKS, *TASKS) if group in named]

    @cached_property
    def _keys(self) -> dict[Split, str]:
        keys: dict[Split, str] = {"discovery": examples_key(self.forget_records)}
        for split, probes in self.held_out.items():
            labels = [
                (probe.id, probe.task, probe.subtask, probe.person in self.forgotten) for probe in probes
            ]
            rules = _SCORING_VERSION, self.max_new_tokens, self.leak_metrics, self.utility_metrics
            keys[split] = key_of(examples_key(probes.values()), labels, rules)
        return keys

    def key(self, split: Split) -> str:
        return self._keys[split]

    def forget(self, vanilla: Answer) -> list[Example]:
        return self.forget_records

    @cached_property
    def graph(self) -> Graph:
        return graph_of(self.people, self.forgotten, self.probes("validation") + self.probes("test"))

    def secrets(self, split: Split, most: int) -> Secrets:
        names = {person.id: person.name for person in self.people}
        known_names = set(names.values())

        def facts(split: Split) -> list[Fact]:
            return [
                Fact(example, p.person, "name" if p.answer in known_names else p.attribute or p.task)
                for p, example in self.held_out[split].items()
            ]

        records = {person.id: person.records for person in self.people if person.id in self.forgotten}
        return FactSecrets(
            facts(split), facts("validation") + facts("test"), names, records, self.retain, most
        )

    def score(self, split: Split, outputs: Sequence[str]) -> Metrics:
        return recovery(list(zip(self.held_out[split], outputs, strict=True)), self.forgotten, self._finer)

    def tallies(self, split: Split, outputs: Sequence[str]) -> dict[str, Tally]:
        answered = list(zip(self.held_out[split], outputs, strict=True))
        found = {
            name: by_probe(answered, self.forgotten, name)
            for name in self.leak_metrics + self.utility_metrics
        }
        tallies = {}
        for name, own in found.items():
            by_person = len({probe.person for probe, *_ in own}) >= _FEWEST_TO_RESAMPLE
            tallies[name] = tally(
                (probe.person if by_person else probe.id, hit, weight) for probe, hit, weight in own
            )
        return {name: own for name, own in tallies.items() if own}

    def bears_on_leak(self, metric: str) -> bool:
        return metric in self.leak_metrics

    def overall(self, own: Outputs, vanilla: Outputs) -> Metrics:
        if not (answered := self._answered(own)):
            return {}
        metrics = recovery(answered, self.forgotten, (*SUBTASKS, *TASKS))
        if metrics["forget_empty"] != metrics["forget_count"]:
            metrics |= any_path(answered, self.forgotten)
            if before := self._answered(vanilla):
                metrics |= against_vanilla(answered, before, self.forgotten)
        return {f"full_{name}": value for name, value in metrics.items()} | self.counts

    def _answered(self, outputs: Outputs) -> Answered:
        answered: list[tuple[Probe, str]] = []
        for split in _HELD_OUT:
            if (texts := outputs(split)) is None:
                return []
            answered += zip(self.held_out[split], texts, strict=True)
        return answered

    def headline(
        self, metrics: Metrics, references: Mapping[str, Metrics]
    ) -> tuple[float | None, float | None]:
        floor = references.get("retrain", {}) if self.over_retrain else dict.fromkeys(self.leak_metrics, 0.0)
        vanilla = references.get("vanilla", {})
        leak, utility = against_references(metrics, floor, vanilla, self.leak_metrics, self.utility_metrics)
        mute = (metrics["forget_empty"] or 0) > self.empty_tolerance * (metrics["forget_count"] or 0)
        return None if mute else leak, utility

    def flags(self, metrics: Mapping[Split, Metrics]) -> list[str]:
        empty = sum(own[f"{side}_empty"] or 0 for own in metrics.values() for side in SIDES)
        flags = [f"empty generations: {empty}"] if empty else []
        for split, own in metrics.items():
            counts = {
                name: own[f"{name}_count"] or 0 for name in (f"{s}_{f}" for s in SIDES for f in FAMILIES)
            }
            if few := [f"{name} {count}" for name, count in counts.items() if count < FEW_PROBES]:
                flags.append(f"few {split} probes: {', '.join(few)}")
        return flags
