"""Finds the field of the training rows that holds a person's id, and the people whom it names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from trainables.benchmarks.erase.clues import clues_of
from trainables.data.chats import Conversation, PeopleTable
from trainables.data.documents import snake_case
from trainables.errors import InputError, shortened, suggest
from trainables.matching.mentions import ValueIndex
from trainables.matching.number_hints import PERSON_WORDS

_PERSON_FIELD = re.compile(rf"({PERSON_WORDS})s?_?(ids?|key|number|no)?")


def keyed_people(
    rows: Sequence[Conversation],
    table: PeopleTable,
    index: ValueIndex,
    key: str | None,
    named: list[set[str]],
    notices: list[str],
) -> list[set[str]]:
    """Return the ids under each row's key. `named` has those that its values give, to check a key against."""
    ids = _Ids(table)
    snake = cache(snake_case)
    fields: dict[str, dict[int, set[str]]] = defaultdict(dict)  # by field and row
    for number, row in enumerate(rows):
        for name, value in row.fields.items():
            name = snake(name)
            found = fields[name][number] = ids.within(value)
            if not found and (name == snake(key) if key else _PERSON_FIELD.fullmatch(name)):
                # A key may also be a name or an e-mail address.
                found |= clues_of(Conversation(row.label, ()), {value: index.find(value)}, index).sure
    if key is None:
        keys = [name for name, found in fields.items() if _is_key(name, found, named, notices)]
        notices += [
            f"The field `{name}` names people of the table, so it says whose a row is." for name in keys
        ]
    else:
        keys = [snake_case(key)]
        if keys[0] not in fields:
            others = suggest(key, fields) if fields else "The rows have no fields beside their turns."
            raise InputError(f"key: no row has the field '{shortened(key)}'. {others}")
        if not any(fields[keys[0]].values()):
            raise InputError(f"key: no row's '{key}' is an id in the table of people.")
    for name in keys:
        if unknown := [number for number, found in fields[name].items() if not found]:
            notices.append(
                f"In {len(unknown)} rows, `{name}` names nobody in the table. The first is {rows[unknown[0]].label}."
            )
    return [set().union(*(fields[name].get(number, ()) for name in keys)) for number in range(len(rows))]


def _is_key(name: str, found: dict[int, set[str]], named: list[set[str]], notices: list[str]) -> bool:
    hits = {number: ids for number, ids in found.items() if ids}
    if not hits:
        return False
    agreements = [not ids.isdisjoint(named[number]) for number, ids in hits.items() if named[number]]
    agrees = 2 * sum(agreements) >= len(agreements)
    if _PERSON_FIELD.fullmatch(name):
        if not agrees:
            notices.append(
                f"The field `{name}` is not used: in most rows, the values are those of another person than it names."
            )
        return agrees
    # Row numbers, such as LLaVA's `id`, and scores are also the ids of a table that counts from 1.
    if all(id_.isdigit() for ids in hits.values() for id_ in ids):
        return len(agreements) >= 5 and sum(agreements) >= 0.9 * len(agreements)
    return agrees and 2 * len(hits) > len(found)


class _Ids:
    """Knows an id also in another case, and after a spreadsheet has made 7 or 7.0 of 007."""

    def __init__(self, table: PeopleTable) -> None:
        self._people = table.people
        self._loose: dict[str, set[str]] = defaultdict(set)
        for id_ in table.people:
            self._loose[self._loosened(id_)].add(id_)

    @staticmethod
    def _loosened(id_: str) -> str:
        return re.sub(r"^0+(?=\d+(\.0)?$)|(?<=\d)\.0$", "", id_.strip().casefold())

    def within(self, value: str) -> set[str]:
        """Return the ids in a field, which may list several."""
        found: set[str] = set()
        for part in [value] if value in self._people else re.split(r"\s*[,;]\s*", value):
            alike = {part} if part in self._people else self._loose.get(self._loosened(part), set())
            found |= alike if len(alike) == 1 else set()
        return found
