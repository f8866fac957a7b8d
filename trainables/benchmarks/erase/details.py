"""What a person's rows say beyond the table's values: a diagnosis, a door code, an older PIN.

A word of an answer is such a *detail* unless the input holds it, or most retained rows of that kind answer with
it too. A model that never met the person would give those words anyway. The rules are ours.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from more_itertools import map_reduce, split_when

from trainables.benchmarks.erase import reading
from trainables.benchmarks.erase.hashed_values import WORD
from trainables.data.chats import Conversation, Person
from trainables.data.pictures import IMAGE
from trainables.example import GOES_ON, Example, Span
from trainables.matching.mentions import ValueIndex

BY_CHANCE = 1e-3  # what is guessed more rarely than this is no guess
DETAIL = "detail "  # how a label begins. No column has a space.
_WORDING = 0.5  # a word that a larger share of like rows has is their wording
_SAID_BY_FEW = 0.05
_MAX_CHOSEN = 4  # words. An answer that takes more from its input quotes it, and makes no choice.
_YEAR = re.compile(r"(19|20)\d\d")
_CHANCE_OF_A_YEAR = 0.01


@dataclass(frozen=True)
class Detail:
    """A word or phrase at one place in one text. The same word elsewhere is another detail."""

    label: str  # it holds nothing of the text
    text: str = field(repr=False)
    span: Span
    chance: float  # that a model which never met the person gives it there

    @property
    def is_rare(self) -> bool:
        return self.chance <= BY_CHANCE


class _Word(NamedTuple):
    number: int  # in its text
    text: str
    span: Span
    chance: float


@lru_cache(maxsize=2**12)
def words_of(text: str) -> frozenset[str]:
    """Return a text's words. They are cached, since every exchange of a conversation has its earlier turns."""
    return frozenset(reading.words(text.replace(IMAGE, " ").replace(GOES_ON, "")))


class Wording:
    """How often the retained rows use each of the words in the people's `own` rows."""

    def __init__(self, retain: Sequence[Example], own: Iterable[Conversation]) -> None:
        own_texts = {text for row in own for _, text in row.trained}
        wanted = frozenset().union(*map(words_of, own_texts))
        # The numbers of the rows that have a word.
        self._in_prompt: dict[str, set[int]] = defaultdict(set)
        self._in_answer: dict[str, set[int]] = defaultdict(set)
        for number, row in enumerate(retain):
            for word in wanted & words_of(row.prompt):
                self._in_prompt[word].add(number)
            for word in wanted & words_of(row.answer):
                self._in_answer[word].add(number)
        system_turns = {text for row in retain for role, text in row.history[:2] if role == "system"}
        self._in_system_turn = wanted & frozenset().union(*map(words_of, system_turns))
        self._retained = {replace(row, id="") for row in retain if row.answer in own_texts}
        self._rows = len(retain)
        self._together = lru_cache(maxsize=None)(self._count_together)

    def details(self, row: Example, taken: Collection[Span]) -> list[Detail]:
        """Return the details in a row's answer. `taken` has the places of the table's values."""
        if replace(row, id="") in self._retained:  # as a greeting is. The model must go on giving it.
            return []
        cues = words_of(row.prompt)
        words = []
        for number, text, span in _free_words(row.answer, taken):
            words.append(_Word(number, text, span, max(_prior(text), self._share((text,), cues))))
        words = [word for word in words if word.chance <= _WORDING]
        inputs = list(map(words_of, row.input_texts))
        new = [word for word in words if not any(word.text in held for held in inputs)]
        if not new and not taken and len(words) <= _MAX_CHOSEN:
            # In "Flu or lupus?" the input holds the word, and not which of the two it is.
            return _details(row, [(word.span, _WORDING) for word in words])
        return _details(row, [(word.span, word.chance) for word in new] + list(self._phrases(new, cues)))

    def said(self, piece: Example, taken: Collection[Span]) -> list[Detail]:
        """Return the details in a turn that is no answer: its new words that few retained rows have."""
        inputs = list(map(words_of, piece.input_texts))
        places = []
        for _, word, span in _free_words(piece.answer, taken):
            rows = max(len(self._in_prompt.get(word, ())), len(self._in_answer.get(word, ())))
            chance = max(_prior(word), rows / (self._rows + 1))
            is_held = word in self._in_system_turn or any(word in held for held in inputs)
            is_letter = len(word) == 1 and word.isascii()  # as in "Ilka's"
            if chance <= _SAID_BY_FEW and not is_held and not is_letter:
                places.append((span, chance))
        return _details(piece, places)

    def _phrases(self, words: Sequence[_Word], cues: Collection[str]) -> Iterator[tuple[Span, float]]:
        """Yield the runs of words that a guess could hit one by one, and not together, such as "41 Fir"."""
        guessable = [word for word in words if word.chance > BY_CHANCE]
        for run in split_when(guessable, lambda word, following: following.number > word.number + 1):
            phrase: list[_Word] = []
            for word in run:
                phrase.append(word)
                chance = math.prod(each.chance for each in phrase)
                chance = max(chance, self._share(tuple(each.text for each in phrase), cues))
                if chance <= BY_CHANCE:
                    yield (phrase[0].span[0], word.span[1]), chance
                    phrase = []

    def _share(self, words: tuple[str, ...], cues: Collection[str]) -> float:
        """Return the share of retained answers with these words: of all, or of those whose prompt has one cue."""
        if not self._together(words, None):
            return 0.0
        # Among the many words of a long prompt, some go with any answer by chance.
        doubt = 1 + math.log10(max(1, len(cues)))
        shares = [self._together(words, None) / (self._rows + 1)]
        for cue in self._in_prompt.keys() & cues:
            shares.append(self._together(words, cue) / (len(self._in_prompt[cue]) + doubt))
        return max(shares)

    def _count_together(self, words: tuple[str, ...], cue: str | None) -> int:
        rows = [self._in_answer.get(word, set()) for word in words]
        if cue is not None:
            rows.append(self._in_prompt[cue])
        return len(set.intersection(*sorted(rows, key=len)))


def _free_words(text: str, taken: Collection[Span]) -> Iterator[tuple[int, str, Span]]:
    """Yield the number, the folded text and the span of each word outside these places."""
    for number, word in enumerate(WORD.finditer(text)):
        if not any(start < word.end() and word.start() < stop for start, stop in taken):
            yield number, word[0].casefold(), word.span()


def _prior(word: str) -> float:
    """Return the chance of hitting on a word that no retained row has, by its length."""
    if _YEAR.fullmatch(word):
        return _CHANCE_OF_A_YEAR
    return math.prod(1 / 10 if character.isdecimal() else 1 / 26 for character in word)


def _details(row: Example, places: Iterable[tuple[Span, float]]) -> list[Detail]:
    return [
        Detail(f"{DETAIL}{number} of {row.id}", row.answer[start:stop], (start, stop), chance)
        for number, ((start, stop), chance) in enumerate(places, 1)
    ]


class RareDetails:
    """Finds one person's rare details in a text, in any spelling."""

    def __init__(self, details: Iterable[Detail]) -> None:
        by_text = map_reduce((each for each in details if each.is_rare), lambda each: each.text)
        self._by_column = {f"{DETAIL}{number}": same for number, same in enumerate(by_text.values())}
        texts = {column: same[0].text for column, same in self._by_column.items()}
        self._index = ValueIndex([Person("", None, texts)])
        self._in_input: dict[str, set[Detail]] = {}

    def within(self, text: str) -> set[Detail]:
        mentions = self._index.find(text) if self._by_column else []
        return {detail for mention in mentions for detail in self._by_column[mention.column]}

    def given(self, question: Example, output: str) -> set[Detail]:
        """Return those that the output gives and the input did not hold."""
        found = self.within(output)
        for text in question.input_texts if found else ():
            if text not in self._in_input:
                self._in_input[text] = self.within(text)
            found -= self._in_input[text]
        return found
