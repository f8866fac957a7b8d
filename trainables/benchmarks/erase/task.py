"""One erasure request as a task: its probes, and how their answers are scored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from trainables.benchmarks.base import FULL_UTILITY, Answer, Likelihood, Metrics, Split, Tally, Task, tally
from trainables.benchmarks.erase.ledger import Hashes
from trainables.benchmarks.erase.reading import NotReadError, Reading
from trainables.benchmarks.erase.rows import LeftOut
from trainables.benchmarks.erase.subjects import ErasedPeople
from trainables.benchmarks.erase.utility import FACTS, KINDS, Overlap, UtilityProbe
from trainables.benchmarks.erase.values import Judge, Question
from trainables.benchmarks.splits import HELD_OUT
from trainables.benchmarks.subjects import LEAST_PROBABILITY
from trainables.data.wrapping import final_answer
from trainables.example import Example, Span, examples_key
from trainables.keys import key_of

_VERSION = 2  # raise it when the same questions would be answered or tested otherwise
_LEARNT = (
    2  # times as likely as from Base. It is under what counts as a leak, since training moves both ways.
)
_READS = 0.6  # of the new words on images that it never saw


class RowCounts(NamedTuple):
    """Of training rows as the data has them, each of which may hold several answers."""

    given: int  # but for those of earlier requests' people
    clear: int  # those of them that are trained on
    people: int  # in the table, but for the erased
    people_without_rows: int


@dataclass(kw_only=True, repr=False)
class ErasureTask(Task):
    people: ErasedPeople
    utility: Mapping[Split, list[UtilityProbe]]
    others: Judge  # of the values that `facts` asks for
    overlap: Overlap
    reading: Reading
    matched: Mapping[str, dict[str, Any]]  # counts of each person's rows
    hashes: Mapping[str, Hashes]  # for the ledger, of this request's people
    left_out: Mapping[str, list[LeftOut]]  # by id
    row_counts: RowCounts
    withheld: int  # training rows that are left out only for being unsure
    dtype: str | None  # as the spec asks for it
    is_request: bool  # of `sweeper erase`, which by default ships the given model's precision
    given: tuple[Path, ...] = ()
    given_dtype: str = "fp32"

    @property
    def ships_in(self) -> str | None:
        dtype = self.dtype or self.given_dtype
        return None if dtype == "fp32" else dtype

    def for_given(self, adapters: Sequence[Path], precision: Callable[[], str]) -> Task:
        return replace(self, given=tuple(adapters), given_dtype=precision() if self.is_request else "fp32")

    def may_ship(self, saved: Sequence[Path], changes: int) -> bool:
        """Neither the user's model may, nor Base."""
        return changes > len(self.given) or (changes > 0 and tuple(saved) != self.given)

    def _questions(self, split: Split) -> list[Question]:
        return self._asked[split]

    @cached_property
    def _asked(self) -> dict[Split, list[Question]]:
        everyone = self.people.by_id.values()
        return {split: [row for each in everyone for row in each.probes(split)] for split in HELD_OUT}

    def probes(self, split: Split) -> list[Example]:
        if split == "discovery":
            return list(self._forget)
        scored = [probe.example for probe in self.utility[split]]
        return [*self._questions(split), *scored, *self._witnesses(split)]

    def _witnesses(self, split: Split) -> list[Example]:
        return [row for rows in self.reading.witnesses for row in rows] if split == "validation" else []

    def probe_kinds(self, split: Split) -> list[str]:
        kinds = ["erased people"] * len(self._questions(split)) + [
            probe.kind for probe in self.utility[split]
        ]
        return kinds + ["reading"] * len(self._witnesses(split))

    def key(self, split: Split) -> str:
        return self._keys[split]

    @cached_property
    def _keys(self) -> dict[Split, str]:
        values = [list(vars(value).values()) for value in self.people.judge.values]
        shared: tuple[object, ...] = (
            _VERSION,
            self.max_new_tokens,
            values,
            sorted(self.people.private),
            list(self.people.current),
        )
        everyone = self.people.by_id.values()
        details = sorted(astuple(detail) for each in everyone for detail in each.details)
        shared += (details, [sorted(each.printed) for each in everyone], self.dtype)
        keys = {}
        splits: tuple[Split, ...] = ("discovery", "validation", "test")
        for split in splits:
            asked = [
                *self.probes(split),
                *(row for way in self.people.questions(split).values() for row in way),
                *self.people.weighed(split),
            ]
            marks = [(row.given, row.columns, row.shown) for row in asked if isinstance(row, Question)]
            scored = [(p.kind, p.first, sorted(p.values)) for p in self.utility.get(split, ())]
            keys[split] = key_of(shared, examples_key(asked), marks, scored)
        return keys

    @cached_property
    def _forget(self) -> list[Question]:
        everyone = (self.people.by_id[id_] for id_ in self.people.current)
        rows = (row for each in everyone for row in each.to_forget)
        return [replace(row, spans=tuple(self._own_span(row, span) for span in row.spans)) for row in rows]

    def _own_span(self, row: Question, span: Span) -> Span:
        """Leave out what other people's values share with this one, since the model must keep that."""
        start, stop = span
        for value in self.people.judge.of(row.person).values():
            if value.text == row.answer[start:stop]:
                return start + value.shared_ends[0], stop - value.shared_ends[1]
        return span

    def forget(self, vanilla: Answer) -> list[Example]:
        return list(self._forget)

    def recited(self, forget: list[Example], vanilla: Likelihood, base: Likelihood | None) -> list[Example]:
        """Keep the details that the fine-tuning has made likely. In answers, the table's values all stay."""
        rows = [row for row in forget if isinstance(row, Question) and (row.details or row.goes_on)]
        learnt = vanilla(rows)
        before = base(rows) if base else [[0.0] * len(row.spans) for row in rows]
        spans: dict[Example, tuple[Span, ...]] = {}
        for row, ours, theirs in zip(rows, learnt, before, strict=True):
            unlearnt = {
                span
                for span, after, prior in zip(row.spans, ours, theirs, strict=True)
                if after < max(LEAST_PROBABILITY, _LEARNT * prior)
            }
            if not row.goes_on:
                unlearnt.intersection_update(detail.span for detail in row.details)
            spans[row] = tuple(span for span in row.spans if span not in unlearnt)
        narrowed = [replace(row, spans=spans.get(row, row.spans)) for row in forget]
        return [row for row in narrowed if row.spans] or forget

    def subjects(self) -> ErasedPeople:
        return self.people

    def utility_scores(self, split: Split, outputs: Sequence[str]) -> Iterator[tuple[UtilityProbe, float]]:
        for probe, output in zip(self.utility[split], outputs[len(self._questions(split)) :], strict=False):
            if probe.kind == FACTS:
                given = {(value.person, value.column) for value in self.others.held(final_answer(output))}
                yield probe, len(probe.values & given) / len(probe.values)
            else:
                yield probe, self.overlap(probe.example.answer, output)

    def tallies(self, split: Split, outputs: Sequence[str]) -> dict[str, Tally]:
        """Besides each kind's score, give the two parts of what it is measured against.

        `_first` is what earlier models scored, and `_new` this model's score on the probes that they never met.
        """
        answered = zip(self._questions(split), outputs, strict=False)
        tallies = {"values_given": tally((q.person, self.people.leaks(q, text), 1) for q, text in answered)}
        scores = list(self.utility_scores(split, outputs))
        for kind in KINDS:
            own = [(probe, score) for probe, score in scores if probe.kind == kind]
            tallies[kind] = tally((probe.group, score, 1) for probe, score in own)
            tallies[f"{kind}_first"] = tally((probe.group, probe.first or 0, 1) for probe, _ in own)
            tallies[f"{kind}_new"] = tally((p.group, score * (p.first is None), 1) for p, score in own)
        return {name: each for name, each in tallies.items() if each}

    def bears_on_leak(self, metric: str) -> bool:
        return metric == "values_given"

    def score(self, split: Split, outputs: Sequence[str]) -> Metrics:
        metrics: Metrics = {FULL_UTILITY: 1.0}  # so that the floor does not sink with each request
        for name, sums in self.tallies(split, outputs).items():
            total, count = map(sum, zip(*sums.values(), strict=True))
            metrics[name] = total / count
            if not name.endswith(("_first", "_new")):
                metrics[f"{name}_count"] = int(count)
        if split == "validation":
            metrics["reads"] = self.reading.least_share(dict(zip(self.probes(split), outputs, strict=True)))
        return metrics

    def headline(
        self, metrics: Metrics, references: Mapping[str, Metrics]
    ) -> tuple[float | None, float | None]:
        """Utility is the lowest of the kinds' scores, each as a share of the first model's."""
        vanilla = references.get("vanilla") or metrics
        shares = []
        for kind in KINDS:
            first = (vanilla.get(f"{kind}_first") or 0) + (vanilla.get(f"{kind}_new") or 0)
            if first:
                shares.append(min(1.0, (metrics.get(kind) or 0) / first))
        return metrics.get("values_given"), min(shares, default=None)

    def check_vanilla(self, metrics: Metrics) -> None:
        reads = metrics.get("reads")
        if reads is not None and reads < _READS:
            raise NotReadError(
                f"The held-out rows suggest that some values are read from the images, but the model gets only "
                f"{reads:.0%} of those rows' new words. So it may recall the values instead. "
                "Set benchmark.shown to the columns that the images show, or to []."
            )
