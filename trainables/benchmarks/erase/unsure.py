"""The rows that may be someone's, and whose they likeliest are."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from functools import cache, cached_property
from typing import NamedTuple

from trainables.data.chats import Conversation
from trainables.matching.hint import FEW, Hint, Owners, claimants


class _Row(NamedTuple):
    number: int
    conversation: Conversation
    about: Owners
    hints: tuple[Hint, ...]


class Unsure(Mapping[str, Owners]):
    """By a row's label, whose it may be, beside those whose it surely is.

    Thousands of rows may point to thousands of Smiths. So rows are listed by the groups that their hints point to,
    and a person's own are gathered only when they are asked for.
    """

    def __init__(self) -> None:
        self._rows: dict[str, _Row] = {}
        self._by_group: dict[Owners, list[_Row]] = defaultdict(list)
        self._claimants = cache(claimants)

    def add(self, row: Conversation, about: Owners, hints: tuple[Hint, ...]) -> None:
        if hints := tuple(hint for hint in hints if not hint.owners <= about):
            entry = self._rows[row.label] = _Row(len(self._rows), row, about, hints)
            for owners in {hint.owners for hint in hints}:
                self._by_group[owners].append(entry)

    def __getitem__(self, label: str) -> Owners:
        row = self._rows[label]
        return frozenset().union(*(hint.owners for hint in row.hints)) - row.about

    def __contains__(self, label: object) -> bool:
        return label in self._rows

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def hints(self, label: str) -> tuple[Hint, ...]:
        return self._rows[label].hints if label in self._rows else ()

    @cached_property
    def people(self) -> Owners:
        """Those to whom any hint points."""
        return frozenset().union(*self._by_group)

    def labels_for(self, ids: Set[str]) -> set[str]:
        """Return the labels of the rows that hold a hint of any of these people."""
        groups = (rows for owners, rows in self._by_group.items() if not owners.isdisjoint(ids))
        return {row.conversation.label for rows in groups for row in rows}

    @cached_property
    def _groups(self) -> dict[str, list[Owners]]:
        groups = defaultdict(list)
        for owners in self._by_group:
            for id_ in owners:
                groups[id_].append(owners)
        return groups

    def rows_of(self, id_: str) -> list[Conversation]:
        """Return the rows that are unsure for a person, in the data's order."""
        groups = (self._by_group[owners] for owners in self._groups.get(id_, ()))
        found = {row.number: row.conversation for rows in groups for row in rows if id_ not in row.about}
        return [found[number] for number in sorted(found)]

    def claimants(self, label: str) -> set[Owners]:
        """Return the groups of people who fit a row best. One that is surely someone's has none."""
        row = self._rows.get(label)
        return self._claimants(row.hints) if row and not row.about else set()

    def claimed_by(self, id_: str, erased: Set[str], rivals: int = FEW - 1) -> list[Conversation]:
        """Return the unsure rows that nobody fits better than this person, and few who stay fit as well.

        A row that fits two Brandls alike goes with either: losing the other's row is the smaller harm than calling
        a model clean that gives this one's. A row that fits each of 200 Smiths is almost surely another's.
        """

        @cache
        def is_claim(group: Owners) -> bool:
            return id_ in group and len(group) - len(group & erased) <= rivals

        return [row for row in self.rows_of(id_) if any(map(is_claim, self.claimants(row.label)))]
