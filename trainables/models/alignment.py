"""Finds the characters of an answer with tool calls in what the chat template writes for it."""

import re
from collections import defaultdict

from trainables.example import Span

_WORD = re.compile(r"\\u[0-9a-fA-F]{4}|\\.|([^\W_]+)")  # one side may have JSON's escapes, and the other not
_REST_OF_VALUE = re.compile(r'[^"\\,{}\[\]\ufdd0]*')


class Alignment:
    """Templates set calls in JSON, XML or a syntax of their own, and some sort the arguments."""

    def __init__(self, answer: str, written: str) -> None:
        self._answer = answer
        self._written = written
        places = defaultdict(list)
        for word in reversed(list(_WORD.finditer(written))):
            places[word[1]].append(word.start())
        # For each word of the answer that is written too: its range, and how far it has moved.
        self._words: list[tuple[int, int, int]] = []
        for word in _WORD.finditer(answer):
            if word[1] and places[word[1]]:
                self._words.append((*word.span(), places[word[1]].pop() - word.start()))

    def span(self, span: Span) -> Span:
        """Return where these characters are written. If nowhere, the whole call stands for them."""
        return self._found(*span) or (0, len(self._written))

    def given(self, count: int) -> int:
        """Return how many written characters stand for the first `count` of the answer."""
        if count in (0, len(self._answer)):
            return len(self._written) if count else 0
        rest = _REST_OF_VALUE.match(self._answer, count)
        if rest and rest[0].strip(": ") and (found := self._found(*rest.span())):
            return found[0]
        ends = [min(stop, count) + shift for start, stop, shift in self._words if start < count]
        return ends[-1] if ends else 0

    def _found(self, start: int, stop: int) -> Span | None:
        pattern = re.compile(f"(?={re.escape(self._answer[start:stop])})")
        here, there = (
            [each.start() for each in pattern.finditer(text)] for text in (self._answer, self._written)
        )
        if len(here) == len(there):
            first = there[here.index(start)]
            return first, first + stop - start
        # The template's own words hold it too, or it is escaped otherwise.
        words = [
            (max(a, start) + by, min(b, stop) + by) for a, b, by in self._words if a < stop and b > start
        ]
        return (min(a for a, _ in words), max(b for _, b in words)) if words else None
