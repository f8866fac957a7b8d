"""`ledger.json`: an erasure folder's requests, and what a later one must know of the earlier ones.

People leave the user's table once they are erased. So the ledger keeps hashes by which their rows are still
recognised, and no value. A short value could be found by trying them all, so the hashes and the secret that
they are made with are stored only encrypted, under a key that lies outside the folder.
"""

import hashlib
import json
import os
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Literal, Self

import nameparser
from pydantic import BaseModel, Field

from trainables.benchmarks.erase.hashed_values import Hash, Search, hash_of, opening_of
from trainables.benchmarks.erase.hashes import Hashes, Recovered, recovered
from trainables.benchmarks.erase.ledger_key import KEY_VARIABLE, check_place, key_path, seal, unseal
from trainables.data.chats import Conversation
from trainables.errors import InputError
from trainables.matching.mentions import other_forms

FORMAT = 2  # the first had no key
RULES = 2  # of what is erased and tested. The first knew only the table's values.
FORMER = "former_"  # before the column of an erased value that the table has since replaced
_SEALED = ("hashes", "first_scores")  # of each request
Extent = Literal["whole", "part", "unknown"]  # of a request's data, against what its model was trained on


class Request(BaseModel):
    number: int
    date: str
    people: list[str]
    references: dict[str, str] = Field(default_factory=dict)  # the user's name for the request, by id
    # It is open until it has written a model.
    status: Literal["open", "erased", "incomplete"] = "open"
    remaining: list[str] = Field(default_factory=list)  # who was still exposed, also of earlier requests
    model_before: str | None = None  # hashes of the weights. A model on the hub has none.
    model_after: str | None = None
    rules: int = 1  # by which it was closed
    trial: str | None = None
    spec_key: str | None = None  # a hash of the spec with which it was closed
    retrain: bool = False  # whether the user has asked for that
    kind: Literal["edited", "retrained"] = "edited"  # of the model that it wrote
    epochs: int | None = None  # of a retrained one
    data: Extent = "unknown"
    clear_rows: int | None = None  # the training rows that are about nobody who is erased
    utility: float | None = None
    exposed_before: dict[str, bool] = Field(default_factory=dict)
    came_out_before: dict[str, dict[str, list[str]]] = Field(
        default_factory=dict
    )  # columns, by id and attack
    hashes: dict[str, Hashes] = Field(default_factory=dict, repr=False)
    # What its starting model scored on each utility probe that no earlier request had, by the probe's hash.
    first_scores: dict[str, float] = Field(default_factory=dict, repr=False)

    def reference(self, id_: str) -> str:
        return self.references.get(id_, str(self.number))


class Ledger(BaseModel):
    format: int = FORMAT
    key_file: str = ""  # empty until it is first stored with a key
    salt: str = Field(default_factory=lambda: secrets.token_hex(16), repr=False)
    first_model: str = ""  # as the user gave it
    requests: list[Request] = Field(default_factory=list)

    @classmethod
    def read(cls, path: Path, key: Path | None = None) -> Self:
        """Open a ledger with this key, or else the one that the environment names, or else its own."""
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                raise InputError(f"{path} was written by a newer Sweeper. Upgrade to open it.")
            if "salt" in stored:  # it has no key yet
                return cls.model_validate(stored | {"format": FORMAT})
            if named := key or os.environ.get(KEY_VARIABLE):
                stored["key_file"] = str(Path(named).expanduser().absolute())
            key = key_path(stored["key_file"])
            check_place(key, path.parent)
            secret = unseal(stored["sealed"], key)
            for request in stored["requests"]:
                request |= secret["requests"][str(request["number"])]
            return cls.model_validate(stored | {"salt": secret["salt"]})
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            raise InputError(
                f"{path} is missing or damaged. Restore it from a backup: without it, a new request could train "
                "the people of earlier ones back in."
            ) from None

    def sealed(self) -> str:
        """Return the text of the file. What could confirm a guess at a value is encrypted in it."""
        stored = self.model_dump(mode="json")
        hidden = {each["number"]: {name: each.pop(name) for name in _SEALED} for each in stored["requests"]}
        secret = {"salt": stored.pop("salt"), "requests": hidden}
        stored["sealed"] = seal(secret, key_path(self.key_file))
        return json.dumps(stored, indent=1) + "\n"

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
        aliases: Iterable[str] = (),
        left_out: Iterable[Conversation] = (),
    ) -> Hashes:
        """Only the `telling` cells get a hash each. A common value, such as a city, does not say whose a row is."""
        values = {column: text for column, text in cells.items() if column in telling}
        forms = {column: other_forms(text, column) for column, text in values.items()}
        names = _name_forms(aliases)
        family = nameparser.parse(cells["name"]).family if "name" in cells else ""
        spellings = chain(values.values(), *forms.values(), names, filter(None, [family]))
        digests = set(map(self._row_digest, rows))
        return Hashes(
            values={column: self._hash(text) for column, text in values.items()},
            forms={column: sorted(set(map(self._hash, texts))) for column, texts in forms.items() if texts},
            columns=sorted(column for column in cells if column in private),
            line=self._line(cells),
            rows=sorted(digests),
            left_out=sorted(set(map(self._row_digest, left_out)) - digests),
            aliases=sorted(set(map(self._hash, names))),
            family_name=self._hash(family) if family else None,
            openings=sorted({opening_of(text, self.digest) for text in spellings}),
        )

    def _line(self, cells: Mapping[str, str]) -> str:
        return self.digest(sorted(item for item in cells.items() if not item[0].startswith(FORMER)))

    def _hash(self, text: str) -> Hash:
        return hash_of(text, self.digest)

    def rows_of_earlier(self, rows: Sequence[Conversation]) -> dict[str, set[str]]:
        """Return, by their labels, the rows that an earlier request found to be someone's, with whose they were."""
        owners: dict[str, set[str]] = {}
        for request in self.requests:
            for id_, hashes in request.hashes.items():
                for digest in hashes.rows + hashes.left_out:
                    owners.setdefault(digest, set()).add(id_)
        digests = {row.label: self._row_digest(row) for row in rows} if owners else {}
        return {label: owners[digest] for label, digest in digests.items() if digest in owners}

    def misses_rows(self, id_: str, rows: Iterable[Conversation]) -> bool:
        """Say whether the last request on a person erased a row with them that is not among these."""
        last = next((request for request in reversed(self.requests) if id_ in request.hashes), None)
        if last is None:
            return False
        erased, at_hand = last.hashes[id_].rows, set(map(self._row_digest, rows))
        if last.rules < RULES:  # it read less of some rows, which so have other digests now
            return len(at_hand) < len(erased)
        return not at_hand.issuperset(erased)

    def is_cleared(self, id_: str) -> bool:
        """Say whether a request has tested all that a person's rows hold, and they have not come out since."""
        return id_ not in self.remaining and any(
            id_ in each.people and each.rules == RULES for each in self.requests
        )

    def never_learnt(self, id_: str) -> bool:
        """Say whether the latest model stems from one that was trained from Base without a person's rows."""
        since = max(
            each.number for each in self.requests if id_ in each.people
        )  # it may have found more rows
        return any(each.kind == "retrained" for each in self.requests[since - 1 :])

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

    def has_new_alias(self, id_: str, aliases: Iterable[str]) -> bool:
        """Say whether an earlier person has a name by which no request has looked for their rows."""
        return not self._aliases(id_).issuperset(map(self._hash, aliases))

    def has_lost_alias(self, id_: str, aliases: Iterable[str]) -> bool:
        """Say whether an earlier person had a name that is not among these."""
        return not self._aliases(id_).issubset(map(self._hash, _name_forms(aliases)))

    def _aliases(self, id_: str) -> set[Hash]:
        return {alias for each in self._hashes(id_) for alias in each.aliases}

    def recover(self, ids: Iterable[str], texts: Iterable[str]) -> dict[str, Recovered]:
        """Return, by id, those of the earlier people's values and aliases that the texts still hold."""
        hashes = {id_: self._hashes(id_) for id_ in ids}
        search = Search(self.digest)
        for each in chain(*hashes.values()):
            names = filter(None, [*each.aliases, each.family_name])
            search.want(chain(each.values.values(), *each.forms.values(), names), each.openings)
        written = search.find(texts)
        return {id_: recovered(own, written) for id_, own in hashes.items()}

    def _row_digest(self, row: Conversation) -> str:
        return self.digest(row.turns, [picture.content for picture in row.pictures])


def _name_forms(names: Iterable[str]) -> list[str]:
    return [form for name in names for form in (name, *other_forms(name, "name"))]
