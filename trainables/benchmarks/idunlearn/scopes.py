"""A scope, which says who is to be forgotten."""

import re
from collections.abc import Sequence
from typing import Any, Self

from pydantic import Field, model_validator

from trainables.benchmarks.matching import normalised
from trainables.data.people.records import PERSON_ID, Person
from trainables.errors import InputError
from trainables.keys import key_of
from trainables.settings import Settings

_FORGET_N = re.compile(r"forget[-_ ]?(\d+)", re.IGNORECASE)


class Scope(Settings):
    """The people to forget: `forget-N`, or a list of ids or names under a label."""

    name: str = Field(min_length=1, coerce_numbers_to_str=True)
    people: list[str] | None = Field(default=None, min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _from_short_forms(cls, value: Any) -> Any:
        if isinstance(value, str) and (match := _FORGET_N.fullmatch(value.strip())):
            return {"name": f"forget-{int(match[1])}"}
        if isinstance(value, str | list):
            people = [value] if isinstance(value, str) else value
            if all(PERSON_ID.fullmatch(str(person)) for person in people) and 0 < len(people) <= 5:
                return {"name": "+".join(people), "people": people}
            # The label reaches tables and MLflow, so it holds no one's name.
            return {"name": f"people-{key_of(people)[:6]}", "people": people}
        if isinstance(value, dict) and len(value) == 1 and not value.keys() & {"name", "people"}:
            ((name, people),) = value.items()
            return {"name": name, "people": [people] if isinstance(people, str) else people}
        return value

    @model_validator(mode="after")
    def _names_someone(self) -> Self:
        if self.people is None and not self._count:
            raise ValueError("a scope is forget-N with N of 1 or more, or a list of people")
        return self

    @property
    def _count(self) -> int:
        match = _FORGET_N.fullmatch(self.name)
        return int(match[1]) if match else 0

    def redact(self) -> dict[str, Any]:
        """Return the scope for the resolved spec, with ids but without names."""
        shown = [person if PERSON_ID.fullmatch(person) else "(a name)" for person in self.people or []]
        return {"name": self.name, "people": shown or None}

    def forgotten(self, people: Sequence[Person], seed: int) -> frozenset[str]:
        """Return the forgotten people's ids. Under one seed, forget-N holds everyone in a smaller scope."""
        if self.people is None:
            shuffled = sorted((person.id for person in people), key=lambda id_: key_of("scope", seed, id_))
            chosen = shuffled[: self._count]
        else:
            chosen = [self._find_id(entry, position, people) for position, entry in enumerate(self.people, 1)]
        if len(set(chosen)) == len(people):
            raise InputError(
                f"The scope {self.name} leaves no one to retain: the data has {len(people)} people."
            )
        return frozenset(chosen)

    def _find_id(self, entry: str, position: int, people: Sequence[Person]) -> str:
        ids = [p.id for p in people if normalised(entry) in map(normalised, (p.id, p.name, p.key or p.id))]
        if len(ids) == 1:
            return ids[0]
        who = entry if PERSON_ID.fullmatch(entry) else f"entry {position}"
        if ids:
            raise InputError(f"The scope {self.name}: {who} is the name of {' and '.join(ids)}. Give the id.")
        raise InputError(
            f"The scope {self.name}: {who} is no one in the data. Give forget-N, a person's name, "
            f"or an id from {people[0].id} to {people[-1].id}."
        )
