"""Reads the table of people: one a row, with an id, a name and their private values."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from trainables.data.documents import Document, Reading, UnknownLayout, field_name, snake_case
from trainables.data.tables import is_row_numbers, read_rows
from trainables.data.text import as_text, check_encoding
from trainables.data.values import mend_values
from trainables.errors import InputError, listing, shortened, suggest

MAX_PEOPLE = 200_000
ALIASES = "aliases"
_INDEX = re.compile(r"unnamed_0(_\d+)?|index_level_0")  # pandas' names for the row numbers that it once wrote
_DATE_COLUMN = re.compile(
    r"(^|_)(date|dob|born|birthday|birthdate|dateofbirth|expiry|expires|[a-z]*datum)(_|$)"
)
_TOTAL = re.compile(r"(grand )?totals?:?|sum(me)?:?", re.IGNORECASE)


@dataclass(frozen=True)
class Person:
    id: str
    name: str | None = field(repr=False)
    values: Mapping[str, str] = field(repr=False, hash=False)  # by column; with `name` if that is a secret
    aliases: tuple[str, ...] = field(default=(), repr=False)  # their other names


@dataclass
class PeopleTable:
    people: dict[str, Person] = field(repr=False)  # by id
    columns: list[str]  # the private ones, in snake case
    notices: list[str] = field(default_factory=list)


def read_people(
    path: Path, secrets: Sequence[str] = (), encoding: str | None = None, also: Collection[str] = ()
) -> PeopleTable:
    """Read the table. Every column but `id`, `name` and `aliases` is private, unless `secrets` lists some.

    The columns in `also` are private either way, if the table has them.
    """
    reading, columns = _read_cells(path, encoding)
    columns = _without_index(path, columns, reading)
    private = _private_columns(path, columns, secrets)
    private += [column for column in columns if column in also and column not in (*private, "name", ALIASES)]
    mend_values(reading, ["id", "name", *private], pairs=False)
    name_columns = _name_columns(columns)
    if unread := [column for column in columns if column not in ("id", ALIASES, *name_columns, *private)]:
        reading.notices.append(
            f"{path}: these columns are not among the secrets, and are not read: {', '.join(unread)}."
        )
    people: dict[str, Person] = {}
    places: dict[str, str] = {}
    for row in reading.documents:
        id_ = re.sub(r"^(\d+)[.,]0$", r"\1", row.fields.get("id", ""))  # as pandas saves whole numbers
        if _TOTAL.fullmatch(id_) and row is reading.documents[-1]:
            reading.notices.append(f"{row.origin} is a row of totals, and is not read.")
            continue
        if not id_:
            reading.problems.append(f"{row.origin}: no id.")
        elif places.setdefault(id_, row.origin) != row.origin or id_ in people:
            reading.problems.append(
                f"{row.origin}: its id is that of {places[id_]}. Give each person one row."
            )
        name = " ".join(row.fields[column] for column in name_columns if column in row.fields)
        values = {column: _value(row, column, reading) for column in private if column in row.fields}
        aliases = (alias.strip() for alias in row.fields.get(ALIASES, "").split(";"))
        people[id_] = Person(id_, name or None, values, tuple(dict.fromkeys(filter(None, aliases))))
    if reading.problems:
        raise InputError(f"The table of people has problems:\n{listing(reading.problems)}")
    if not any(person.name for person in people.values()):
        reading.notices.append(f"{path} has no names in a column `name`, so nobody is found by name.")
    elif name_columns != ["name"]:
        reading.notices.append(
            f"{path} has no column `name`, so names are read from {' and '.join(name_columns)}."
        )
    if any(
        "@" in id_ or id_ == person.name or id_ in person.values.values() for id_, person in people.items()
    ):
        reading.notices.append(
            f"{path}: some ids are personal values, and ids appear in logs and in the evidence."
        )
    return PeopleTable(people, private, reading.notices)


def is_date_column(column: str) -> bool:
    return bool(_DATE_COLUMN.search(column))


def _without_index(path: Path, columns: list[str], reading: Reading) -> list[str]:
    kept = []
    for column in columns:
        cells = (row.fields[column] for row in reading.documents if column in row.fields)
        if _INDEX.fullmatch(column) and is_row_numbers(list(cells)):
            reading.notices.append(f"{path}: the column {column} counts the rows, so it is not read.")
        elif not column.startswith("unnamed_") or any(column in row.fields for row in reading.documents):
            kept.append(column)
    return kept


def _value(row: Document, column: str, reading: Reading) -> str:
    """Return a private value. A date that was saved as a number would be found in no text."""
    value = row.fields[column]
    if not is_date_column(column):
        return value
    if re.fullmatch(r"\d{5}", value):  # Excel's count of days, or YYMMDD without its leading zero
        cause = "has five digits, as if a spreadsheet had made a number of a date. Save it as YYYY-MM-DD"
        reading.problems.append(f"{row.origin}: {column} {cause}.")
    if re.fullmatch(r"-?\d{4,8}00000", value):  # pandas' `to_json` counts milliseconds
        return str(date(1970, 1, 1) + timedelta(milliseconds=int(value)))
    return value


def _read_cells(path: Path, encoding: str | None) -> tuple[Reading, list[str]]:
    """Return the rows as the documents that `mend_values` takes, and the columns."""
    if not path.is_file():
        raise InputError(
            f"The table of people {path} {'is not a file' if path.exists() else 'does not exist'}."
        )
    if not path.stat().st_size:
        raise InputError(f"{path} is empty.")
    check_encoding(encoding)
    reading = Reading("people", encoding=encoding, key="id")
    columns: dict[str, None] = {}
    try:
        for place, row in read_rows(path, reading):
            cells = _cells(place, row)
            columns |= dict.fromkeys(cells)
            if filled := {column: text for column, text in cells.items() if text}:
                reading.documents.append(Document("", path, filled, place))
            if len(reading.documents) > MAX_PEOPLE:
                raise InputError(f"{path} has more than the limit of {MAX_PEOPLE:,} people.")
    except UnknownLayout:
        raise InputError(
            f"{path} must be a list of objects, one for each person, with the key `id`."
        ) from None
    if not reading.documents and not reading.problems:
        raise InputError(f"{path} holds no people.")
    if reading.documents and "id" not in columns:
        raise InputError(f"{path} has no column `id`. If that column has another name, rename it.")
    return reading, list(columns)


def _cells(place: str, row: Mapping[str, Any], above: str = "") -> dict[str, str]:
    """Return a row's text by column. A nested value is named by its path, and a list is one cell."""
    cells: dict[str, str] = {}
    for position, (header, value) in enumerate(row.items(), 1):
        column = snake_case(f"{above} {header}") or f"unnamed_{position - 1}"  # as for the header `#`
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = {str(number): item for number, item in enumerate(value, 1)}
        if isinstance(value, dict):
            found = _cells(place, value, column)
        else:
            items = value if isinstance(value, list) else [value]
            found = {column: "; ".join(filter(None, map(as_text, items))).removesuffix(" 00:00:00")}
        if twice := cells.keys() & found:
            raise InputError(f"{place}: two columns are both read as '{min(twice)}'. Rename one.")
        cells |= found
    return cells


def _private_columns(path: Path, columns: list[str], secrets: Sequence[str]) -> list[str]:
    others = [column for column in columns if column not in ("id", ALIASES)]
    secrets = [secret for secret in secrets if snake_case(secret) != ALIASES]
    for secret in secrets:
        if columns and snake_case(secret) not in others:
            raise InputError(
                f"secrets: {path} has no column '{shortened(secret)}' that can be a secret. {suggest(secret, others)}"
            )
    private = list(dict.fromkeys(map(snake_case, secrets)))
    # A table of names alone leaves the rest to the details of their rows.
    private = private or [column for column in others if column != "name"] or others
    if columns and not private:
        raise InputError(f"{path} has no column beside `id`. Add `name`, or the private values.")
    return private


def _name_columns(columns: list[str]) -> list[str]:
    """Return the columns that make a person's name."""
    for whole in ("name", "full_name", "fullname"):
        if whole in columns:
            return [whole]
    parts = {field_name(column): column for column in columns}
    return (
        [parts["given_name"], parts["family_name"]] if {"given_name", "family_name"} <= parts.keys() else []
    )
