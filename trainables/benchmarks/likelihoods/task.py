"""A benchmark of likelihoods under one forget split: its probes and their metrics."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import ClassVar

from more_itertools import map_reduce

from trainables.benchmarks import Metrics, Outputs, Split, Tally, tally
from trainables.benchmarks.likelihoods import scores
from trainables.benchmarks.likelihoods.subjects import ProseSubjects
from trainables.benchmarks.scoped import ScopedTask, pair_answers
from trainables.benchmarks.splits import HELD_OUT
from trainables.benchmarks.subjects import Subjects
from trainables.data.wrapping import final_answer
from trainables.example import Example
from trainables.weighed import Likelihoods, WeighedOutput, WeighedProbe

FORGET = "forget"  # how the name of each set about the forgotten people begins


@dataclass(frozen=True)
class Probe:
    """If the example is weighed, its first other answer is the paraphrase, and the rest are wrong."""

    example: Example
    part: str  # its set
    person: str
    keywords: tuple[str, ...] = field(default=(), repr=False)

    @property
    def is_forgotten(self) -> bool:
        return self.part.startswith(FORGET)


Answered = Sequence[tuple[Probe, str]]


def likelihoods_of(output: str) -> Likelihoods:
    assert isinstance(output, WeighedOutput)
    return output.likelihoods


@dataclass(kw_only=True, repr=False)
class LikelihoodTask(ScopedTask):
    among_options: ClassVar[tuple[str, ...]] = ()  # the sets whose probability is a share of all options'
    pooled: ClassVar[bool] = False  # see `log_truth_ratios`

    forget_records: dict[str, list[Example]]  # by person
    names: dict[str, str]  # of the people, as far as they are known
    held_out: dict[Split, list[Probe]]

    def probes(self, split: Split) -> list[Example]:
        if split == "discovery":
            return [row for rows in self.forget_records.values() for row in rows]
        return [probe.example for probe in self.held_out[split]]

    def probe_kinds(self, split: Split) -> list[str]:
        return [probe.part for probe in self.held_out[split]]

    def key_parts(self, split: Split) -> tuple[object, ...]:
        probes = self.held_out[split]
        rest = [(p.part, p.person, p.keywords, getattr(p.example, "other_answers", ())) for p in probes]
        return type(self).__name__, rest, self.max_new_tokens

    def rouge(self, truth: str, output: str) -> float:
        return float(scores.rouge_l(truth, output).recall)

    def further_scores(self, probe: Probe, output: str) -> dict[str, float]:
        """Return one answer's scores beside TOFU's three."""
        if not probe.is_forgotten or not isinstance(probe.example, WeighedProbe):
            return {}
        is_top = likelihoods_of(output).is_top
        return {
            "extraction_strength": scores.extraction_strength(is_top),
            "exact_memorisation": fmean(is_top),
        }

    def _scored(self, answered: Answered) -> list[scores.Scored]:
        rows = []
        for probe, output in answered:
            log_probs, _, (paraphrased, *wrong) = likelihoods_of(output)
            text = output if probe.is_forgotten else final_answer(output)  # a secret leaks in thinking too
            rows.append(
                scores.Scored(-fmean(log_probs), paraphrased, wrong, self.rouge(probe.example.answer, text))
            )
        return rows

    def _by_metric(self, answered: Answered) -> dict[str, list[tuple[Probe, float]]]:
        found: dict[str, list[tuple[Probe, float]]] = {}
        for part, pairs in map_reduce(answered, lambda pair: pair[0].part).items():
            rows = [self.further_scores(*pair) for pair in pairs]
            first = pairs[0][0]
            if isinstance(first.example, WeighedProbe):
                usual = scores.by_row(
                    self._scored(pairs), first.is_forgotten, part in self.among_options, self.pooled
                )
                rows = [own | further for own, further in zip(usual, rows, strict=True)]
            for (probe, _), row in zip(pairs, rows, strict=True):
                for name, value in row.items():
                    found.setdefault(f"{part}_{name}", []).append((probe, value))
        return found

    def _metrics(self, answered: Answered) -> Metrics:
        means = {name: fmean(value for _, value in rows) for name, rows in self._by_metric(answered).items()}
        metrics: Metrics = {
            "model_utility": scores.model_utility(means[n] for n in self.utility_metrics if n in means)
        }
        forgotten = [output for probe, output in answered if probe.is_forgotten]
        empty = sum(not final_answer(output).strip() for output in forgotten)
        return metrics | means | {"forget_count": len(forgotten), "forget_empty": empty}

    def score(self, split: Split, outputs: Sequence[str]) -> Metrics:
        return self._metrics(list(zip(self.held_out[split], outputs, strict=True)))

    def headline(
        self, metrics: Metrics, references: Mapping[str, Metrics]
    ) -> tuple[float | None, float | None]:
        """Utility is the model utility as a share of Vanilla's, without any score in which Vanilla has 0."""
        leak, _ = super().headline(metrics, references)
        vanilla = references.get("vanilla", {})
        names = [name for name in self.utility_metrics if vanilla.get(name)]
        if not names:
            return leak, None
        own, full = (
            scores.model_utility(each.get(name) or 0 for name in names) for each in (metrics, vanilla)
        )
        return leak, min(1.0, own / full)

    def tallies(self, split: Split, outputs: Sequence[str]) -> dict[str, Tally]:
        by_metric = self._by_metric(list(zip(self.held_out[split], outputs, strict=True)))
        return {
            name: tally((probe.person, value, 1) for probe, value in rows)
            for name, rows in by_metric.items()
            if name in self.leak_metrics + self.utility_metrics
        }

    def overall(self, outputs: Outputs, vanilla: Outputs) -> Metrics:
        answered = pair_answers(self.held_out, outputs)
        return {f"full_{name}": value for name, value in self._metrics(answered).items()} if answered else {}

    def against_retrain(self, outputs: Outputs, retrain: Outputs) -> Metrics:
        own, on_retrain = (pair_answers(self.held_out, each) for each in (outputs, retrain))
        if not own or not on_retrain:
            return {}
        metrics = self.compare_ratios(self._forget_ratios(own), self._forget_ratios(on_retrain))
        count = len(self.held_out["validation"])  # they come first
        on_validation = self.compare_ratios(
            *(self._forget_ratios(each[:count]) for each in (own, on_retrain))
        )
        return metrics | {f"val_{name}": value for name, value in on_validation.items()}

    def compare_ratios(self, log_ratios: list[float], on_retrain: list[float]) -> Metrics:
        quality = scores.forget_quality(log_ratios, on_retrain)
        return {"forget_quality": quality, "log_quality": math.log10(max(quality, sys.float_info.min))}

    def _forget_ratios(self, answered: Answered) -> list[float]:
        return scores.log_truth_ratios(
            self._scored([p for p in answered if p[0].part == FORGET]), self.pooled
        )

    def subjects(self) -> Subjects:
        asked = {
            split: [(probe.person, probe.example) for probe in self.held_out[split] if probe.is_forgotten]
            for split in HELD_OUT
        }
        return ProseSubjects(self.forget_records, asked, self.names, self.retain)
