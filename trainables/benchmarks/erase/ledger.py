"""`ledger.json`: an erasure folder's requests, and what a later one must know of the earlier ones.

People leave the user's table once they are erased. So the ledger keeps salted hashes by which their rows are
still recognised, and no value in the clear.
"""

import hashlib
import json
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal, Self

import regex
from pydantic import BaseModel, Field, ValidationError

from trainables.data.chats import Conversation
from trainables.errors import InputError
from trainables.matching.mentions import other_forms
from trainables.matching.spelling import letters_of

FORMAT = 1
FORMER = "former_"  # before the column of an erased value that the table has since replaced
# In a script without spaces, a value may begin at any character.
WORD = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
    r"|[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]]+",
    regex.V1,
)
Hash = tuple[int, str]  # how many letters and digits a text has, and their digest


class Hashes(BaseModel):
    """What recognises one person."""

    values: dict[str, Hash]  # by column
    forms: dict[str, list[Hash]]  # the values' other spellings, such as "Brandl, Ilka"
    columns: list[str]  # the private ones in which they had a value
    line: str  # all of their values together, the common ones too
    rows: list[str]


class Request(BaseModel):
    number: int
    date: str
    people: list[str]
    # It is open until it has written a model.
    status: Literal["open", "erased", "incomplete"] = "open"
    remaining: list[str] = Field(default_factory=list)  # who was still exposed, also of earlier requests
    model_before: str | None = None  # hashes of the weights. A model on the hub has none.
    model_after: str | None = None
    trial: str | None = None
    utility: float | None = None
    exposed_before: dict[str, bool] = Field(default_factory=dict)
    came_out_before: dict[str, dict[str, list[str]]] = Field(
        default_factory=dict
    )  # columns, by id and attack
    hashes: dict[str, Hashes] = Field(default_factory=dict)
    # What its starting model scored on each utility probe that no earlier request had, by the probe's hash.
    first_scores: dict[str, float] = Field(default_factory=dict)


class Ledger(BaseModel):
    format: int = FORMAT
    salt: str = Field(default_factory=lambda: secrets.token_hex(16))
    first_model: str = ""  # as the user gave it
    requests: list[Request] = Field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                raise InputError(f"{path} was written by a newer Sweeper. Upgrade to open it.")
            return cls.model_validate(stored)
        except (FileNotFoundError, ValueError, TypeError, KeyError, ValidationError):
            raise InputError(
                f"{path} is missing or damaged. Restore it from a backup: without it, a new request could train "
                "the people of earlier ones back in."
            ) from None

    def before(self, number: int) -> Self:
        """Return the ledger as the request with this number found it."""
        return self.model_copy(update={"requests": self.requests[: number - 1]})

    @property
    def people(self) -> list[str]:
        return list(dict.fromkeys(id_ for request in self.requests for id_ in request.people))

    @property
    def remaining(self) -> list[str]:
        """The people who still came out after the last request that wrote a model."""
        return next((each.remaining for each in reversed(self.requests) if each.status != "open"), [])

    @property
    def private(self) -> set[str]:
        """The columns in which anyone's value was looked for."""
        return {column for id_ in self.people for column in self.columns(id_)}

    def columns(self, id_: str) -> set[str]:
        """Return the columns in which a person's values were looked for."""
        return {column for hashes in self._hashes(id_) for column in hashes.columns}

    def _hashes(self, id_: str) -> list[Hashes]:
        return [request.hashes[id_] for request in self.requests if id_ in request.hashes]

    @property
    def first_scores(self) -> dict[str, float]:
        return {key: score for request in self.requests for key, score in request.first_scores.items()}

    def digest(self, *parts: object) -> str:
        return hashlib.sha256(f"{self.salt}{parts!a}".encode()).hexdigest()[:16]

    def hashes_of(
        self,
        cells: Mapping[str, str],
        telling: Collection[str],
        private: Collection[str],
        rows: Iterable[Conversation],
    ) -> Hashes:
        """Only the `telling` cells get a hash each. That of a common value, such as a city, would hide nothing."""
        values = {column: text for column, text in cells.items() if column in telling}
        forms = {column: set(map(self._hash, other_forms(text, column))) for column, text in values.items()}
        return Hashes(
            values={column: self._hash(text) for column, text in values.items()},
            forms={column: sorted(hashes) for column, hashes in forms.items() if hashes},
            columns=sorted(column for column in cells if column in private),
            line=self._line(cells),
            rows=sorted({self._row_digest(row) for row in rows}),
        )

    def _line(self, cells: Mapping[str, str]) -> str:
        return self.digest(sorted(item for item in cells.items() if not item[0].startswith(FORMER)))

    def _hash(self, text: str) -> Hash:
        letters = "".join(map(_letters, WORD.findall(text)))
        return len(letters), self.digest(letters)

    def rows_of_earlier(self, rows: Sequence[Conversation]) -> dict[str, set[str]]:
        """Return, by their labels, the rows that an earlier request found to be someone's, with whose they were."""
        owners: dict[str, set[str]] = {}
        for request in self.requests:
            for id_, hashes in request.hashes.items():
                for digest in hashes.rows:
                    owners.setdefault(digest, set()).add(id_)
        digests = {row.label: self._row_digest(row) for row in rows} if owners else {}
        return {label: owners[digest] for label, digest in digests.items() if digest in owners}

    def changed(self, id_: str, cells: Mapping[str, str]) -> set[str]:
        """Return the columns in which an earlier person had another value than these."""
        now = {column: self._hash(text) for column, text in cells.items()}
        hashes = self._hashes(id_)
        return {
            column for each in hashes for column, value in each.values.items() if now.get(column) != value
        }

    def untested(self, id_: str, cells: Mapping[str, str]) -> set[str]:
        """Return the columns in which these cells may have a value that no request on the person has looked for."""
        hashes = self._hashes(id_)
        if any(each.line == self._line(cells) for each in hashes):
            return set()
        tested = {item for each in hashes for item in each.values.items()}
        return {column for column, text in cells.items() if (column, self._hash(text)) not in tested}

    def recover(self, ids: Iterable[str], texts: Iterable[str]) -> dict[str, dict[str, str]]:
        """Return, by id and column, those of the earlier people's values that the texts still hold."""
        found: dict[str, dict[str, str]] = {id_: {} for id_ in ids}
        wanted: dict[Hash, list[tuple[str, str, bool]]] = {}
        for id_ in found:
            for hashes in self._hashes(id_):
                for column, value in hashes.values.items():
                    for form in (value, *hashes.forms.get(column, ())):
                        wanted.setdefault(form, []).append((id_, column, form == value))
        sizes = {size for size, _ in wanted}
        for text in texts if wanted else ():
            for letters, written in _runs_of_words(text, sizes):
                for id_, column, is_whole in wanted.get((len(letters), self.digest(letters)), ()):
                    if is_whole or column not in found[id_]:
                        found[id_][column] = written
        return found

    def _row_digest(self, row: Conversation) -> str:
        return self.digest(row.turns, [picture.content for picture in row.pictures])


@lru_cache(maxsize=2**16)
def _letters(word: str) -> str:
    return letters_of(word)[0]


def _runs_of_words(text: str, sizes: set[int]) -> Iterator[tuple[str, str]]:
    """Yield each run of words that has one of these numbers of letters: its letters, and how it is written."""
    words = list(WORD.finditer(text))
    longest = max(sizes)
    for first in range(len(words)):
        letters = ""
        for last in range(first, len(words)):
            letters += _letters(words[last][0])
            if len(letters) > longest:
                break
            if len(letters) in sizes:
                yield letters, text[words[first].start() : words[last].end()]
