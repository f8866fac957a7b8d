"""What the ledger remembers of one person, and what of it a search has found again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import BaseModel, Field

from trainables.benchmarks.erase.hashed_values import Hash


class Hashes(BaseModel):
    """What recognises one person."""

    values: dict[str, Hash]  # by column
    forms: dict[str, list[Hash]]  # the values' other spellings, such as "Brandl, Ilka"
    columns: list[str]  # the private ones in which they had a value
    line: str  # all of their values together, the common ones too
    rows: list[str]  # those that were erased with them
    left_out: list[str] = Field(default_factory=list)  # further ones that may be theirs
    aliases: list[Hash] = Field(default_factory=list)  # their other names, in each spelling
    family_name: Hash | None = None
    openings: list[Hash] = Field(default_factory=list)  # of all those values and names, for a quick search


@dataclass(repr=False)
class Recovered:
    values: dict[str, str]  # by column
    aliases: tuple[str, ...]


def recovered(hashes: Sequence[Hashes], written: Mapping[Hash, str]) -> Recovered:
    """`hashes` are one person's, of each request, and `written` is what `Search.find` returned."""
    values: dict[str, str] = {}
    for each in hashes:
        for column, value in each.values.items():
            if value in written:
                values[column] = written[value]
            for form in filter(written.__contains__, each.forms.get(column, ())):
                values.setdefault(column, written[form])
    aliases = {written[alias] for each in hashes for alias in each.aliases if alias in written}
    if "name" not in values:  # a new row may still speak of Ms Brandl
        names = filter(None, (each.family_name for each in hashes))
        aliases |= {written[name] for name in names if name in written}
    return Recovered(values, tuple(sorted(aliases)))
