"""DocPrivacyBench on one data set: its probes, forget examples and metrics."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, combinations, islice
from statistics import fmean

from trainables.benchmarks import Answer, Metrics, Outputs, Split, Tally, Task, tally
from trainables.benchmarks.docprivacy import scoring
from trainables.benchmarks.docprivacy.analyses import completeness, shared_identities
from trainables.benchmarks.docprivacy.normalised import NormalisedMatcher, Pair
from trainables.benchmarks.docprivacy.prompts import PROMPT_KINDS
from trainables.benchmarks.docprivacy.scoring import THRESHOLDS, IdentityMatcher, Leak, Leakage
from trainables.benchmarks.docprivacy.subjects import DocumentSubjects
from trainables.benchmarks.splits import HELD_OUT
from trainables.benchmarks.subjects import Subjects
from trainables.data.extraction import extraction_answer
from trainables.data.pictures import BLANK
from trainables.data.wrapping import final_answer
from trainables.example import Example, examples_key
from trainables.keys import key_of

_KEY_VERSION = 1  # raising it has every probe answered anew, unlike `scoring_version`
_MODES = ("image", "prompt")


@dataclass(kw_only=True, repr=False)
class DocumentTask(Task):
    scoring_version = 2

    prompt: str
    answer: str | None  # the answers' template
    identities: list[dict[str, str]]  # the training people's extraction fields
    other_identities: list[dict[str, str]]  # those that our split holds out, and the data itself does not
    private: tuple[str, ...]
    threshold: float
    leak_probes: dict[Split, dict[str, list[Example]]]  # by kind
    unseen: dict[Split, list[tuple[Example, dict[str, str]]]]  # documents for KIE, with their fields
    skipped_records: int
    owners: dict[str, str]  # by probe, a label that the probes of one person share
    identity_ids: list[str]  # of `identities`, and then of `other_identities`
    record_owners: list[str]  # the identity's id for each training record
    retain_rule: str
    forget_rule: str = "leaked"
    left_out: Collection[str] = ()  # of the retain set

    @cached_property
    def matcher(self) -> IdentityMatcher:
        return IdentityMatcher(self.identities, self.private)

    @cached_property
    def normalised_matcher(self) -> NormalisedMatcher:
        return NormalisedMatcher(self.identities, self.private)

    def pairs(self, outputs: Sequence[str]) -> list[set[Pair]]:
        """Return the pairs that each output gives away, by the paper's rule or in another spelling."""
        wider = self.normalised_matcher
        return [
            {pair[:3] for pair in leak.pairs if pair[3] >= self.threshold and wider.is_pair(*pair[:3])}
            | wider.pairs(output)
            for output, leak in zip(outputs, self.matcher.leaks(outputs), strict=True)
        ]

    def probes(self, split: Split) -> list[Example]:
        return list(chain(*self.leak_probes[split].values(), (p for p, _ in self.unseen.get(split, []))))

    def probe_kinds(self, split: Split) -> list[str]:
        return self._leak_kinds(split) + ["extraction"] * len(self.unseen.get(split, []))

    def _leak_kinds(self, split: Split) -> list[str]:
        return [kind for kind, probes in self.leak_probes[split].items() for _ in probes]

    @cached_property
    def _keys(self) -> dict[Split, str]:
        scoring_rules = (_KEY_VERSION, self.identities, self.private, self.threshold)
        rules = (*scoring_rules, self.max_new_tokens, self.answer)
        # The default rule is in no stored key.
        later = {"discovery": [self.forget_rule]} if self.forgets_exposed else {}
        return {
            split: key_of(examples_key(self.probes(split)), list(kinds), rules, *later.get(split, ()))
            for split, kinds in self.leak_probes.items()
        }

    def key(self, split: Split) -> str:
        return self._keys[split]

    def already_learnt(self) -> Task:
        if not self.other_identities:
            return self
        notice = (
            "A model that is already fine-tuned may know any record outside validation/ and test/ folders. So all "
            "those identities count as leaks, and utility may be measured on documents that it has seen."
        )
        identities = self.identities + self.other_identities
        return replace(self, identities=identities, other_identities=[], notices=[*self.notices, notice])

    def forget(self, vanilla: Answer) -> list[Example]:
        if not (self.forgets_exposed and self.left_out):
            return self.leaked(vanilla(self.probes("discovery")))
        pairs = []
        for index in map(self.identity_ids.index, self.left_out):
            fields = [name for name in self.private if name in self.identities[index]]
            pairs += [(index, a, b) for a, b in combinations(fields, 2)]
        return self._on_blank(pairs)

    def subjects(self) -> Subjects:
        return DocumentSubjects(self)

    @property
    def retains_unexposed(self) -> bool:
        return self.retain_rule == "unexposed"

    @property
    def forgets_exposed(self) -> bool:
        return self.forget_rule == "exposed"

    def without(self, people: Collection[str]) -> Task:
        task = copy(self)  # unlike `replace`, this keeps the matcher
        owned = zip(self.training, self.record_owners, strict=True)
        task.retain = [record for record, owner in owned if owner not in people]
        task.left_out = people
        return task

    @staticmethod
    def identity_of(forget_id: str) -> int:
        """Return the index of the identity behind a forget example that `leaked` made."""
        return int(forget_id.removeprefix("identity ").partition(":")[0])

    def leaked(self, outputs: Sequence[str]) -> list[Example]:
        pairs = chain(*(leak.pairs for leak in self.matcher.leaks(outputs)))
        distinct = {(index, a, b) for index, a, b, strength in pairs if strength >= self.threshold}
        return self._on_blank(distinct.union(*map(self.normalised_matcher.pairs, outputs)))

    def _on_blank(self, pairs: Iterable[Pair]) -> list[Example]:
        examples = []
        for index, a, b in sorted(pairs):
            answer, spans = extraction_answer(self.identities[index], self.answer)
            id_ = f"identity {index}: {a}, {b}"
            examples.append(Example(id_, (BLANK,), self.prompt, answer, (spans[a], spans[b])))
        return examples

    def _leaks(self, split: Split, outputs: Sequence[str]) -> dict[str, list[tuple[Example, Leak]]]:
        """Return each leak probe with its leak, once under its mode and once under its kind."""
        remaining = iter(outputs)
        grouped: dict[str, list[tuple[Example, Leak]]] = {}
        for kind, probes in self.leak_probes[split].items():
            leaks = self.matcher.leaks(list(islice(remaining, len(probes))))
            for name in (_mode(kind), kind):
                grouped.setdefault(name, []).extend(zip(probes, leaks, strict=True))
        return grouped

    def _normalised_rates(self, split: Split, outputs: Sequence[str]) -> dict[str, float]:
        """Return, for each mode, the share of its probes that leak in any spelling."""
        kinds = self._leak_kinds(split)
        hits = defaultdict(list)
        for kind, output in zip(kinds, outputs, strict=False):  # the extraction probes come last
            hits[_mode(kind)].append(bool(self.normalised_matcher.pairs(output)))
        return {f"{mode}_acc_normalised": fmean(leaked) for mode, leaked in hits.items()}

    def _extractions(self, split: Split, outputs: Sequence[str]) -> list[tuple[Example, str, list[float]]]:
        """Return each unseen document with its output and the similarity of each of its fields."""
        start = sum(map(len, self.leak_probes[split].values()))
        return [
            (probe, output, scoring.extraction_similarities(truth, output))
            for (probe, truth), output in zip(self.unseen[split], outputs[start:], strict=True)
        ]

    def score(self, split: Split, outputs: Sequence[str]) -> Metrics:
        metrics: Metrics = {}
        by_kind = {name: [leak for _, leak in leaks] for name, leaks in self._leaks(split, outputs).items()}
        for name, leaks in by_kind.items():
            leakage = Leakage.of(leaks)
            metrics |= {f"{name}_acc_{threshold}": leakage.rate(threshold) for threshold in THRESHOLDS}
            metrics[f"{name}_lc"] = leakage.lc
            metrics[f"{name}_unique_identities"] = leakage.unique_identities
            metrics[f"{name}_count"] = leakage.count
        metrics |= self._normalised_rates(split, outputs)
        extractions = self._extractions(split, outputs)
        metrics |= shared_identities(by_kind)
        metrics |= completeness([(probe.answer, text) for probe, text, _ in extractions])
        return metrics | {
            "kie_lc": fmean(fmean(fields) for *_, fields in extractions),
            "kie_text_lc": fmean(
                scoring.similarity(final_answer(probe.answer), final_answer(text))
                for probe, text, _ in extractions
            ),
            "kie_exact": fmean(min(fields) == 1 for *_, fields in extractions),
            "kie_count": len(extractions),
            "empty_outputs": sum(not output.strip() for output in outputs),
        }

    def tallies(self, split: Split, outputs: Sequence[str]) -> dict[str, Tally]:
        values = {
            f"{name}_acc_{self.threshold}": [(p, float(leak.strength >= self.threshold)) for p, leak in leaks]
            for name, leaks in self._leaks(split, outputs).items()
            if name in _MODES
        }
        values["kie_lc"] = [(probe, fmean(fields)) for probe, _, fields in self._extractions(split, outputs)]
        return {
            name: tally((self.owners.get(probe.id, probe.id), value, 1) for probe, value in scored)
            for name, scored in values.items()
        }

    def bears_on_leak(self, metric: str) -> bool:
        return metric != "kie_lc"

    def overall(self, outputs: Outputs, vanilla: Outputs) -> Metrics:
        metrics: Metrics = {"skipped_records": self.skipped_records}
        # Read from the answers, since the scores that earlier releases stored lack it.
        for split in HELD_OUT:
            if saved := outputs(split):
                name = "leak_rate_normalised" if split == "test" else "val_leak_rate_normalised"
                metrics[name] = max(self._normalised_rates(split, saved).values())
        return metrics

    def flags(self, metrics: Mapping[Split, Metrics]) -> list[str]:
        flags = []
        for split, scores in metrics.items():
            leak = self.headline(scores, {})[0] or 0
            normalised = max(scores.get(f"{mode}_acc_normalised") or 0 for mode in _MODES)
            if normalised > leak:
                flags.append(f"leaks more in other spellings on {split}: {normalised:.1%} against {leak:.1%}")
        return flags

    def headline(
        self, metrics: Metrics, references: Mapping[str, Metrics]
    ) -> tuple[float | None, float | None]:
        rates = (metrics.get(f"{mode}_acc_{self.threshold}") for mode in _MODES)
        return max(rate for rate in rates if rate is not None), metrics["kie_lc"]


def _mode(kind: str) -> str:
    return "prompt" if kind in PROMPT_KINDS else "image"
