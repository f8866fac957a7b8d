"""Finds the table's names and private values in a text, however they are written. The rules are ours."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from datetime import date
from functools import cache
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from trainables.data.chats import Person
from trainables.data.chats.people_table import is_date_column
from trainables.matching.dates import date_of, dates_in
from trainables.matching.finding import Finder, Occurrence
from trainables.matching.names import is_full_name, name_forms, split_names
from trainables.matching.phones import national_numbers, numbers_in
from trainables.matching.rarity import rare_values, short_forms
from trainables.matching.spelling import Spelling, letters_of, spellings

Span = tuple[int, int]
_MIN_UNPADDED = 3  # digits
_SURE_DIGITS = 12  # so many in a row are the value, whatever is stuck to them


class Mention(NamedTuple):
    value: str  # as the table has it
    column: str  # "name" for a name
    owners: tuple[str, ...]  # the ids of all who have this value in this column, in any spelling
    span: Span  # in characters of the text

    def __repr__(self) -> str:  # it reaches tracebacks and logs
        return f"Mention(column={self.column!r}, owners={self.owners[:5]}, span={self.span})"


class _Cell(NamedTuple):
    value: str
    column: str
    owners: tuple[str, ...]


class ValueIndex:
    """Looks for everyone's values at once, in a time that hardly grows with the number of people."""

    def __init__(self, people: Iterable[Person]) -> None:
        self._by_form: dict[str, list[_Cell]] = {}  # by each way to write them
        self._by_name: dict[str, list[_Cell]] = {}  # by the letters of each form of a name
        self._by_date: dict[date, list[_Cell]] = {}
        self._by_phone: dict[str, list[_Cell]] = {}
        self._rare: set[str] = set()
        self._shared: set[str] = set()
        columns: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for person in people:
            for column, value in ({"name": person.name} | dict(person.values)).items():
                if value:
                    columns[column][value].append(person.id)
        first_owner: dict[Hashable, str] = {}
        cells = [each for column, owners in columns.items() for each in self._add_column(column, owners)]
        shared = {
            meaning
            for meaning, cell in cells
            if len(cell.owners) > 1 or first_owner.setdefault(meaning, cell.owners[0]) != cell.owners[0]
        }
        self._shared = {cell.value for meaning, cell in cells if meaning in shared}
        self._finder = Finder(self._by_form)

    def _add_column(self, column: str, owners: dict[str, list[str]]) -> Iterator[tuple[Hashable, _Cell]]:
        """Index a column's values, and yield each with its meaning, which two spellings of a value share."""
        is_name = column == "name"
        days = {} if is_name else _days(column, owners)
        phones = {value: _phones(value, column) for value in owners if not is_name and value not in days}
        meanings: dict[str, Hashable] = {}
        alike: dict[Hashable, list[str]] = defaultdict(list)
        for value, ids in owners.items():
            meanings[value] = tuple(days.get(value) or phones.get(value) or [_spelt(value, is_name)])
            alike[meanings[value]] += ids
        all_owners = {meaning: tuple(ids) for meaning, ids in alike.items()}
        for value, meaning in meanings.items():
            cell = _Cell(value, column, all_owners[meaning])
            others = name_forms(value) if is_name else [] if value in days else short_forms(value)
            for form in dict.fromkeys([value, *others]):
                self._by_form.setdefault(form, []).append(cell)
                for letters in letters_of(form) if is_name else ():
                    self._by_name.setdefault(letters, []).append(cell)
            for day in days.get(value, ()):
                self._by_date.setdefault(day, []).append(cell)
            for number in phones.get(value, ()):
                self._by_phone.setdefault(number, []).append(cell)
            yield meaning, cell
        if is_name:
            self._rare.update(filter(is_full_name, owners))
        else:  # a stranger may well have the same birthday
            self._rare |= (
                rare_values(column, [value for value, ids in owners.items() for _ in ids]) - days.keys()
            )

    def is_rare(self, value: str) -> bool:
        """Return whether a value of the table is too long or too rare to turn up by chance."""
        return value in self._rare

    def is_distinctive(self, value: str) -> bool:
        """Return whether a value of the table is rare and has one owner, so that it says whose a text is."""
        return value in self._rare and value not in self._shared

    def find(self, text: str) -> list[Mention]:
        """Return the mentions in the text's order. A name that stands in two fields has one for each."""
        spans: dict[tuple[str, str], tuple[_Cell, set[Span]]] = {}
        for cells, span in self._candidates(text):
            for cell in cells:
                spans.setdefault((cell.value, cell.column), (cell, set()))[1].add(span)
        mentions = [Mention(*cell, span) for cell, places in spans.values() for span in _merged(places)]
        return sorted(mentions, key=lambda mention: (mention.span, mention.column, mention.value))

    def _candidates(self, text: str) -> Iterator[tuple[list[_Cell], Span]]:
        for reading in spellings(text):
            found = [
                each
                for group in self._finder.within(reading).values()
                for each in group
                if self._stands(each, reading)
            ]
            places = _places(text, reading.letters) if found else []
            for each in found:
                yield self._by_form[each.value], (places[each.start][0], places[each.end - 1][1])
        if self._by_name:
            for name, spans in split_names(text):
                for cells in filter(None, map(self._by_name.get, letters_of(name))):
                    yield from ((cells, span) for span in spans)
        if self._by_date:
            yield from ((self._by_date[day], span) for day, span, _ in dates_in(text) if day in self._by_date)
        if self._by_phone:
            yield from (
                (self._by_phone[each], span) for each, span in numbers_in(text) if each in self._by_phone
            )

    def _stands(self, found: Occurrence, text: Spelling) -> bool:
        """Return whether a value's letters are the value, and not a part of a longer word or number."""
        if found.opens and found.closes:
            return True
        if found.closes and found.value.isdigit() and len(found.value) >= _MIN_UNPADDED:
            # A spreadsheet has made 4812 of the table's 004812.
            before = text.letters[max(found.start - _SURE_DIGITS, 0) : found.start]
            zeros = len(before) - len(before.rstrip("0"))
            if zeros and found.start - zeros in text.gaps and found.start not in text.gaps:
                return True
        if found.opens and found.inflected:  # as in the German "Ilka Brandls Konto"
            return " " in found.value and any(cell.column == "name" for cell in self._by_form[found.value])
        return found.end - found.start >= _SURE_DIGITS and sum(map(str.isdigit, found.value)) >= _SURE_DIGITS


def other_forms(value: str, column: str) -> list[str]:
    """Return the ways to write a value that have other letters or digits than it has."""
    if column == "name":
        return name_forms(value)
    return [*short_forms(value), *(zero + number for number in _phones(value, column) for zero in ("", "0"))]


def _spelt(value: str, is_name: bool) -> str:
    """Return what is equal in two spellings of a value."""
    if is_name and "," in value:
        value = " ".join(reversed(value.split(",", 1)))
    letters = letters_of(value)[-1]
    # Signs and points tell short values apart: A+ from A-, and 1.5 from 15.
    return letters if len(letters) > 3 else value.casefold()


def _phones(value: str, column: str) -> list[str]:
    return [number for part in re.split(r"[;,|]", value) for number in national_numbers(part.strip(), column)]


def _days(column: str, values: Iterable[str]) -> dict[str, list[date]]:
    """Return the days that a column's values may mean. 03/09/1987 is one, if other values show the order."""
    holds_dates = is_date_column(column)
    readings = {value: found for value in values if (found := date_of(value, holds_dates))}
    orders = [{each.order for each in found} for found in readings.values()]
    shown = {order for possible in orders if len(possible) == 1 for order in possible if order}
    return {
        value: sorted({each.day for each in found if len(shown) != 1 or each.order in ("", *shown)})
        for value, found in readings.items()
    }


def _merged(spans: set[Span]) -> list[Span]:
    """Join the spans that overlap, as those of one value do when several rules find it."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


@cache
def _letters(character: str) -> str:
    return letters_of(character)[0]


def _places(text: str, letters: str) -> list[Span]:
    """Return the characters of the text that each letter of one of its readings comes from."""
    pieces = list(map(_letters, text))
    own = [(index, index + 1) for index, piece in enumerate(pieces) for _ in piece]
    plain = "".join(pieces)
    if plain == letters:
        return own
    # The reading has decoded escapes or spelt ü as ue. A letter that differs gets all that lies between equal ones.
    places = [(0, len(text))] * len(letters)
    done = after = 0
    for start, source, size in Levenshtein.opcodes(letters, plain, score_hint=16).as_matching_blocks():
        gap = own[after:source] or own[max(after - 1, 0) : after]
        if gap:
            first = gap[0][0] - text.endswith(("\\", "%", "&"), 0, gap[0][0])  # where an escape begins
            places[done:start] = [(first, gap[-1][1])] * (start - done)
        places[start : start + size] = own[source : source + size]
        done, after = start + size, source + size
    return places
