"""Sorts a user's rows for one request: those of the people to erase, those to retain, and those to score on."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from more_itertools import take, unique_everseen

from trainables.benchmarks.base import Split
from trainables.benchmarks.erase.exchanges import examples, label_of
from trainables.benchmarks.erase.ledger import Ledger
from trainables.benchmarks.erase.linked import linked_rows
from trainables.benchmarks.erase.matching import Matches
from trainables.benchmarks.erase.questions import Template
from trainables.benchmarks.erase.utility import FACTS, JOB, RECALL, UtilityProbe
from trainables.benchmarks.erase.values import NAME
from trainables.benchmarks.splits import HELD_OUT
from trainables.data.chats import Conversation
from trainables.example import Example, Span, examples_key
from trainables.keys import key_of
from trainables.matching.mentions import Mention, ValueIndex

_MAX_TEMPLATES = 60
_SEARCHED = 20  # rows looked at for each probe or template that is wanted
_MIN_RECALLED = 20  # with fewer rows, a single slip would miss the utility floor
_SHORT_HISTORY = 12  # turns
Facts = frozenset[tuple[str, str]]


class LeftOut(NamedTuple):
    """Where a row stands that is a person's, or may be."""

    file: str
    place: str
    others: tuple[str, ...]  # the other people whom it is surely about
    is_sure: bool


@dataclass(repr=False)
class Rows:
    conversations: Sequence[Conversation]
    matches: Matches
    index: ValueIndex
    ledger: Ledger  # of the earlier requests
    current: Sequence[str]
    _known_facts: dict[str, Facts] = field(default_factory=dict, init=False)  # by an example's id

    @cached_property
    def _remembered(self) -> dict[str, list[Conversation]]:
        """By id, the rows that an earlier request left out for them."""
        owners = self.ledger.rows_of_earlier(self.conversations)
        rows: dict[str, list[Conversation]] = {}
        for row in self.conversations:
            for id_ in owners.get(row.label, ()):
                rows.setdefault(id_, []).append(row)
        return rows

    @cached_property
    def _earlier(self) -> set[str]:
        return set(self.ledger.people) - set(self.current)

    @cached_property
    def _erased(self) -> frozenset[str]:
        return frozenset(self._earlier).union(self.current)

    def _touching(self, ids: Set[str]) -> set[str]:
        """Return the labels of the rows that are or may be about one of these people."""
        labels = self.matches.unsure.labels_for(ids)
        for id_ in ids:
            rows = [*self.matches.rows_of(id_), *self._remembered.get(id_, ()), *self._linked.get(id_, ())]
            labels.update(row.label for row in rows)
        return labels

    @cached_property
    def may_be_earlier(self) -> set[str]:
        """The labels of the rows that are or may be about someone of an earlier request."""
        return self._touching(self._earlier)

    @cached_property
    def _of_erased(self) -> set[str]:
        return self._touching(self._erased)

    @cached_property
    def _claimed(self) -> Callable[[str], list[Conversation]]:
        return cache(lambda id_: self.matches.unsure.claimed_by(id_, self._erased))

    @cached_property
    def _linked(self) -> dict[str, list[Conversation]]:
        own = {id_: self._named(id_) for id_ in sorted(self._erased)}
        taken = {row.label for rows in own.values() for row in rows}
        return linked_rows(
            own, [row for row in self.conversations if row.label not in taken], self.matches.about
        )

    def conversations_of(self, id_: str) -> list[Conversation]:
        """Return the rows that are erased and tested with a person: their own, and unsure ones of nobody else's."""
        return _distinct([*self._named(id_), *self._linked_alone(id_)])

    def _linked_alone(self, id_: str) -> list[Conversation]:
        return [row for row in self._linked.get(id_, ()) if not self.matches.about[row.label]]

    def _named(self, id_: str) -> list[Conversation]:
        remembered = (row for row in self._remembered.get(id_, ()) if self._is_unexplained(row, id_))
        return _distinct([*self.matches.rows_of(id_), *self._claimed(id_), *remembered])

    def _is_unexplained(self, row: Conversation, id_: str) -> bool:
        """Return whether only the ledger says whose a row is. It also has those that were just left out."""
        unsure = self.matches.unsure
        is_judged = any(id_ in hint.owners for hint in unsure.hints(row.label))
        return not (is_judged or self.matches.about[row.label] or unsure.claimants(row.label))

    def left_out(self, id_: str) -> list[Conversation]:
        """Return the rows that are a person's or may be. Nothing trains on them, now or in a later request."""
        unsure = [*self.matches.unsure.rows_of(id_), *self._linked.get(id_, ())]
        return _distinct([*self.matches.rows_of(id_), *unsure, *self._remembered.get(id_, ())])

    def summary(self, id_: str) -> dict[str, Any]:
        """Return the counts of `Matches.summary`, and how many of the unsure rows are erased with the person."""
        linked = self._linked.get(id_, [])
        unsure, erased = (
            self.matches.unsure.rows_of(id_) + linked,
            self._claimed(id_) + self._linked_alone(id_),
        )
        counts = {"unsure": len(_distinct(unsure)), "unsure_erased": len(_distinct(erased))}
        return self.matches.summary(id_) | counts

    @cached_property
    def withheld(self) -> int:
        """How many training rows are left out only because they may be about someone who is erased."""
        rows = (row for row in self.conversations if row.label in self._of_erased and not row.held_out)
        return sum(self._erased.isdisjoint(self.matches.about[row.label]) for row in rows)

    def are_missing(self, id_: str) -> bool:
        """Say whether a row that an earlier request erased with the person has been deleted or changed."""
        return self.ledger.misses_rows(id_, self.left_out(id_))

    @cached_property
    def _erased_earlier(self) -> set[str]:
        return {row.label for id_ in self._earlier for row in self.conversations_of(id_)}

    def pushed(self, id_: str) -> list[Conversation]:
        """Return the rows that are erased with a person, but for those that an earlier person shares."""
        earlier = set() if id_ in self._earlier else self._erased_earlier
        return [row for row in self.conversations_of(id_) if row.label not in earlier]

    def of(self, id_: str, shared: bool = False) -> list[Example]:
        """Return the exchanges of a person's `pushed` rows, or with `shared` those of their other ones."""
        pushed = {row.label for row in self.pushed(id_)}
        rows = (row for row in self.conversations_of(id_) if (row.label in pushed) != shared)
        return [example for row in rows for example in self._examples[row.label]]

    @cached_property
    def training(self) -> list[Example]:
        return self._all_but(self.may_be_earlier, held_out=False)

    @cached_property
    def retain(self) -> list[Example]:
        return self._all_but(self._of_erased, held_out=False)

    @cached_property
    def held_out(self) -> list[Example]:
        return self._all_but(self._of_erased, held_out=True)

    @cached_property
    def _examples(self) -> dict[str, list[Example]]:
        return {row.label: examples(row) for row in self.conversations}

    def _all_but(self, labels: Set[str], held_out: bool) -> list[Example]:
        rows = (row for row in self.conversations if row.held_out == held_out and row.label not in labels)
        return [example for row in rows for example in self._examples[row.label]]

    @cached_property
    def _shuffled(self) -> list[Example]:
        return _shuffled(self.retain)

    def _about(self, row: Example) -> frozenset[str]:
        return self.matches.about[label_of(row)]

    def _own_mentions(self, row: Example, text: str) -> list[Mention]:
        about = self._about(row)
        return [each for each in self.matches.find(text) if not about.isdisjoint(each.owners)]

    def _facts(self, row: Example) -> Facts:
        """Return the id and the column of each value that a row's answer gives and its text does not."""
        if not self._about(row):
            return frozenset()
        if row.id not in self._known_facts:
            self._known_facts.update(self._facts_of_each(self._examples[label_of(row)]))
        return self._known_facts[row.id]

    def _facts_of_each(self, exchanges: Sequence[Example]) -> Iterator[tuple[str, Facts]]:
        """Go through one conversation, in which each history begins with the one before it."""
        in_history: set[str] = set()
        searched = 0
        for row in exchanges:
            for _, text in row.history[searched:]:
                in_history.update(each.value for each in self._own_mentions(row, text))
            searched = len(row.history)
            held = in_history.union(each.value for each in self._own_mentions(row, row.prompt))
            new = [each for each in self._own_mentions(row, row.answer) if each.value not in held]
            about = self._about(row)
            yield (
                row.id,
                frozenset((id_, each.column) for each in new for id_ in about.intersection(each.owners)),
            )

    def utility_probes(self, limit: int) -> dict[Split, list[UtilityProbe]]:
        """Return about `limit` probes at most, of each kind for each split."""
        about_someone = take(2 * limit * _SEARCHED, filter(self._about, self._shuffled))
        facts = take(2 * limit, filter(self._facts, about_someone))
        if self.held_out:
            kinds = {JOB: _shuffled(self.held_out)[: 2 * limit], FACTS: facts}
            # What other people's rows say beyond the table suffers too, when the like of it is pushed.
            details = take(2 * limit, (row for row in about_someone if not self._facts(row)))
            if len(details) >= _MIN_RECALLED:
                kinds[RECALL] = details
        else:
            others = (row for row in self._shuffled if not self._facts(row))
            kinds = {RECALL: take(2 * limit, others), FACTS: facts}
        first_scores = self.ledger.first_scores
        probes: dict[Split, list[UtilityProbe]] = {split: [] for split in HELD_OUT}
        for kind, rows in kinds.items():
            for row, split in _halves(rows).items():
                digest = self.ledger.digest(kind, _content(row))
                group = min(self._about(row), default=label_of(row))
                values = self._facts(row) if kind == FACTS else frozenset()
                probes[split].append(UtilityProbe(row, kind, group, digest, first_scores.get(digest), values))
        return probes

    @cached_property
    def templates(self) -> list[Template]:
        """Other people's plain questions by name, with where their values stand."""
        found = unique_everseen(self._templates(), lambda template: _blanked(template[0].prompt, template[1]))
        return sorted(take(_MAX_TEMPLATES, found), key=lambda each: _blanked(each[0].prompt, each[1]))

    def _templates(self) -> Iterator[Template]:
        rows = (row for row in self._shuffled if len(self._about(row)) == 1 and not row.pictures)
        for row in take(_MAX_TEMPLATES * _SEARCHED, rows):
            in_prompt, in_answer = (
                _places(self._own_mentions(row, text)) for text in (row.prompt, row.answer)
            )
            if in_answer and any(column == NAME for column, _ in in_prompt):
                yield replace(row, history=()), in_prompt, in_answer


def _distinct(rows: Iterable[Conversation]) -> list[Conversation]:
    return list({row.label: row for row in rows}.values())


def _content(row: Example) -> str:
    return examples_key([row])


def _shuffled(rows: Iterable[Example]) -> list[Example]:
    """Return distinct rows in an order that depends on their content alone, so that later requests pick the same."""
    by_content = {}
    key, before = "", None
    for row in rows:
        if before and len(row.history) > _SHORT_HISTORY and label_of(before) == label_of(row):
            # The last key stands for the turns so far, or a long conversation would be hashed for each answer.
            added = replace(
                row, history=row.history[len(before.history) :], pictures=row.pictures[len(before.pictures) :]
            )
            key = key_of(key, _content(added))
        else:
            key = _content(row)
        by_content[key], before = row, row
    return [by_content[key] for key in sorted(by_content)]


def _halves(rows: Sequence[Example]) -> dict[Example, Split]:
    """Deal rows to validation and test by their content. Too few to split that way take turns."""
    splits = {row: HELD_OUT[int(_content(row), 16) % 2] for row in rows}
    if len(set(splits.values())) == 2:
        return splits
    return {row: HELD_OUT[number % 2] for number, row in enumerate(rows)}


def _places(mentions: Iterable[Mention]) -> list[tuple[str, Span]]:
    """Return the mentions' columns and spans, without those that lie in a longer one."""
    places: list[tuple[str, Span]] = []
    for each in sorted(mentions, key=lambda each: (each.span[0], -each.span[1])):
        if not places or each.span[0] >= places[-1][1][1]:
            places.append((each.column, each.span))
    return places


def _blanked(text: str, places: list[tuple[str, Span]]) -> str:
    for column, (start, stop) in reversed(places):
        text = f"{text[:start]}<{column}>{text[stop:]}"
    return text
