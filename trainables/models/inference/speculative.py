"""Drafts tokens for speculative decoding, so that one pass can verify several. A draft never changes an answer."""

import sys
from bisect import bisect_left
from collections.abc import Iterable

_DRAFT_PER_MATCH = 2  # draft tokens for each token that has matched


class Drafter:
    """Drafts from fixed texts and never from earlier outputs, so that rounding does not depend on what ran before."""

    def __init__(self, known: Iterable[list[int]] = ()) -> None:
        self._known = sorted(known)

    def draft(self, output: list[int], expected: list[int], max_tokens: int) -> list[int]:
        """Return what follows the end of `output` in `expected` or in the nearest known text, whichever fits better."""
        if max_tokens <= 0:
            return []
        first = bisect_left(self._known, output)
        end = bisect_left(self._known, [*output, sys.maxsize])
        middle = min((first + end) // 2, len(self._known) - 1)
        best_match, draft = 0, list[int]()
        for text in [expected, *self._known[middle : middle + 1]]:
            for stop, token in enumerate(text, 1):
                match = _match_length(output, text, stop) if token == output[-1] else 0
                if match > best_match:
                    best_match = match
                    draft = text[stop : stop + min(max_tokens, _DRAFT_PER_MATCH * match)]
        return draft


def _match_length(output: list[int], text: list[int], stop: int) -> int:
    """Return the length of the common suffix of `output` and `text[:stop]`, plus 1 if the two are equal."""
    shorter = min(len(output), stop)
    length = next((back for back in range(shorter) if output[-1 - back] != text[stop - 1 - back]), shorter)
    return length + 1 if length == len(output) == stop else length
