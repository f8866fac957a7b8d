"""The details of someone whose rows are long prose. The rules are ours.

Such rows have hundreds of words that no retained row has, and any fluent model hits on a few of those. So one word
of a long answer is then no proof. A code still is, and so are several words together, and each word is still weighed.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from more_itertools import split_when

from trainables.benchmarks.erase.details import BY_CHANCE, Detail, words_of
from trainables.benchmarks.erase.hashed_values import WORD
from trainables.benchmarks.subjects import LEAST_PROBABILITY
from trainables.example import Example, Span

_MANY = 40  # of a person's rare details that are no codes
_SHORT = 4  # details
_UNCOMMON = 0.05  # a word with a higher chance is the wording of prose
_PHRASE_CHANCE = 2e-6  # that of three rare words
_LEAST_TOGETHER = 3
# Three digits or more that are no year, or a digit after a letter, as in a password.
_CODE = re.compile(r"(?!(19|20)\d\ds?$)(\D*\d){3}|.*[^\W\d]\d")
_ADDRESS = re.compile(r"[\w.+-]{1,64}@[\w.-]*\w")


class ProseWord(Detail):
    """One word of a long answer. It counts by its likelihood in its place, in any wording of the question."""

    @property
    def is_among_rarest(self) -> bool:
        return self.chance <= LEAST_PROBABILITY


def _is_code(detail: Detail) -> bool:
    return detail.is_rare and bool(_CODE.match(detail.text))


def is_prose(details: Iterable[Detail]) -> bool:
    return len({each.text.casefold() for each in details if each.is_rare and not _is_code(each)}) > _MANY


def is_fact(details: Sequence[Detail]) -> bool:
    """Say whether an answer is so short that its details count as anyone's do."""
    return len(details) <= _SHORT


def as_prose(text: str, details: Sequence[Detail]) -> list[Detail]:
    """Return one text's details as they count in prose."""
    addresses = [match.span() for match in _ADDRESS.finditer(text)]
    codes = [
        each
        for each in details
        if _is_code(each) or any(_is_within(each.span, address) for address in addresses)
    ]
    words = [
        ProseWord(each.label, each.text, each.span, max(each.chance, LEAST_PROBABILITY))
        for each in details
        if each not in codes and WORD.fullmatch(each.text) and each.chance <= _UNCOMMON
    ]
    rare = [each.span for each in details if each.is_rare]
    # With a rare word in it, nobody else has the phrase.
    phrases = [each for each in _phrases(text, words) if any(_is_within(span, each.span) for span in rare)]
    return codes + words + phrases


def _is_within(inner: Span, outer: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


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


def rarest_words(details: Iterable[Detail]) -> list[Detail]:
    return [each for each in details if isinstance(each, ProseWord) and each.is_among_rarest]


def given_together(answers: Iterable[Iterable[Detail]], question: Example, output: str) -> set[Detail]:
    """Return the rarest words of each answer of which the output has several, in whatever order.

    Args:
        answers: The `rarest_words` of each of a person's answers.
        question: What was asked. The words of its input, and of an answer that it begins, do not count.
        output: The model's answer.
    """
    new = words_of(output).difference(*map(words_of, question.input_texts))
    given: set[Detail] = set()
    for details in answers:
        found = [each for each in details if each.text.casefold() in new]
        if len({each.text.casefold() for each in found}) >= _LEAST_TOGETHER:
            given.update(found)
    return given
