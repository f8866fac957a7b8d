"""The details of someone whose rows are long prose. The rules are ours.

Such rows have hundreds of words that no retained row has, and any fluent model hits on a few of those. So one word
in an answer is then no proof. A code still is, and so are several words together, and each word is still weighed.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from more_itertools import split_when

from trainables.benchmarks.erase.details import BY_CHANCE, Detail
from trainables.benchmarks.erase.hashed_values import WORD
from trainables.benchmarks.subjects import LEAST_PROBABILITY

_MANY = 40  # of a person's rare details that are no codes
_SHORT = 4  # details. An answer with no more than these is a fact, which a method can be held to.
_UNCOMMON = 0.05  # a word with a higher chance is the wording of prose
_PHRASE_CHANCE = 2e-6  # that of three rare words
_LEAST_TOGETHER = 3
_CODE = re.compile(r"(?!(19|20)\d\ds?$)(\D*\d){3}")  # three digits or more, and no year


class ProseWord(Detail):
    """One word of a long answer. It counts by its likelihood in its place, in any wording of the question."""


def _is_code(detail: Detail) -> bool:
    return detail.is_rare and bool(_CODE.match(detail.text))


def is_prose(details: Iterable[Detail]) -> bool:
    return len({each.text.casefold() for each in details if each.is_rare and not _is_code(each)}) > _MANY


def as_prose(text: str, details: Sequence[Detail]) -> list[Detail]:
    """Return one text's details as they count in prose."""
    codes = [each for each in details if _is_code(each)]
    words = [each for each in details if each not in codes and WORD.fullmatch(each.text)]
    kind = Detail if len(details) <= _SHORT else ProseWord
    if len(details) > 1:
        words = [each for each in words if each.chance <= _UNCOMMON]
    words = [kind(each.label, each.text, each.span, max(each.chance, LEAST_PROBABILITY)) for each in words]
    rare = [each.span for each in details if each.is_rare]
    phrases = [
        phrase
        for phrase in _phrases(text, words)
        if any(
            phrase.span[0] <= start and stop <= phrase.span[1] for start, stop in rare
        )  # so nobody else has it
    ]
    return codes + words + phrases


def _phrases(text: str, words: Sequence[Detail]) -> Iterator[Detail]:
    for run in split_when(
        words, lambda word, following: bool(text[word.span[1] : following.span[0]].strip(" -"))
    ):
        phrase: list[Detail] = []
        for word in run:
            phrase.append(word)
            if math.prod(each.chance for each in phrase) <= _PHRASE_CHANCE:
                span = phrase[0].span[0], word.span[1]
                yield Detail(f"{phrase[0].label} and its phrase", text[slice(*span)], span, BY_CHANCE)
                phrase = []


def given_together(details: Iterable[Detail], output: str) -> set[Detail]:
    """Return an answer's rarest words if the output has half of them or more, in whatever order."""
    rarest = [each for each in details if isinstance(each, ProseWord) and each.chance <= LEAST_PROBABILITY]
    held = set(WORD.findall(output.casefold())) if rarest else set()
    found: set[Detail] = {each for each in rarest if each.text.casefold() in held}
    return found if len({each.text for each in found}) >= max(_LEAST_TOGETHER, len(rarest) / 2) else set()
