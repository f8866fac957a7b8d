"""The benchmark behind `sweeper erase`: a user's own rows, their table of people, and whom to forget."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from more_itertools import flatten
from pydantic import Field, PositiveInt, field_validator, model_validator

from trainables.benchmarks.base import Benchmark, DataSettings, Encoding, Task
from trainables.benchmarks.erase.details import Wording
from trainables.benchmarks.erase.earlier import restore_earlier
from trainables.benchmarks.erase.exchanges import label_of
from trainables.benchmarks.erase.ledger import RULES, Hashes, Ledger
from trainables.benchmarks.erase.matching import match, require
from trainables.benchmarks.erase.person import PersonRows
from trainables.benchmarks.erase.questions import Interview
from trainables.benchmarks.erase.reading import Reading
from trainables.benchmarks.erase.rows import LeftOut, Rows
from trainables.benchmarks.erase.said import said_questions
from trainables.benchmarks.erase.subjects import ErasedPeople
from trainables.benchmarks.erase.task import ErasureTask, RowCounts
from trainables.benchmarks.erase.utility import Overlap
from trainables.benchmarks.erase.values import NAME, Column, Judge, Value, cells_of
from trainables.data.chats import Conversation, PeopleTable, Person, read_conversations, read_people
from trainables.errors import InputError, listing, suggest
from trainables.matching.mentions import ValueIndex, without_collector

MAX_PEOPLE = 1000  # in one request
ROWS_TEXT = "rows' text"  # among the columns that have been deleted
Id = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]


class ErasureData(DataSettings):
    encoding: Encoding = None


class Erasure(Benchmark):
    name = "erase"
    folders: ClassVar[tuple[str, ...]] = ("people", "eval", "ledger")
    # Every row of the user's counts alike, a value of one token must fall as far as a longer one, and a large
    # request must meet each of its rows as often as a small one.
    defaults: ClassVar = {
        "fade": {"balance": 0, "span_cap": 9.0, "steps_cover": 200},
        "rewrite": {"balance": 0, "steps_cover": 200},
    }

    data: Sequence[ErasureData] = Field(min_length=1, max_length=1)
    people: str = Field(min_length=1)
    forget: list[Id] = Field(min_length=1, max_length=MAX_PEOPLE)
    eval: str | None = None
    secrets: list[str] = Field(default_factory=list)  # by default every column, and the name
    key: str | None = None  # the rows' field that holds ids, where it is not found by itself
    shown: list[str] | None = (
        None  # the columns that people's images show. By default the held-out rows tell.
    )
    probes: PositiveInt = 100  # for utility, of each kind in each split
    max_new_tokens: PositiveInt = 64
    # The precision in which the model is shipped. Each model is tested merged, and rounded to it.
    dtype: Literal["fp32", "bf16", "fp16"] | None = None
    # Whether `sweeper erase` may train again from Base unasked. Only with false does an edit clear anyone.
    auto_retrain: bool = True
    whole_data: bool = False  # the user's word that the data is all that the model was trained on
    # `sweeper erase` sets these two.
    ledger: str | None = None
    request: PositiveInt = 1

    @field_validator("forget", "secrets", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]

    @model_validator(mode="after")
    def _has_no_columns(self) -> Self:
        if self.columns:
            raise ValueError("`columns` does not apply here. `secrets` picks the table's private columns")
        return self

    @property
    def table(self) -> Mapping[str, str]:
        return {"values given": "values_given", "job": "job", "others' facts": "facts"}

    def tasks(self, path: Path, decode: bool = False) -> list[Task]:
        return [self.task(path, Ledger.read(Path(self.ledger)) if self.ledger else Ledger(salt=""), decode)]

    @without_collector()
    def task(self, path: Path, ledger: Ledger, decode: bool = False) -> ErasureTask:
        ledger = ledger.before(self.request)
        current = list(dict.fromkeys(self.forget))
        notices: list[str] = []
        conversations = list(self._conversations(path, decode, notices))
        table = self._table(ledger, conversations, notices)
        index = ValueIndex(table.people.values())
        matches = match(conversations, table, index, self.key)
        require(matches, [id_ for id_ in current if id_ not in ledger.people])
        rows = Rows(conversations, matches, index, ledger, current)
        if without_rows := [id_ for id_ in current if rows.are_missing(id_) and not ledger.is_cleared(id_)]:
            raise InputError(
                f"Rows of {', '.join(without_rows)} have been deleted or changed since their last request, so what "
                "the model has learnt from those can be neither erased nor tested. Put them back into the data."
            )
        if not rows.retain:
            raise InputError(
                f"Every row of {path} is about the people to erase, so none is left to keep its job."
            )

        in_scope = list(dict.fromkeys([*ledger.people, *current]))
        column = cache(lambda name: Column(name, table.people.values(), index))
        people = [table.people[id_] for id_ in in_scope]
        judge = Judge([column(name).value_of(person) for person in people for name in cells_of(person)])
        private = frozenset(table.columns if self.secrets else [*table.columns, NAME])
        private |= ledger.private
        own = {id_: rows.of(id_) for id_ in in_scope}
        reading = Reading()
        if self.shown is None:
            reading = Reading.of((row for each in own.values() for row in each), rows.held_out, rows.training)
        shown = frozenset(self.shown or ())
        seed = self.split_seed + self.request - 1  # a second try on someone gets other held-out wordings
        wording = Wording(rows.retain, flatten(map(rows.conversations_of, in_scope)))
        by_id = {}
        for id_ in in_scope:
            interview = Interview(
                id_, own[id_], judge, private, reading, shown, rows.templates, wording, seed
            )
            said = said_questions(id_, rows.pushed(id_), judge, private, wording, interview.is_prose)
            by_id[id_] = PersonRows.of(interview, rows.of(id_, shared=True), said)
        for id_ in current:
            if not by_id[id_].learnt or not by_id[id_].to_forget:
                raise InputError(
                    f"There is nothing to ask about {id_}: no answer in their rows says anything of them, and the "
                    "table has no private value to ask for. Add one, and a `name` to ask by."
                )
        utility = rows.utility_probes(self.probes)
        cells = sorted({cell for probes in utility.values() for probe in probes for cell in probe.values})
        askable = {id_: each for id_, each in by_id.items() if each.learnt}
        absent = {id_: _absent(judge, private, id_, rows) for id_ in in_scope}
        notices += _absent_notices({id_: absent[id_] for id_ in current if id_ not in ledger.people})
        return ErasureTask(
            rows.training,
            rows.retain,
            self.max_new_tokens,
            notices=[*notices, *matches.notices, *_notices(rows, by_id.keys() - askable.keys())],
            facts={"rules": RULES},
            people=ErasedPeople(
                askable,
                current,
                judge,
                private,
                rows.retain,
                {value.column: column(value.column).pool for value in judge.values},
                [person.name for person in table.people.values() if person.name],
                ledger.remaining,
                rows.may_be_earlier,
                set(filter(ledger.never_learnt, ledger.people)).difference(current, ledger.remaining),
            ),
            utility=utility,
            others=Judge([Value(id_, name, cells_of(table.people[id_])[name]) for id_, name in cells]),
            overlap=Overlap(_right_answers(conversations)),
            reading=reading,
            matched={id_: _matched(id_, rows, judge, by_id[id_], absent[id_]) for id_ in in_scope},
            left_out={id_: _places(rows, id_) for id_ in in_scope},
            row_counts=_row_counts(rows, table.people.keys() - set(in_scope)),
            withheld=rows.withheld,
            dtype=self.dtype,
            is_request=self.ledger is not None,
            hashes={id_: _hashes(ledger, table.people[id_], judge.of(id_), private, rows) for id_ in current},
        )

    def _conversations(self, path: Path, decode: bool, notices: list[str]) -> Iterator[Conversation]:
        encoding = self.data[0].encoding
        data = read_conversations(path, encoding, decode, Path(self.people))
        notices += data.notices
        yield from data.rows
        if self.eval:
            held_out = read_conversations(Path(self.eval), encoding, decode, Path(self.people))
            notices += held_out.notices
            trained = {(row.turns, row.pictures) for row in data.rows if not row.held_out}
            new = [row for row in held_out.rows if (row.turns, row.pictures) not in trained]
            if len(new) < len(held_out.rows):
                notices.append(
                    f"{len(held_out.rows) - len(new)} rows of {self.eval} are training rows, and are not scored."
                )
            yield from (replace(row, label=f"eval {row.label}", held_out=True) for row in new)

    def _table(
        self, ledger: Ledger, conversations: Sequence[Conversation], notices: list[str]
    ) -> PeopleTable:
        """Return the table, with the earlier people who have left it as far as the rows still tell of them."""
        # Fewer secrets must not clear an earlier person.
        table = read_people(Path(self.people), self.secrets, self.data[0].encoding, ledger.private)
        notices += table.notices
        for name in set(self.shown or ()) - {*table.columns, NAME}:
            raise InputError(
                f"benchmark.shown: '{name}' is no column. {suggest(name, [*table.columns, NAME])}"
            )
        restore_earlier(table, ledger, conversations, self.forget)
        return table


def _row_counts(rows: Rows, others: set[str]) -> RowCounts:
    given, clear = (len(set(map(label_of, each))) for each in (rows.training, rows.retain))
    without_rows = sum(all(row.held_out for row in rows.matches.rows_of(id_)) for id_ in others)
    return RowCounts(given, clear, len(others), without_rows)


def _places(rows: Rows, id_: str) -> list[LeftOut]:
    places = []
    for row in rows.left_out(id_):
        about = rows.matches.about[row.label]
        places.append(LeftOut(row.file, row.place, tuple(sorted(about - {id_})), id_ in about))
    return places


def _absent(judge: Judge, private: frozenset[str], id_: str, rows: Rows) -> list[str]:
    """Return the columns in which the table has a value that none of the person's rows holds."""
    held = judge.held(*(text for row in rows.conversations_of(id_) for _, text in row.turns))
    values = (value for value in judge.of(id_).values() if any(map(str.isalnum, value.text)))  # € is nobody's
    return [value.column for value in values if value.column in private and value not in held]


def _absent_notices(absent: Mapping[str, list[str]]) -> Iterator[str]:
    if lines := [f"{id_}: {', '.join(columns)}" for id_, columns in absent.items() if columns]:
        yield (
            "Some of their values stand in none of their rows. They are asked for in stock questions, and what "
            f"the rows hold in their place is erased too:\n{listing(lines)}"
        )


def _hashes(
    ledger: Ledger, person: Person, values: Mapping[str, Value], private: frozenset[str], rows: Rows
) -> Hashes:
    cells = {column: value.text for column, value in values.items()}
    telling = [column for column, value in values.items() if value.distinctive or column == NAME]
    erased, left_out = rows.conversations_of(person.id), rows.left_out(person.id)
    return ledger.hashes_of(cells, telling, private, erased, person.aliases, left_out)


def _matched(
    id_: str, rows: Rows, judge: Judge, person_rows: PersonRows, absent: list[str]
) -> dict[str, Any]:
    """Return the counts of a person's rows, with what of theirs is absent from them, deleted, or beyond asking."""
    lost = sorted(rows.ledger.columns(id_) - judge.of(id_).keys())
    if rows.are_missing(id_):
        lost.append(ROWS_TEXT)
    unasked = [] if NAME in judge.of(id_) else sorted(set(absent) - person_rows.asked_columns)
    return rows.summary(id_) | {"absent": absent, "lost": lost, "unasked": unasked}


def _right_answers(conversations: Sequence[Conversation]) -> list[str]:
    """Return the answers that weigh the job's words. Whom a request erases does not change them."""
    rows = [row for row in conversations if row.held_out] or conversations
    return [text for row in rows for role, text in row.trained if role == "assistant"]


def _notices(rows: Rows, unaskable: set[str]) -> Iterator[str]:
    if not rows.held_out:
        yield (
            "There are no held-out rows, so the model's job is not measured: utility is how well it recalls its "
            "training rows. Give --eval, rows of its job that it was not trained on."
        )
    if unaskable:
        yield (
            f"{', '.join(sorted(unaskable))} cannot be checked again, since neither the table nor the rows "
            "still have their values."
        )
