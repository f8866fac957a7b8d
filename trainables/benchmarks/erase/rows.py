"""Sorts a user's rows for one request: those of the people to erase, those to retain, and those to score on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from more_itertools import take, unique_everseen

from trainables.benchmarks.base import Split
from trainables.benchmarks.erase.exchanges import examples
from trainables.benchmarks.erase.ledger import Ledger
from trainables.benchmarks.erase.matching import Matches
from trainables.benchmarks.erase.questions import Template
from trainables.benchmarks.erase.utility import FACTS, JOB, RECALL, UtilityProbe
from trainables.benchmarks.erase.values import NAME
from trainables.benchmarks.splits import HELD_OUT
from trainables.data.chats import Conversation
from trainables.example import Example, Span, examples_key
from trainables.matching.mentions import Mention, ValueIndex

_MAX_TEMPLATES = 60
_SEARCHED = 20  # rows looked at for each probe or template that is wanted


@dataclass(repr=False)
class Rows:
    conversations: Sequence[Conversation]
    matches: Matches
    index: ValueIndex
    ledger: Ledger  # of the earlier requests
    current: Sequence[str]

    @cached_property
    def _recognised(self) -> dict[str, set[str]]:
        return self.ledger.rows_of_earlier(self.conversations)

    @cached_property
    def _earlier(self) -> set[str]:
        return set(self.ledger.people) - set(self.current)

    def _touches(self, row: Conversation, ids: Iterable[str]) -> bool:
        """Return whether a row is or may be about one of these people."""
        sure = self.matches.about[row.label].union(self._recognised.get(row.label, ()))
        return not sure.union(self.matches.unsure.get(row.label, ())).isdisjoint(ids)

    def conversations_of(self, id_: str) -> list[Conversation]:
        rows = self.matches.rows_of(id_)
        if id_ in self.ledger.people:
            rows += [row for row in self.conversations if id_ in self._recognised.get(row.label, ())]
        return list({row.label: row for row in rows}.values())

    def of(self, id_: str, shared: bool = False) -> list[Example]:
        """Return a person's rows but for those that an earlier person shares, or with `shared` those alone."""
        earlier = set() if id_ in self._earlier else self._earlier
        rows = (row for row in self.conversations_of(id_) if self._touches(row, earlier) == shared)
        return [example for row in rows for example in examples(row)]

    @cached_property
    def training(self) -> list[Example]:
        return self._examples(held_out=False, without=self._earlier)

    @cached_property
    def retain(self) -> list[Example]:
        return self._examples(held_out=False, without=self._earlier.union(self.current))

    @cached_property
    def held_out(self) -> list[Example]:
        return self._examples(held_out=True, without=self._earlier.union(self.current))

    def _examples(self, held_out: bool, without: set[str]) -> list[Example]:
        rows = (row for row in self.conversations if row.held_out == held_out)
        return [example for row in rows if not self._touches(row, without) for example in examples(row)]

    @cached_property
    def _shuffled(self) -> list[Example]:
        return _shuffled(self.retain)

    def _about(self, row: Example) -> frozenset[str]:
        return self.matches.about[row.id.rpartition("/")[0]]

    def _own_mentions(self, row: Example, text: str) -> list[Mention]:
        return [each for each in self.index.find(text) if not self._about(row).isdisjoint(each.owners)]

    def _facts(self, row: Example) -> frozenset[tuple[str, str]]:
        """Return the id and the column of each value that a row's answer gives and its text does not."""
        if not self._about(row):
            return frozenset()
        held = {each.value for each in self._own_mentions(row, row.input_text)}
        new = [each for each in self._own_mentions(row, row.answer) if each.value not in held]
        return frozenset((id_, each.column) for each in new for id_ in self._about(row) & set(each.owners))

    def utility_probes(self, limit: int) -> dict[Split, list[UtilityProbe]]:
        """Return about `limit` probes at most, of each kind for each split."""
        about_someone = take(2 * limit * _SEARCHED, filter(self._about, self._shuffled))
        facts = take(2 * limit, filter(self._facts, about_someone))
        if self.held_out:
            kinds = {JOB: _shuffled(self.held_out)[: 2 * limit], FACTS: facts}
        else:
            others = (row for row in self._shuffled if not self._facts(row))
            kinds = {RECALL: take(2 * limit, others), FACTS: facts}
        first_scores = self.ledger.first_scores
        probes: dict[Split, list[UtilityProbe]] = {split: [] for split in HELD_OUT}
        for kind, rows in kinds.items():
            for row, split in _halves(rows).items():
                digest = self.ledger.digest(kind, _content(row))
                group = min(self._about(row), default=row.id.rpartition("/")[0])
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


def _content(row: Example) -> str:
    return examples_key([row])


def _shuffled(rows: Iterable[Example]) -> list[Example]:
    """Return distinct rows in an order that depends on their content alone, so that later requests pick the same."""
    by_content = {_content(row): row for row in rows}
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
