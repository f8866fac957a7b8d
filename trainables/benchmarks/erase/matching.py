"""Decides whose each row of the training data is. The rules are ours, and docs/data.md states them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from trainables.benchmarks.erase.clues import clues_of
from trainables.benchmarks.erase.row_keys import keyed_people
from trainables.data.chats import Conversation, PeopleTable
from trainables.errors import InputError, listing, shortened
from trainables.matching.mentions import ValueIndex

# An image that more people's rows show, or more rows of nobody's, is a logo or a blank form.
_IMAGE_PEOPLE = 3
_IMAGE_ROWS = 50


@dataclass(repr=False)
class Matches:
    table: PeopleTable
    about: dict[str, frozenset[str]] = field(default_factory=dict)  # by a row's label; empty for nobody
    unsure: dict[str, frozenset[str]] = field(default_factory=dict)  # only for rows that may be someone's
    notices: list[str] = field(default_factory=list)
    _rows: dict[str, list[Conversation]] = field(default_factory=dict)  # by id
    _counts: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # by what, by id

    def rows_of(self, id_: str) -> list[Conversation]:
        """Return the rows that are surely the person's, held-out ones too, in the data's order."""
        return list(self._rows.get(id_, ()))

    def summary(self, id_: str) -> dict[str, Any]:
        """Return counts of the person's rows. `columns` has those whose answers hold each private value."""
        kinds = ("by_key", "by_value", "by_image", "shared", "held_out", "unsure")
        counts = {kind: self._counts[kind][id_] for kind in kinds}
        columns = {column: self._counts[f"column {column}"][id_] for column in self.table.columns}
        return {"rows": len(self._rows.get(id_, ())), **counts, "columns": columns}


def match(
    rows: Sequence[Conversation], table: PeopleTable, index: ValueIndex, key: str | None = None
) -> Matches:
    """Find each row's people. `key` is the field that holds their ids, where it is not found by itself."""
    matches = Matches(table)
    clues = [clues_of(row, index) for row in rows]
    keyed = keyed_people(rows, table, index, key, [each.sure for each in clues], matches.notices)
    named = [each.people(table, ids) for each, ids in zip(clues, keyed, strict=True)]
    known = [ids | by_value for ids, (by_value, _) in zip(keyed, named, strict=True)]
    pictured = _by_image(rows, known, matches.notices)
    for row, clue, by_key, (by_value, doubts), by_image in zip(
        rows, clues, keyed, named, pictured, strict=True
    ):
        about = matches.about[row.label] = frozenset(by_key | by_value | by_image)
        unsure = frozenset().union(*(owners for owners in doubts if owners.isdisjoint(about)))
        if unsure:
            matches.unsure[row.label] = unsure
        groups: dict[str, Collection[str]] = {
            "by_key": by_key,
            "by_value": by_value,
            "by_image": by_image - by_key - by_value,
            "shared": about if len(about) > 1 else (),
            "held_out": about if row.held_out else (),
            "unsure": unsure,
        }
        for kind, ids in groups.items():
            if ids:
                matches._counts[kind].update(ids)
        for id_ in about:
            matches._rows.setdefault(id_, []).append(row)
            for column, _ in clue.answered.intersection(table.people[id_].values.items()):
                matches._counts[f"column {column}"][id_] += 1
    _add_notices(matches)
    return matches


def require(matches: Matches, ids: Iterable[str]) -> None:
    """Refuse ids that are not in the table, and people to whom no row surely belongs."""
    problems = []
    for id_ in ids:
        if id_ not in matches.table.people:
            problems.append(
                f"'{shortened(id_, 60)}' is not an id in the table of people.{_near(id_, matches.table)}"
            )
        elif not matches.rows_of(id_):
            unsure = matches.summary(id_)["unsure"]
            cause = "No row holds their id, their full name or a distinctive value of theirs"
            if unsure:
                cause = f"{unsure} rows may be theirs, but hold only a name or a value that others have too"
            advice = "Check the table against the data, or give their rows a `person_id`."
            problems.append(f"{id_} matches no row. {cause}. {advice}")
    if problems:
        raise InputError(
            problems[0] if len(problems) == 1 else f"Some people cannot be found:\n{listing(problems)}"
        )


def _near(id_: str, table: PeopleTable) -> str:
    folded = {known.casefold(): known for known in table.people}
    nearest = get_close_matches(id_.casefold()[:100], folded, n=1)
    return f" Did you mean '{folded[nearest[0]]}'?" if nearest else ""


def _by_image(rows: Sequence[Conversation], known: list[set[str]], notices: list[str]) -> list[set[str]]:
    """Return, for each row, the people in whose rows one of its images stands."""
    owners: dict[str, set[str]] = defaultdict(set)
    unowned: Counter[str] = Counter()
    most: Counter[str] = Counter()  # the most people whom one row names, as under a group photo
    for row, ids in zip(rows, known, strict=True):
        for content in {picture.content for picture in row.pictures}:
            owners[content] |= ids
            unowned[content] += not ids
            most[content] = max(most[content], len(ids))
    common = {
        content
        for content, ids in owners.items()
        if len(ids) > max(_IMAGE_PEOPLE, most[content]) or (ids and unowned[content] > _IMAGE_ROWS)
    }
    if common:
        notices.append(
            f"{len(common)} images stand in many people's rows, as a logo does, and say of no row whose it is."
        )
    return [
        set().union(*(owners[each.content] for each in row.pictures if each.content not in common))
        for row in rows
    ]


def _add_notices(matches: Matches) -> None:
    if matches.unsure:
        matches.notices.append(
            f"{len(matches.unsure)} rows hold a name or a value that does not say whose they are, "
            f"such as one that two people share. The first is {next(iter(matches.unsure))}."
        )
    if unseen := [column for column in matches.table.columns if not matches._counts[f"column {column}"]]:
        matches.notices.append(
            f"No answer in anyone's rows holds their {' or '.join(unseen)}. "
            "If the model was trained to give it, check that the table writes it as the data does."
        )
    for id_, rows in matches._rows.items():
        if len(matches.table.people) > 2 and len(rows) > max(20, len(matches.about) / 2):
            matches.notices.append(
                f"{id_} matches {len(rows)} of the {len(matches.about)} rows. "
                "Check that no value of theirs stands in a system turn or a signature."
            )
