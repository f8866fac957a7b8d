"""Reads a column of the table of people: who has each value, how else it is written, and whether it is rare."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from datetime import date
from typing import NamedTuple

from trainables.data.chats import Person
from trainables.data.chats.people_table import is_date_column
from trainables.matching.cells import Item, items_of
from trainables.matching.dates import Written, date_of
from trainables.matching.names import is_full_name, name_forms, name_key, short_names
from trainables.matching.rarity import rare_values
from trainables.matching.spelling import letters_of

NAME = "name"
_CLAUSE = 3  # words. A cell of shorter items is a list, and no sentence with a semicolon.


class Cell(NamedTuple):
    value: str
    column: str
    owners: tuple[str, ...]

    def __repr__(self) -> str:  # it reaches tracebacks and logs
        return f"Cell(column={self.column!r})"


class Entry(NamedTuple):
    """A cell, with all by which it is found."""

    cell: Cell
    keys: Sequence[Hashable]  # what it means. Two spellings of a value have the same keys.
    is_rare: bool
    forms: Iterable[str]
    short_names: Sequence[str] = ()
    days: Sequence[date] = ()
    phones: Sequence[str] = ()

    def __repr__(self) -> str:
        return f"Entry({self.cell!r})"


def name_entries(people: Iterable[Person]) -> Iterator[Entry]:
    """Yield everyone's names. A full alias is found as the name of the person who has it."""
    owners: dict[Hashable, dict[str, None]] = defaultdict(dict)  # by key
    entries: dict[tuple[str, str], Entry] = {}  # by a name or an alias, and the name that it stands for
    for person in people:
        name = person.values.get(NAME, person.name)
        # An alias of one word, such as Bob, is many people's, and only a hint.
        for written in filter(None, (name, *filter(is_full_name, person.aliases))):
            pair = written, name or written
            if pair not in entries:
                is_rare = written == pair[1] and is_full_name(written)
                forms = name_forms(written), short_names(written)
                entries[pair] = Entry(Cell(pair[1], NAME, ()), [name_key(written)], is_rare, *forms)
            owners[entries[pair].keys[0]][person.id] = None
    cells: dict[Cell, Cell] = {}  # a name and its alias are one mention where both are found
    for (written, name), entry in entries.items():
        cell = Cell(name, NAME, tuple(owners[entry.keys[0]]))
        # A name stays distinctive though another person has the same alias.
        yield entry._replace(cell=cells.setdefault(cell, cell), keys=entry.keys if written == name else ())


def value_entries(column: str, owners: Mapping[str, list[str]]) -> Iterator[Entry]:
    """Yield a column's values. `owners` has the ids of the people who have each."""
    items, days = _read(column, owners)
    keys = {value: tuple(key for item in own for key in _keys(item, days)) for value, own in items.items()}
    alike: dict[Hashable, list[str]] = defaultdict(list)
    for value, ids in owners.items():
        alike[keys[value]] += ids
    all_owners = {key: tuple(ids) for key, ids in alike.items()}
    rare = _rare(column, owners, items, days)
    for value, own in items.items():
        forms = [value]
        own_days: list[date] = []
        phones: list[str] = []
        for item in own:
            forms += [item.text, *item.forms]
            own_days += days.get(item.text, ())
            phones += item.phones
        cell = Cell(value, column, all_owners[keys[value]])
        yield Entry(cell, keys[value], value in rare, dict.fromkeys(forms), (), own_days, phones)


def _read(column: str, values: Iterable[str]) -> tuple[dict[str, list[Item]], dict[str, list[date]]]:
    """Return the items of each value, and the days that those of them which are dates may mean."""
    holds_dates = is_date_column(column)
    items: dict[str, list[Item]] = {}
    readings: dict[str, list[Written]] = {}
    for value in values:
        if found := date_of(value, holds_dates):
            items[value], readings[value] = [Item(value)], found
            continue
        items[value] = items_of(value, column)
        for item in items[value]:
            if item.text != value and (found := date_of(item.text, holds_dates)):
                readings[item.text] = found
    # 03/09/1987 is one day, if other values show the order.
    orders = [{each.order for each in found} for found in readings.values()]
    shown = {order for possible in orders if len(possible) == 1 for order in possible if order}
    days = {
        text: sorted({each.day for each in found if len(shown) != 1 or each.order in ("", *shown)})
        for text, found in readings.items()
    }
    return items, days


def _keys(item: Item, days: Mapping[str, list[date]]) -> Sequence[Hashable]:
    if known := days.get(item.text) or item.phones:
        return known
    letters = letters_of(item.text)[-1]
    # Signs and points tell short values apart: A+ from A-, and 1.5 from 15.
    return [letters if len(letters) > 3 else item.text.casefold()]


def _rare(
    column: str, owners: Mapping[str, list[str]], items: Mapping[str, list[Item]], days: Mapping[str, object]
) -> set[str]:
    """Return the values that are rare whichever of their items is found."""
    texts = [item.text for value, ids in owners.items() for item in items[value] for _ in ids]
    addresses = {item.text for own in items.values() for item in own if item.is_address}
    rare = rare_values(column, texts, addresses) - days.keys()  # a stranger may well have the same birthday
    found = set()
    for value, own in items.items():
        is_sentence = len(own) > 1 and all(
            len(item.text.split()) >= _CLAUSE and item.text not in days for item in own
        )
        if is_sentence or all(item.text in rare for item in own):
            found.add(value)
    return found
