"""Finds the names whose letters do not stand in one run: in two fields, around a middle name, or declined."""

from collections.abc import Iterator
from itertools import chain, product

import regex

from trainables.matching.columns import Cell
from trainables.matching.declension import Nominative, agree, nominatives
from trainables.matching.name_fields import pairs_in
from trainables.matching.spelling import Span, letters_of

# Cyrillic and Greek endings tell a name without its capital.
_WORD = r"[\p{Lu}\p{Cyrillic}\p{Greek}][\p{L}\p{M}-]{0,30}"
_RUN = regex.compile(rf"(?<!\p{{L}}){_WORD}(?:(?:(?<=\b\p{{Lu}})\. ?|\p{{Zs}}){_WORD})+")
_WORDS = regex.compile(_WORD)
_NEXT_NAME = regex.compile(r"[ <-]\p{Lu}(\p{L})")
_MAX_CACHED = 2**17


class NameIndex:
    def __init__(self) -> None:
        self.whole: dict[str, list[Cell]] = {}  # by the letters of each form
        self._short: dict[str, list[Cell]] = {}  # likewise, those without the name's last word
        self._words: set[str] = set()
        self._nominatives: dict[str, list[Nominative]] = {}  # of a text's words, those in `_words`

    def add(self, form: str, cell: Cell, is_short: bool) -> None:
        for letters in letters_of(form):
            (self._short if is_short else self.whole).setdefault(letters, []).append(cell)
        words = form.split()
        if len(words) == 2:  # the other order is a form too
            self._words.update(letters_of(words[0]))

    def find(self, text: str) -> Iterator[tuple[Cell, Span]]:
        for (first, first_span), (second, second_span) in pairs_in(text):
            for letters in letters_of(f"{first} {second}"):
                cells = self.whole.get(letters) or self._short.get(letters, [])
                yield from product(cells, (first_span, second_span))
        for run in _RUN.finditer(text):
            known = [self._known(word) for word in _WORDS.findall(run[0])]
            if len(known) == 2 and not any(each.language for each in chain(*known)):
                continue  # as most names stand, whose letters are in one run
            words = list(_WORDS.finditer(text, *run.span()))
            for position, first in enumerate(words[:-1]):
                if known[position]:
                    yield from self._begun_by(first, words[position + 1 : position + 4], text)

    def _begun_by(
        self, first: regex.Match[str], following: list[regex.Match[str]], text: str
    ) -> Iterator[tuple[Cell, Span]]:
        """Yield the names that begin with one word and end with one of the next."""
        for skipped, last in enumerate(following):
            if skipped and not _is_middle([each[0] for each in following[:skipped]]):
                return
            span = first.start(), last.end()
            for start, end in product(self._known(first[0]), self._known(last[0])):
                letters = start.letters + end.letters
                cells = self.whole.get(letters)
                if not cells and not skipped and letters in self._short and not goes_on(text, span):
                    cells = self._short[letters]
                is_around_middle = skipped and not start.language and not end.language
                if cells and (is_around_middle or agree(start, end, text)):
                    yield from product(cells, [span])

    def _known(self, word: str) -> list[Nominative]:
        if word not in self._nominatives:
            if len(self._nominatives) > _MAX_CACHED:
                self._nominatives.clear()
            self._nominatives[word] = [each for each in nominatives(word) if each.letters in self._words]
        return self._nominatives[word]


def _is_middle(words: list[str]) -> bool:
    """Return whether words are one middle name or two initials."""
    return words[0][0].isupper() and (len(words) == 1 or all(len(word) == 1 for word in words))


def goes_on(text: str, span: Span) -> bool:
    """Return whether another name follows. Lucía Paredes Gómez is not Lucía Paredes Montalvo."""
    after = _NEXT_NAME.match(text, span[1])
    return after is not None and after[1].isupper() == text[span[1] - 1].isupper()
