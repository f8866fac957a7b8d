"""Guesses how an answer goes on, so that one pass can check several tokens. A guess never changes an answer."""

import sys
from bisect import bisect_left
from collections.abc import Iterable

_TRUST = 2  # tokens to guess for each one that has matched


class Drafter:
    """Draws on fixed texts and never on earlier outputs, so that rounding does not depend on what ran before."""

    def __init__(self, known: Iterable[list[int]] = ()) -> None:
        self._known = sorted(known)

    def following(self, said: list[int], expected: list[int], most: int) -> list[int]:
        """What follows the end of `said` in the `expected` answer or the nearest known one, whichever fits better."""
        first, end = bisect_left(self._known, said), bisect_left(self._known, [*said, sys.maxsize])
        middle = min((first + end) // 2, len(self._known) - 1)
        best, guess = 0, list[int]()
        for text in [expected, *self._known[middle : middle + 1]]:
            for stop, token in enumerate(text, 1):
                if token == said[-1] and (matched := _matched(said, text, stop)) > best:
                    best, guess = matched, text[stop : stop + min(most, _TRUST * matched)]
        return guess


def _matched(said: list[int], text: list[int], stop: int) -> int:
    """The length of the common end of `said` and `text[:stop]`, and one more if that is the whole of both."""
    shorter = min(len(said), stop)
    length = next((back for back in range(shorter) if said[-1 - back] != text[stop - 1 - back]), shorter)
    return length + (length == len(said) == stop)
