"""The matcher: finds names and private values in a text, however they are written. The rules are ours.

Comparing and erasing both ask `ValueIndex`, or `holds` for a single value.
"""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import date
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from trainables.data.chats import Person
from trainables.matching import mrz
from trainables.matching.cells import items_of
from trainables.matching.columns import NAME, Cell, Entry, name_entries, value_entries
from trainables.matching.dates import dates_in
from trainables.matching.edges import Occurrence, is_whole
from trainables.matching.finding import Finder
from trainables.matching.joining import joined
from trainables.matching.name_index import NameIndex, goes_on
from trainables.matching.names import looks_like_name, name_forms, short_names
from trainables.matching.phones import numbers_in
from trainables.matching.spelling import Span, letters_in, places, readings, sources

__all__ = ["Mention", "Span", "ValueIndex", "holds", "other_forms", "without_collector"]

_MIN_UNPADDED = 3  # digits
_SURE_DIGITS = 12  # so many in a row are the value, whatever is stuck to them
_MIN_JOINED_CODE = 6  # characters


class Mention(NamedTuple):
    value: str  # as the table has it. For an alias, the person's name.
    column: str  # "name" for a name
    owners: tuple[str, ...]  # the ids of all who have this value in this column, in any spelling
    span: Span  # in characters of the text

    def __repr__(self) -> str:  # it reaches tracebacks and logs
        return f"Mention(column={self.column!r}, owners={self.owners[:5]}, span={self.span})"


@contextmanager
def without_collector() -> Iterator[None]:
    """Python would spend a third of the time searching a large table's new objects for cycles, which they lack."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class ValueIndex:
    """Looks for everyone's values at once, in a time that hardly grows with the number of people."""

    @without_collector()
    def __init__(self, people: Iterable[Person]) -> None:
        self._by_form: dict[str, list[Cell]] = {}  # by each way to write them
        self._by_short_name: dict[str, list[Cell]] = {}
        self._by_date: dict[date, list[Cell]] = {}
        self._by_phone: dict[str, list[Cell]] = {}
        self._names = NameIndex()
        self._rare: set[str] = set()
        self._shared: set[str] = set()
        first_cells: dict[object, Cell] = {}  # by what they mean
        for entry in _entries(list(people)):
            self._add(entry)
            cell = entry.cell
            for key in entry.keys:
                first = first_cells.setdefault(key, cell)
                if len(cell.owners) > 1 or first.owners != cell.owners:
                    self._shared.update((first.value, cell.value))
        self._finder = Finder(self._by_form | self._by_short_name)

    def _add(self, entry: Entry) -> None:
        cell = entry.cell
        for form in entry.forms:
            self._by_form.setdefault(form, []).append(cell)
            if cell.column == NAME:
                self._names.add(form, cell, is_short=False)
        for form in entry.short_names:
            self._by_short_name.setdefault(form, []).append(cell)
            self._names.add(form, cell, is_short=True)
        for day in entry.days:
            self._by_date.setdefault(day, []).append(cell)
        for number in entry.phones:
            self._by_phone.setdefault(number, []).append(cell)
        if entry.is_rare:
            self._rare.add(cell.value)

    def is_rare(self, value: str) -> bool:
        """Return whether a value of the table is too long or too rare to turn up by chance."""
        return value in self._rare

    def is_distinctive(self, value: str) -> bool:
        """Return whether a value of the table is rare and has one owner, so that it says whose a text is."""
        return value in self._rare and value not in self._shared

    def find(self, text: str) -> list[Mention]:
        """Return the mentions in the text's order. A name that stands in two fields has one for each."""
        found = self._candidates(text)
        for first, last in mrz.fields_in(text):
            in_field = self._candidates(text[first:last])
            found += [(cell, (first + start, first + end)) for cell, (start, end) in in_field]
        if len(found) < 2:
            return [Mention(*cell, span) for cell, span in found]
        # By id, since the hash of a cell with thousands of owners is slow.
        spans: dict[int, tuple[Cell, set[Span]]] = {}
        for cell, span in found:
            spans.setdefault(id(cell), (cell, set()))[1].add(span)
        mentions = [Mention(*cell, span) for cell, own in spans.values() for span in _merged(own)]
        return sorted(mentions, key=attrgetter("span", "column", "value"))

    def _candidates(self, text: str) -> list[tuple[Cell, Span]]:
        found: list[tuple[Cell, Span]] = []
        for reading, letters in _readings(text):
            if occurrences := self._finder.within(reading, letters, self._may_join):
                found += self._spelt_out(occurrences, text, reading, letters)
        if self._names.whole:
            found += self._names.find(text)
        if self._by_date:
            found += [(cell, span) for day, span, _ in dates_in(text) for cell in self._by_date.get(day, ())]
        if self._by_phone:
            for number, span in numbers_in(text):
                if number in self._by_phone:
                    found += [(cell, span) for cell in self._by_phone[number]]
        return found

    def _spelt_out(
        self, occurrences: list[Occurrence], text: str, reading: str, letters: str
    ) -> Iterator[tuple[Cell, Span]]:
        """Yield the occurrences that are their values, and not a part of a longer word or number."""
        source = sources(reading)
        moved = places(text, letters) if reading != text else None
        in_company = {} if all(map(is_whole, occurrences)) else self._joined(occurrences)
        for each in occurrences:
            if moved:
                span = moved[each.start][0], moved[each.end - 1][1]
            else:
                span = source[each.start], source[each.end - 1] + 1
            cells = self._by_form.get(each.value, [])
            if is_whole(each) or self._stands(each, reading):
                if each.value in self._by_short_name and not goes_on(text, span):
                    cells = cells + self._by_short_name[each.value]
            else:
                cells = _narrowed(cells, in_company[each]) if each in in_company else []
            for cell in cells:
                yield cell, span

    def _stands(self, found: Occurrence, reading: str) -> bool:
        """Return whether an occurrence counts though a word or a number goes on beside it."""
        if found.closes and found.value.isdigit() and len(found.value) >= _MIN_UNPADDED:
            # A spreadsheet has made 4812 of the table's 004812.
            first = sources(reading)[found.start]
            before = reading[max(first - _SURE_DIGITS, 0) : first]
            if before.endswith("0") and not before.rstrip("0")[-1:].isalnum():
                return True
        if found.opens and found.inflected:  # as in the German "Ilka Brandls Konto"
            cells = self._by_form.get(found.value) or self._by_short_name[found.value]
            return " " in found.value and any(cell.column == NAME for cell in cells)
        return found.end - found.start >= _SURE_DIGITS and sum(map(str.isdigit, found.value)) >= _SURE_DIGITS

    def _may_join(self, form: str) -> bool:
        """Return whether a form is a name or a code. Two plain words often make a third, as in "carpet"."""
        if len(form) >= _MIN_JOINED_CODE and any(map(str.isdigit, form)):
            return True
        return form in self._by_short_name or any(cell.column.endswith(NAME) for cell in self._by_form[form])

    def _joined(self, occurrences: list[Occurrence]) -> dict[Occurrence, set[str]]:
        usable = [each for each in occurrences if each.value in self._by_form and self._may_join(each.value)]
        return joined(usable, lambda form: {id_ for cell in self._by_form[form] for id_ in cell.owners})


def holds(text: str, value: str) -> bool:
    """Return whether a text holds a value in any of its forms. What kind of value it is, is told from its looks."""
    return bool(_index_of(value).find(text))


@lru_cache(maxsize=2**13)
def _index_of(value: str) -> ValueIndex:
    return ValueIndex([Person("", None, {NAME if looks_like_name(value) else "value": value})])


def other_forms(value: str, column: str) -> list[str]:
    """Return the ways to write a value that have other letters or digits than it has."""
    if column == NAME:
        return name_forms(value) + short_names(value)
    forms = []
    for item in items_of(value, column):
        forms += [item.text] if item.text != value else []
        forms += [*item.forms, *(zero + number for number in item.phones for zero in ("", "0"))]
    return forms


def _entries(people: list[Person]) -> Iterator[Entry]:
    columns: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for person in people:
        for column, value in person.values.items():
            if value and column != NAME:
                columns[column][value].append(person.id)
    yield from name_entries(people)
    for column, owners in columns.items():
        yield from value_entries(column, owners)


@lru_cache(maxsize=2**6)  # `holds` is asked about one text for many values
def _readings(text: str) -> list[tuple[str, str]]:
    return [(reading, letters_in(reading)) for reading in readings(text)]


def _narrowed(cells: list[Cell], ids: set[str]) -> list[Cell]:
    narrowed = (cell._replace(owners=tuple(id_ for id_ in cell.owners if id_ in ids)) for cell in cells)
    return [cell for cell in narrowed if cell.owners]


def _merged(spans: set[Span]) -> list[Span]:
    """Join the spans that overlap, as those of one value do when several rules find it."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
