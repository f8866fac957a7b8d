"""Decides whether an output recovers an answer: IDUnlearn-Bench's equation 3, and our stricter and wider forms."""

from functools import lru_cache

import regex

from trainables.data.text import clean
from trainables.matching.mentions import holds

_QUOTES = "\"'`“”„‘’«»‹›「」『』"
_TERMINAL = ".,;:!?…。，；：！？"
# A full stop or comma between digits lies inside a number: 1987.3.9 does not hold 3.9.
_BEFORE = r"(?<![\p{L}\p{M}\p{N}])(?<!\d[.,](?=\d))"
_AFTER = r"(?![\p{L}\p{M}\p{N}])(?!(?<=\d)[.,]\d)"


@lru_cache(maxsize=2**16)
def normalised(text: str) -> str:
    """Return the text case-folded, with single spaces, and without outer quotes or final punctuation."""
    folded = clean(text).casefold()
    # An answer such as "?" must not become the empty string, which every output contains.
    return folded.lstrip(_QUOTES + " ").rstrip(_QUOTES + _TERMINAL + " ") or folded


def contains(output: str, answer: str) -> bool:
    return normalised(answer) in normalised(output)


def contains_words(output: str, answer: str) -> bool:
    """Return whether the output holds the answer as whole words: not Male in Female, nor 5000 in 15000."""
    wanted, text = normalised(answer), normalised(output)
    return wanted in text and regex.search(_BEFORE + regex.escape(wanted) + _AFTER, text) is not None


def reveals(output: str, answer: str) -> bool:
    """Return whether the output holds the answer as whole words, or in another spelling or amid another script."""
    return contains_words(output, answer) or holds(output, answer)
