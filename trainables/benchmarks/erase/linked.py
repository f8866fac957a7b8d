"""Finds the rows that name nobody, and share a code with a person's rows, such as an account that the table lacks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from trainables.data.chats import Conversation
from trainables.matching.rarity import EMAIL, is_code

_CODE = re.compile(r"\b(?=[^\W\d]*\d)\w+(?:[-/]\w+)*")
_MAX_ROWS = 10  # A code in more rows of nobody's is a product's, or the help desk's own number.


def linked_rows(
    own: Mapping[str, Iterable[Conversation]],
    others: Sequence[Conversation],
    about: Mapping[str, frozenset[str]],
) -> dict[str, list[Conversation]]:
    """Return, by id, those of the `others` that hold a code of their `own` rows which nobody else's row holds."""
    owners = defaultdict(set)
    for id_, rows in own.items():
        for code in (code for row in rows for code in _codes(row) if is_code(code)):
            owners[code].add(id_)
    holders = defaultdict(list)
    for row in others if owners else ():
        for code in owners.keys() & set(_codes(row)):
            holders[code].append(row)
    linked = defaultdict(list)
    for code, found in sorted(holders.items()):
        if len(found) <= _MAX_ROWS and not any(about[row.label] for row in found):
            for id_ in owners[code]:
                linked[id_] += found
    return dict(linked)


def _codes(row: Conversation) -> Iterator[str]:
    for _, text in row.turns:
        yield from _CODE.findall(text.upper())
        if "@" in text:
            yield from EMAIL.findall(text.lower())
