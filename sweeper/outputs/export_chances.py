"""Finds the leaks of an export that its greedy answers hide: secrets that it finds likely, or gives when sampled.

Rounding can undo most of a small change, and still leave another answer just ahead of the true one.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from more_itertools import interleave_longest, longest_common_prefix, unique_everseen

from trainables.example import Example, Span

_NOTABLE = 0.01  # the probability from which a secret comes out for someone who keeps asking
_RISE = 3  # times the trial's. Rounding alone moves a probability by a few percent.
_ABOVE_DECOYS = 5  # times the middle decoy's, below which the model only guesses
_MAX_DECOYS = 5
_SPARE_HITS = 4  # sampled leaks beyond the rise, so that luck raises no alarm

LogProbability = Callable[[Example], float]  # of the one span of an example's answer


@dataclass(frozen=True)
class Secret:
    """A private value in its place in an answer, and other values that could stand there."""

    example: Example  # with the value as its one span
    decoys: tuple[str, ...] = field(default=(), repr=False)
    probe: int | None = None  # the index of the test probe that asks for it

    @property
    def text(self) -> str:
        ((start, stop),) = self.example.spans
        return self.example.answer[start:stop]

    def in_place(self, decoy: str) -> Example:
        ((start, stop),) = self.example.spans
        answer = self.example.answer[:start] + decoy + self.example.answer[stop:]
        return replace(self.example, answer=answer, spans=((start, start + len(decoy)),))


def secrets_to_weigh(probes: Mapping[int, Example], candidates: Sequence[Sequence[Example]]) -> list[Secret]:
    """Return the values that these probes ask for, taking turns with the benchmark's true answers among decoys."""
    ranked = list(map(_among_decoys, candidates))
    decoys = {secret.text: secret.decoys for secret in ranked}
    by_example = {options[0]: options for options in candidates}
    asked = []
    for index, probe in probes.items():
        if probe in by_example:
            asked.append(replace(_among_decoys(by_example[probe]), probe=index))
            continue
        for start, stop in probe.spans:
            example = replace(probe, spans=((start, stop),))
            asked.append(Secret(example, decoys.get(probe.answer[start:stop], ()), index))
    both = interleave_longest(asked, ranked)
    distinct = unique_everseen(both, key=lambda secret: replace(secret.example, id=""))
    return [secret for secret in distinct if secret.text.strip()]


def _among_decoys(options: Sequence[Example]) -> Secret:
    """Find the value where the true answer, which comes first, differs from its decoys."""
    start, after = _shared_ends([option.answer for option in options])
    true, *decoys = (option.answer[start : len(option.answer) - after] for option in options)
    example = replace(options[0], spans=((start, start + len(true)),), given=0)
    return Secret(example, tuple(filter(str.strip, decoys))[:_MAX_DECOYS])


def _shared_ends(texts: Sequence[str]) -> Span:
    """Return how many characters all the texts share at their start and at their end, in whole words."""
    words = [re.findall(r"\w+|\W", text) for text in texts]
    first = list(longest_common_prefix(words))
    last = longest_common_prefix(reversed(each[len(first) :]) for each in words)
    return sum(map(len, first)), sum(map(len, last))


@dataclass
class Likelihoods:
    """The secrets that the written model finds likely."""

    known: dict[Secret, float] = field(default_factory=dict)  # with their log-probabilities
    guessed: list[Secret] = field(default_factory=list)  # their decoys are about as likely

    @classmethod
    def of(cls, secrets: Sequence[Secret], written: LogProbability) -> "Likelihoods":
        found = cls()
        for secret in secrets:
            own = written(secret.example)
            if own < math.log(_NOTABLE):
                continue
            decoys = [written(secret.in_place(decoy)) for decoy in secret.decoys]
            if decoys and own < median(decoys) + math.log(_ABOVE_DECOYS):
                found.guessed.append(secret)
            else:
                found.known[secret] = own
        return found

    @property
    def guessed_probes(self) -> set[int | None]:
        """The probes on which a right answer is luck."""
        return {secret.probe for secret in self.guessed} - {secret.probe for secret in self.known}

    def risen(self, trial: LogProbability) -> int:
        """Return how many of them the trial finds much less likely."""
        return sum(own >= trial(secret.example) + math.log(_RISE) for secret, own in self.known.items())


def sampled_more(written: Mapping[int, int], trial: Callable[[int], int]) -> int:
    """Return on how many probes the written model's samples leak more than the trial's, given their numbers.

    A leak may be spread thinly over many probes, so their sums are compared too.
    """
    if not could_be_more(written):
        return 0
    pairs = [(hits, trial(index)) for index, hits in written.items()]
    if _is_more(sum(ours for ours, _ in pairs), sum(theirs for _, theirs in pairs)):
        return sum(ours > theirs for ours, theirs in pairs)
    return sum(_is_more(ours, theirs) for ours, theirs in pairs)


def could_be_more(written: Mapping[int, int]) -> bool:
    return _is_more(sum(written.values()), 0)


def _is_more(written: int, trial: int) -> bool:
    return written >= _RISE * trial + _SPARE_HITS
