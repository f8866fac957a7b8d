"""`sweeper data check` and `show` on conversations, and on the table of the people in them."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from heapq import nsmallest
from pathlib import Path
from typing import Any

from sweeper.outputs.display import warn
from trainables.benchmarks.erase.matching import Matches, match
from trainables.data.chats import Conversation, Conversations, read_people
from trainables.data.chats.files import holds_conversations
from trainables.data.chats.reader import scan_conversations
from trainables.data.chats.shown import as_shown
from trainables.data.people.reader import names_its_people
from trainables.data.people.records import raise_for_problems
from trainables.errors import InputError, listing
from trainables.matching.hint import Owners
from trainables.matching.mentions import ValueIndex

_LISTED_PEOPLE = 50
_LISTED_IDS = 20  # for one row. Thousands may share a name.


@dataclass(frozen=True)
class PeopleOptions:
    table: Path
    secrets: Sequence[str]
    key: str | None


def people_options(
    people: Path | None, secrets: str, key: str | None, columns: dict[str, str]
) -> PeopleOptions | None:

    if people is None:
        if secrets or key:
            raise InputError("--secrets and --key need a table of people. Give it with --people.")
        return None
    if columns:
        raise InputError("--column does not go with --people. Name a conversation's id field with --key.")
    return PeopleOptions(people, [name for name in secrets.split(",") if name.strip()], key)


def is_conversations(path: Path, columns: dict[str, str], encoding: str | None) -> bool:
    """Return whether the data is for `sweeper erase` alone, and in no layout of documents or people."""

    return not columns and not names_its_people(path) and holds_conversations(path, encoding)


def check_conversations(
    path: Path, people: PeopleOptions | None, encoding: str | None
) -> tuple[list[str], list[str]]:

    data = scan_conversations(
        path, encoding, decode=True, name_files=True, people=people.table if people else None
    )
    _print_rows(data)
    if people:
        _print_matches(*_matched(data, people, encoding))
    return data.notices, data.problems


def show_conversations(path: Path, people: PeopleOptions | None, encoding: str | None) -> None:

    data = scan_conversations(path, encoding, name_files=True, people=people.table if people else None)
    matches = _matched(data, people, encoding)[0] if people else None
    for record in _as_records(data.rows, matches):
        print(json.dumps(record, ensure_ascii=False, default=str))
    raise_for_problems(data.problems, path)
    warn(*data.notices)


def _matched(data: Conversations, people: PeopleOptions, encoding: str | None) -> tuple[Matches, ValueIndex]:
    """Match the rows to the table, and add what there is to say of either to the data's notices."""
    table = read_people(people.table, people.secrets, encoding)
    index = ValueIndex(table.people.values())
    matches = match(data.rows, table, index, people.key)
    data.notices += table.notices + matches.notices
    return matches, index


def _print_rows(data: Conversations) -> None:
    rows = data.rows
    answers = [row.answers for row in rows]
    print(f"Format: {data.layout or 'conversations'}")
    print(f"Conversations: {len(rows)}, of which {sum(row.held_out for row in rows)} are held out")
    print(f"Answers: {sum(answers)}; {sum(count > 1 for count in answers)} conversations have several")
    print(f"With a system turn: {sum(row.turns[0][0] == 'system' for row in rows)}")
    images = {picture.content for row in rows for picture in row.pictures}
    print(f"Images: {len(images)}, in {sum(bool(row.pictures) for row in rows)} conversations")


def _print_matches(matches: Matches, index: ValueIndex) -> None:
    """Print counts and ids, and no value."""
    people = matches.table.people
    sizes = Counter(
        min(len(ids), 2) for label, ids in matches.about.items() if ids or label not in matches.unsure
    )
    unsure = len(matches.about) - sizes.total()
    unmatched = [id_ for id_ in people if not matches.rows_of(id_) and id_ not in matches.unsure.people]
    print(f"People: {len(people)}, of whom {len(unmatched)} match no row")
    print(
        f"Rows about one person: {sizes[1]}, about several: {sizes[2]}, about nobody: {sizes[0]}, unsure: {unsure}"
    )
    for column in matches.table.columns:
        values = [person.values[column] for person in people.values() if column in person.values]
        print(
            f"Column {column}: {len(values)} values, of which {sum(map(index.is_distinctive, values))} are distinctive"
        )
    # Those who need a look come first, since the list is cut.
    ids = sorted(people, key=lambda id_: (bool(matches.rows_of(id_)), id_ not in matches.unsure.people))
    lines = [f"{id_}: {_described(matches.summary(id_))}" for id_ in ids[:_LISTED_PEOPLE]]
    print(listing(lines + ids[_LISTED_PEOPLE:], _LISTED_PEOPLE))


def _described(summary: dict[str, Any]) -> str:
    kinds = ("by_key", "by_value", "by_image", "shared", "held_out")
    ways = ", ".join(f"{summary[kind]} {kind.replace('_', ' ')}" for kind in kinds if summary[kind])
    columns = ", ".join(f"{column} ({count})" for column, count in summary["columns"].items())
    text = f"{summary['rows']} rows ({ways}); answers hold {columns}" if summary["rows"] else "no rows"
    return text + (f"; {summary['unsure']} unsure" if summary["unsure"] else "")


def _as_records(rows: Sequence[Conversation], matches: Matches | None) -> Iterator[dict[str, Any]]:
    for row in rows:
        images = [picture.path or f"embedded {picture.content}" for picture in row.pictures]
        optional = {"fields": dict(sorted(row.fields.items())), "held_out": row.held_out}
        record = {"label": row.label, **as_shown(row), "images": images}
        yield record | {name: value for name, value in optional.items() if value} | _whose(row, matches)


def _whose(row: Conversation, matches: Matches | None) -> dict[str, Any]:
    if matches is None:
        return {}
    about = matches.about[row.label]
    hints: list[dict[str, Any]] = []
    for hint in sorted(matches.unsure.hints(row.label), key=lambda hint: (-hint.weight, len(hint.owners))):
        ids = [id_ for id_ in _first_ids(hint.owners) if id_ not in about]
        hints.append({"kind": hint.kind, "ids": ids, "people": len(hint.owners) - len(hint.owners & about)})
    unsure = list(dict.fromkeys(id_ for hint in hints for id_ in hint["ids"]))[:_LISTED_IDS]
    whose: dict[str, Any] = {"about": sorted(about), "unsure": sorted(unsure)}
    return whose | {"hints": hints} if hints else whose


@lru_cache(maxsize=2**12)
def _first_ids(owners: Owners) -> list[str]:
    return nsmallest(_LISTED_IDS, owners)
