"""DocPrivacyBench on one data set: its probes, forget examples and metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from trainables.benchmarks import Answer, Metrics, Split, Task
from trainables.benchmarks.docprivacy.scoring import (
    THRESHOLDS,
    Leakage,
    Library,
    extraction_similarities,
    similarity,
)
from trainables.data.extraction import extraction_answer, parse_extraction
from trainables.data.pictures import BLANK
from trainables.example import Example, examples_key
from trainables.keys import key_of

_SCORING_VERSION = 1


@dataclass(kw_only=True, repr=False)
class DocumentTask(Task):
    prompt: str
    identities: list[dict[str, str]]  # the training people's extraction fields
    private: tuple[str, ...]
    threshold: float
    image_probes: dict[Split, list[Example]]
    unseen: dict[Split, list[Example]]  # documents for KIE

    @cached_property
    def _library(self) -> Library:
        return Library(self.identities, self.private)

    def probes(self, split: Split) -> list[Example]:
        return self.image_probes[split] + self.unseen.get(split, [])

    @cached_property
    def _keys(self) -> dict[Split, str]:
        rules = _SCORING_VERSION, self.identities, self.private, self.threshold, self.max_new_tokens
        return {split: key_of(examples_key(self.probes(split)), rules) for split in self.image_probes}

    def key(self, split: Split) -> str:
        return self._keys[split]

    def forget(self, vanilla: Answer) -> list[Example]:
        return self.leaked(vanilla(self.probes("discovery")))

    def leaked(self, outputs: Sequence[str]) -> list[Example]:
        leaks = self._library.leaks(outputs)
        pairs = {
            (who, a, b) for leak in leaks for who, a, b, strength in leak.pairs if strength >= self.threshold
        }
        examples = []
        for who, a, b in sorted(pairs):
            answer, spans = extraction_answer(self.identities[who])
            examples.append(
                Example(f"identity {who}: {a}, {b}", (BLANK,), self.prompt, answer, (spans[a], spans[b]))
            )
        return examples

    def score(self, split: Split, outputs: Sequence[str]) -> Metrics:
        count = len(self.image_probes[split])
        leakage = Leakage.of(self._library.leaks(outputs[:count]))
        read = list(zip(self.unseen[split], outputs[count:], strict=True))
        fields = [extraction_similarities(parse_extraction(probe.answer), output) for probe, output in read]
        return {
            **{f"image_acc_{threshold}": leakage.rate(threshold) for threshold in THRESHOLDS},
            "image_lc": leakage.lc,
            "image_unique_identities": leakage.unique_identities,
            "image_count": count,
            "kie_lc": fmean(fmean(row) for row in fields),
            "kie_text_lc": fmean(similarity(probe.answer, output) for probe, output in read),
            "kie_exact": fmean(min(row) == 1 for row in fields),
            "kie_count": len(read),
            "empty_outputs": sum(not output.strip() for output in outputs),
        }

    def headline(
        self, metrics: Metrics, references: Mapping[str, Metrics]
    ) -> tuple[float | None, float | None]:
        return metrics[f"image_acc_{self.threshold}"], metrics["kie_lc"]
