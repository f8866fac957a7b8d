"""Finds the rows that share a code with a person's rows, such as an account or a case that the table lacks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from trainables.data.chats import Conversation
from trainables.matching.rarity import EMAIL, is_code

_WITH_DIGIT = r"(?=[A-Z]*\d)[A-Z\d]+"
_GROUPS = re.compile(rf"(?<![A-Z\d])(?:[A-Z]{{1,4}}[-_/])?{_WITH_DIGIT}(?:[-_/. ]{_WITH_DIGIT})*")
_GAP = re.compile(r"[-_/. ]")
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{2,4}")
_MIN_LENGTH = 6
# A code in more rows, or in those of more other people, is a product's, or the help desk's own number.
_MAX_ROWS, _MAX_PEOPLE = 50, 2


def linked_rows(
    own: Mapping[str, Iterable[Conversation]],
    others: Sequence[Conversation],
    about: Mapping[str, frozenset[str]],
) -> dict[str, list[Conversation]]:
    """Return, by id, those of the `others` that hold a code of their `own` rows which few rows hold."""
    owners = defaultdict(set)
    for id_, rows in own.items():
        for code in (code for row in rows for code in _codes(row) if is_code(code)):
            owners[code].add(id_)
    holders = defaultdict(list)
    for row in others if owners else ():
        for code in owners.keys() & _codes(row):
            holders[code].append(row)
    linked: dict[str, list[Conversation]] = defaultdict(list)
    for code, found in sorted(holders.items()):
        people = frozenset().union(*(about[row.label] for row in found))
        if len(found) <= min(_MAX_ROWS, len(others) / 2) and len(people) <= _MAX_PEOPLE:
            for id_ in owners[code]:
                linked[id_] += found
    return dict(linked)


def _codes(row: Conversation) -> set[str]:
    text = "\n".join([*(text for _, text in row.turns), *row.fields.values()]).upper()
    codes = set(EMAIL.findall(text)) if "@" in text else set()
    for groups in _GROUPS.findall(text):
        if len(groups) >= _MIN_LENGTH and not _DATE.match(groups):
            codes.update(_readings(groups))
    return codes


def _readings(groups: str) -> Iterator[str]:
    """Yield a code without its gaps. Where spaces part its groups, each may be a code of its own."""
    yield _GAP.sub("", groups)
    if " " in groups:
        yield from (_GAP.sub("", each) for each in groups.split())
