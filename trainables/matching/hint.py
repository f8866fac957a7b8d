"""A sign that a row may be someone's, which is too little to say that it is."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

Owners = frozenset[str]
NOBODY: Owners = frozenset()
FEW = 4  # people, as in a family

# A hint's weights. They add up to a person's claim to the row.
FAINT = 1  # it turns up by chance, as any PIN does among thousands of people
SLIGHT = 2  # it tells people apart, as a given name does
CLEAR = 4  # it names somebody, whoever else the row is about
STRONG = 5


class Hint(NamedTuple):
    kind: str  # for the user, such as "family name"
    owners: Owners  # all to whom it may point
    weight: int
    # What was found, if that may prove to be a part of every row, as a signature is.
    word: str = ""
    may_be_common: bool = False  # or a word of the language, or a town that many rows speak of

    def __repr__(self) -> str:  # it reaches tracebacks and logs
        return f"Hint(kind={self.kind!r}, owners={len(self.owners)}, weight={self.weight})"


def claimants(hints: Sequence[Hint]) -> set[Owners]:
    """Return whom a row is likeliest about: for each person that it seems to name, all who fit equally well."""
    if len(hints) == 1:
        return {hints[0].owners} if hints[0].weight >= SLIGHT else set()
    claims: Counter[str] = Counter()
    for owners, weight in _weights(hints).items():
        claims.update(dict.fromkeys(owners, weight))
    found = set()
    for rivals in [claims.keys(), *(hint.owners for hint in hints if hint.weight >= CLEAR)]:
        best = max(map(claims.__getitem__, rivals), default=0)
        if best >= SLIGHT:
            found.add(frozenset(id_ for id_ in rivals if claims[id_] == best))
    return found


def _weights(hints: Sequence[Hint]) -> Counter[Owners]:
    """Return the weight for each group of people. Two spellings of one name count once."""
    by_kind = {(hint.kind, hint.owners): hint.weight for hint in sorted(hints, key=lambda hint: hint.weight)}
    weights: Counter[Owners] = Counter()
    for (_, owners), weight in by_kind.items():
        weights[owners] += weight
    return weights


@lru_cache(maxsize=2**16)
def common_to(owners: Owners, others: Owners) -> Owners:
    """Return the people in both groups. Thousands of rows name the same two, and then share one set."""
    return owners & others
