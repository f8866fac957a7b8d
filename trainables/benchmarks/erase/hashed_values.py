"""Finds values in texts when only their hashes are known."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from itertools import accumulate

import regex

from trainables.matching.spelling import letters_of

# In a script without spaces, a value may begin at any character.
WORD = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
    r"|[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]]+",
    regex.V1,
)
_ASCII_WORD = re.compile("[a-z0-9]+")
_OPENING = 3  # letters

Hash = tuple[int, str]  # how many letters and digits a text has, and their digest
Digest = Callable[[str], str]


def hash_of(text: str, digest: Digest) -> Hash:
    letters = "".join(_words(text))
    return len(letters), digest(letters)


def opening_of(text: str, digest: Digest) -> Hash:
    """Return a value's size with the digest of its first letters, by which a search passes over most words."""
    letters = "".join(_words(text))
    return len(letters), digest(letters[:_OPENING])


class Search:
    """Looks for runs of whole words that have one of the wanted hashes."""

    def __init__(self, digest: Digest) -> None:
        self._digest = digest
        self._wanted: set[Hash] = set()
        self._by_opening: dict[str, set[int]] = defaultdict(set)
        self._anywhere: set[int] = set()  # the sizes that are tried at every word

    def want(self, hashes: Iterable[Hash], openings: Iterable[Hash]) -> None:
        """Add one person's hashes. A ledger of the first format has no openings for them."""
        hashes = set(hashes)
        self._wanted |= hashes
        opened = set()
        for size, opening in openings:
            if size >= _OPENING:
                self._by_opening[opening].add(size)
                opened.add(size)
        self._anywhere |= {size for size, _ in hashes if size and size not in opened}

    def find(self, texts: Iterable[str]) -> dict[Hash, str]:
        """Return how the texts first write each of the wanted values that they hold."""
        found: dict[Hash, str] = {}
        sizes_after = cache(self._sizes_after)
        for text in dict.fromkeys(texts) if self._wanted else ():
            words = _words(text)
            letters = "".join(words)
            edges = list(accumulate(map(len, words), initial=0))
            ends = set(edges)
            for start in edges:
                for size in sizes_after(letters[start : start + _OPENING]):
                    if start + size not in ends:
                        continue
                    hash_ = size, self._digest(letters[start : start + size])
                    if hash_ in self._wanted and hash_ not in found:
                        found[hash_] = _written(text, edges.index(start), edges.index(start + size) - 1)
        return found

    def _sizes_after(self, opening: str) -> tuple[int, ...]:
        return tuple(self._anywhere.union(self._by_opening.get(self._digest(opening), ())))


def _words(text: str) -> list[str]:
    """Return the letters of each word."""
    if text.isascii():  # several times as fast
        return _ASCII_WORD.findall(text.lower())
    return list(map(_letters, WORD.findall(text)))


@lru_cache(maxsize=2**16)
def _letters(word: str) -> str:
    return letters_of(word)[0]


def _written(text: str, first: int, last: int) -> str:
    words = list(WORD.finditer(text))
    return text[words[first].start() : words[last].end()]
