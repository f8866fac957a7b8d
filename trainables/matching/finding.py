"""Looks for many values at once among a text's bare letters and digits, so that their spelling does not matter."""

import string
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache

from ahocorasick_rs import AhoCorasick, Implementation

from trainables.matching.edges import LONG, TINY, Occurrence, judged
from trainables.matching.spelling import Spelling, letters_of, sources, spell, spellings

_BREAKS = frozenset(["", *string.whitespace, *string.punctuation, *"«»„“”‘’–—¿¡"])  # "" is the text's end


class Finder:
    def __init__(self, values: Iterable[str]) -> None:
        by_letters: dict[str, list[str]] = {}
        for value in values:
            for letters in {letters for form in _forms(value) for letters in letters_of(form) if letters}:
                by_letters.setdefault(letters, []).append(value)
        self._letters = list(by_letters)
        self._values = list(by_letters.values())

    @cached_property
    def _automaton(self) -> AhoCorasick:
        # The other kinds take several times the memory.
        return AhoCorasick(self._letters, store_patterns=False, implementation=Implementation.ContiguousNFA)

    def __getstate__(self) -> dict[str, object]:
        """Leave out the automaton, which cannot be pickled."""
        return {"_letters": self._letters, "_values": self._values}

    def within(self, reading: str, letters: str, may_join: Callable[[str], bool]) -> list[Occurrence]:
        """Return the values' occurrences in a reading. Of those amid a word, only some that `may_join` matter."""
        found = []
        for number, start, end in self._automaton.find_matches_as_indexes(letters, overlapping=True):
            for value in self._values[number]:
                if _is_plainly_apart(value, reading, letters, start, end):
                    found.append(Occurrence(value, start, end, True, True, False))
                elif may_join(value) or not _is_plainly_inside(value, reading, start, end):
                    text = _spell(reading)  # which is slow
                    own = (each for each in _spellings(value) if each.letters == letters[start:end])
                    found += filter(None, [judged(text, start, end, value, each) for each in own])
        return found


def _is_plainly_apart(value: str, reading: str, letters: str, start: int, end: int) -> bool:
    """A shortcut: return True only where `judged` would find that the value both opens and closes."""
    source = sources(reading)
    first, after = source[start], source[end - 1] + 1
    if reading[first - 1 : first] not in _BREAKS or reading[after : after + 1] not in _BREAKS:
        return False
    if (start and source[start - 1] == first) or (end < len(source) and source[end] < after):
        return False  # it has only half of a character such as ß
    size = end - start
    if size >= LONG:
        return True
    is_one_word = reading[first:after].isalnum()
    if size > TINY + 1 and is_one_word:
        return True
    if letters[max(start - 1, 0) : start + 1].isdigit() or letters[end - 1 : end + 1].isdigit():
        return False  # a number may go on
    return size > TINY or (is_one_word and value.isascii() and value.isalnum())


def _is_plainly_inside(value: str, reading: str, start: int, end: int) -> bool:
    """A shortcut: return True only where `judged` would find that the value begins or ends amid a word."""
    source = sources(reading)
    first, last = source[start], source[end - 1]
    if _is_one_word(reading[first - 1 : first + 1]):
        return True
    # Turkish writes its endings onto a word.
    return value.isascii() and reading.isascii() and _is_one_word(reading[last : last + 2])


def _is_one_word(pair: str) -> bool:
    if len(pair) < 2 or not pair.isascii():
        return False
    if pair.isdigit():
        return pair[0] != "0"  # which may pad a number
    return pair.isalpha() and not (pair[0].islower() and pair[1].isupper())


def _forms(value: str) -> list[str]:
    # After the preposition ل, the Arabic article loses its first letter.
    return [value, "ل" + value[1:]] if value.startswith("ال") else [value]


_spell = lru_cache(maxsize=2**6)(spell)


@lru_cache(maxsize=2**14)
def _spellings(value: str) -> list[Spelling]:
    return [spelling for form in _forms(value) for spelling in spellings(form)]
