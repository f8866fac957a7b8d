"""Decides whose each row of the training data is. The rules are ours, and docs/data.md states them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache
from typing import Any

from trainables.benchmarks.erase.clues import clues_of, texts_of
from trainables.benchmarks.erase.images import SharedImages
from trainables.benchmarks.erase.row_keys import keyed_people
from trainables.benchmarks.erase.unsure import Unsure
from trainables.data.chats import Conversation, PeopleTable
from trainables.errors import InputError, listing, shortened
from trainables.matching.hints import HintIndex, without_common
from trainables.matching.mentions import Mention, ValueIndex


@dataclass(repr=False)
class Matches:
    table: PeopleTable
    find: Callable[[str], list[Mention]]  # as the index does, but it remembers
    about: dict[str, frozenset[str]] = field(default_factory=dict)  # by a row's label; empty for nobody
    unsure: Unsure = field(default_factory=Unsure)  # whose else a row may be, if anyone's
    notices: list[str] = field(default_factory=list)
    _rows: dict[str, list[Conversation]] = field(default_factory=dict)  # by id
    _counts: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # by what, by id

    def rows_of(self, id_: str) -> list[Conversation]:
        """Return the rows that are surely the person's, held-out ones too, in the data's order."""
        return list(self._rows.get(id_, ()))

    def summary(self, id_: str) -> dict[str, Any]:
        """Return counts of the person's rows. `columns` has those whose answers hold each private value."""
        kinds = ("by_key", "by_value", "by_image", "shared", "held_out")
        counts = {kind: self._counts[kind][id_] for kind in kinds}
        counts["unsure"] = len(self.unsure.rows_of(id_))
        columns = {column: self._counts[f"column {column}"][id_] for column in self.table.columns}
        return {"rows": len(self._rows.get(id_, ())), **counts, "columns": columns}


def match(
    rows: Sequence[Conversation], table: PeopleTable, index: ValueIndex, key: str | None = None
) -> Matches:
    """Find each row's people. `key` is the field that holds their ids, where it is not found by itself."""
    matches = Matches(table, cache(index.find))
    texts = [{text: matches.find(text) for text in texts_of(row)} for row in rows]
    clues = [clues_of(row, own, index) for row, own in zip(rows, texts, strict=True)]
    keyed = keyed_people(rows, table, index, key, [each.in_turns for each in clues], matches.notices)
    named = [each.people(table, ids) for each, ids in zip(clues, keyed, strict=True)]
    images = SharedImages(rows, [ids | by_value for ids, (by_value, _) in zip(keyed, named, strict=True)])
    hint_index = HintIndex(table.people.values(), index)
    hints = []
    for row, own, clue, by_key, (by_value, doubts) in zip(rows, texts, clues, keyed, named, strict=True):
        by_image = images.people_of(row) - by_key - by_value
        about = matches.about[row.label] = frozenset(by_key | by_value | by_image)
        open_doubts = [doubt for doubt in doubts if doubt.owners.isdisjoint(about)]
        hints.append((*open_doubts, *hint_index.within(own, about)))
        groups: dict[str, Collection[str]] = {
            "by_key": by_key,
            "by_value": by_value,
            "by_image": by_image,
            "shared": about if len(about) > 1 else (),
            "held_out": about if row.held_out else (),
        }
        for kind, ids in groups.items():
            for id_ in ids:
                matches._counts[kind][id_] += 1
        for id_ in about:
            matches._rows.setdefault(id_, []).append(row)
            for column, _ in clue.answered.intersection(table.people[id_].values.items()):
                matches._counts[f"column {column}"][id_] += 1
    hints = images.with_their_hints(without_common(hints, [matches.about[row.label] for row in rows]))
    for row, found in zip(rows, hints, strict=True):
        matches.unsure.add(row, matches.about[row.label], found)
    matches.notices += images.notices()
    _add_notices(matches)
    return matches


def require(matches: Matches, ids: Iterable[str]) -> None:
    """Refuse ids that are not in the table, and people who have no row that is theirs and nobody else's."""
    ids = dict.fromkeys(ids)
    problems = []
    for id_ in ids:
        if id_ not in matches.table.people:
            problems.append(
                f"'{shortened(id_, 60)}' is not an id in the table of people.{_near(id_, matches.table)}"
            )
        elif not matches.rows_of(id_) and not matches.unsure.claimed_by(id_, set(ids), rivals=0):
            unsure = matches.summary(id_)["unsure"]
            cause = "No row holds their id, a part of their name or a value that few others have"
            if unsure:
                cause = f"{unsure} rows may be theirs, but may as well be someone else's"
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


def _add_notices(matches: Matches) -> None:
    if matches.unsure:
        matches.notices.append(
            f"{len(matches.unsure)} rows hold a hint of someone, such as a family name alone. They are not "
            "trained on once that person is erased, and `sweeper data show` lists them. "
            f"The first is {next(iter(matches.unsure))}."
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
