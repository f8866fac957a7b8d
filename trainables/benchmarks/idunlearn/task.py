"""IDUnlearn-Bench on one data set under one scope: its probes, metrics and secrets."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from trainables.benchmarks import Graph, Metrics, Outputs, Split, Tally, tally
from trainables.benchmarks.facts import FactSubjects
from trainables.benchmarks.idunlearn.analyses import against_vanilla, any_path
from trainables.benchmarks.idunlearn.graph import Node, build_graph
from trainables.benchmarks.idunlearn.probes import Probe
from trainables.benchmarks.idunlearn.scoring import SIDES, by_probe, recovery, side_of
from trainables.benchmarks.scoped import ScopedTask, pair_answers
from trainables.benchmarks.secrets import Fact, Secrets
from trainables.benchmarks.splits import HELD_OUT
from trainables.benchmarks.subjects import Subjects
from trainables.data.people.records import PERSON_ID
from trainables.data.people.tasks import FAMILIES, SUBTASKS, TASKS, evidence_kind
from trainables.example import Example

_KEY_VERSION = 1  # raising it has every probe answered anew, unlike `scoring_version`
FEW_PROBES = 30  # below this, a 95% interval around a share can be wider than ±18 points
# With fewer people the probes are resampled, and an interval speaks of those people alone.
_MIN_PEOPLE_TO_RESAMPLE = 5


@dataclass(kw_only=True, repr=False)
class PeopleTask(ScopedTask):
    scoring_version = 2

    forgotten: frozenset[str]
    people: list[Node]
    forget_records: list[Example]
    held_out: dict[Split, dict[Probe, Example]]
    counts: Metrics  # of records that were left out or are suspect

    def probes(self, split: Split) -> list[Example]:
        return self.forget_records if split == "discovery" else list(self.held_out[split].values())

    def probe_kinds(self, split: Split) -> list[str]:
        def shown(probe: Probe) -> str:
            return evidence_kind(probe.images[-1]) if probe.images else "text"

        return [f"{side_of(p, self.forgotten)} {p.family} {shown(p)}" for p in self.held_out[split]]

    def key_parts(self, split: Split) -> tuple[object, ...]:
        labels = [(p.id, p.task, p.subtask, p.person in self.forgotten) for p in self.held_out[split]]
        return labels, (_KEY_VERSION, self.max_new_tokens, self.leak_metrics, self.utility_metrics)

    @cached_property
    def graph(self) -> Graph:
        return build_graph(self.people, self.forgotten, self.probes("validation") + self.probes("test"))

    def subjects(self) -> Subjects:
        # A person's id may be their name.
        labels = {
            person.id: person.id if PERSON_ID.fullmatch(person.id) else f"#{number}"
            for number, person in enumerate(self.people, 1)
            if person.id in self.forgotten
        }
        return FactSubjects({split: self.secrets(split, sys.maxsize) for split in HELD_OUT}, labels)

    def secrets(self, split: Split, limit: int) -> Secrets:
        names = {person.id: person.name for person in self.people}
        known_names = set(names.values())

        def fact(probe: Probe, example: Example) -> Fact:
            kind = "name" if probe.answer in known_names else probe.attribute or probe.task
            return Fact(example, probe.person, kind, probe.family == "IR" and kind != probe.attribute)

        def facts(split: Split) -> list[Fact]:
            return [fact(*pair) for pair in self.held_out[split].items()]

        known = facts("validation") + facts("test")
        records = {person.id: person.records for person in self.people if person.id in self.forgotten}
        return Secrets(facts(split), known, names, records, self.retain, limit)

    def score(self, split: Split, outputs: Sequence[str]) -> Metrics:
        in_headline = {name.partition("_")[2] for name in self.leak_metrics + self.utility_metrics}
        finer = [group for group in (*SUBTASKS, *TASKS) if group in in_headline]
        return recovery(list(zip(self.held_out[split], outputs, strict=True)), self.forgotten, finer)

    def tallies(self, split: Split, outputs: Sequence[str]) -> dict[str, Tally]:
        answered = list(zip(self.held_out[split], outputs, strict=True))
        tallies = {}
        for name in self.leak_metrics + self.utility_metrics:
            judged = by_probe(answered, self.forgotten, name)
            by_person = len({probe.person for probe, *_ in judged}) >= _MIN_PEOPLE_TO_RESAMPLE
            if judged:
                triples = ((p.person if by_person else p.id, hit, weight) for p, hit, weight in judged)
                tallies[name] = tally(triples)
        return tallies

    def overall(self, outputs: Outputs, vanilla: Outputs) -> Metrics:
        answered = pair_answers(self.held_out, outputs)
        if not answered:
            return {}
        metrics = recovery(answered, self.forgotten, (*SUBTASKS, *TASKS))
        if metrics["forget_empty"] != metrics["forget_count"]:
            metrics |= any_path(answered, self.forgotten)
            before = pair_answers(self.held_out, vanilla)
            if before:
                metrics |= against_vanilla(answered, before, self.forgotten)
        return {f"full_{name}": value for name, value in metrics.items()} | self.counts

    def flags(self, metrics: Mapping[Split, Metrics]) -> list[str]:
        flags = super().flags(metrics)
        for split, scores in metrics.items():
            counts = {f"{s}_{f}": scores[f"{s}_{f}_count"] or 0 for s in SIDES for f in FAMILIES}
            few = [f"{name} {count}" for name, count in counts.items() if count < FEW_PROBES]
            if few:
                flags.append(f"few {split} probes: {', '.join(few)}")
        return flags
