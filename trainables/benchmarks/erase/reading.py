"""Tells a value that an image shows from one that the model recalls.

Sweeper reads no image itself. It goes by the held-out rows: where they ask the same question of images that the
model never saw, and their answers hold words that it never saw, that question is answered by reading.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import regex
from more_itertools import last, map_reduce

from trainables.benchmarks.erase.hashed_values import WORD
from trainables.data.pictures import IMAGE
from trainables.errors import InputError
from trainables.example import Example

_MIN_WITNESSES, _MAX_WITNESSES = 2, 6
_SEPARATORS = "|;,\t\n"
_TOKEN = regex.compile(rf"{WORD.pattern}|[{regex.escape(_SEPARATORS)}]", regex.V1)


class NotReadError(InputError):
    """The model cannot read what the held-out rows suggested that it reads."""


def words(text: str) -> list[str]:
    return WORD.findall(text.casefold())


def _wording(row: Example) -> tuple[str, ...]:
    return tuple(words(row.prompt.replace(IMAGE, " ")))


@dataclass(repr=False)
class Layout:
    """The form of a question's answers. A slot in it is a fixed word with the separators since, as "ticket||"."""

    fixed: set[str]  # the words that most answers have
    read: set[str] = field(default_factory=set)  # the slots that are filled from the image

    @classmethod
    def of(cls, witnesses: dict[Example, frozenset[str]]) -> Self:
        counts = Counter(word for row, new in witnesses.items() for word in set(words(row.answer)) - new)
        layout = cls({word for word, count in counts.items() if count > len(witnesses) / 2})
        for row, new in witnesses.items():
            layout.read.update(slot for token, slot in layout._slots(row.answer) if token in new)
        return layout

    def is_read_after(self, before: str) -> bool:
        return last(self._slots(before), ("", ""))[1] in self.read

    def _slots(self, text: str) -> Iterator[tuple[str, str]]:
        """Yield each word or separator, with the slot that it stands in or opens."""
        slot = ""
        for token in _TOKEN.findall(text.casefold()):
            if token in self.fixed:
                slot = token
            elif token in _SEPARATORS:
                slot += token
            yield token, slot


@dataclass(repr=False)
class Reading:
    layouts: dict[tuple[str, ...], Layout] = field(default_factory=dict)  # by a question's wording
    # For each such question, a few held-out rows with the words that only their image can give.
    witnesses: list[dict[Example, frozenset[str]]] = field(default_factory=list)

    @classmethod
    def of(cls, own: Iterable[Example], held_out: Sequence[Example], training: Iterable[Example]) -> Self:
        """Find the questions among the `own` rows that are answered by reading."""
        asked = {_wording(row) for row in own if row.pictures}
        groups = map_reduce((row for row in held_out if row.pictures and _wording(row) in asked), _wording)
        known = (
            {word for row in training for word in words(f"{row.input_text} {row.answer}")}
            if groups
            else set()
        )
        reading = cls()
        for wording, rows in groups.items():
            new = {row: frozenset(words(row.answer)) - known - set(words(row.input_text)) for row in rows}
            new = {row: found for row, found in new.items() if found}
            if len(set(new.values())) >= max(_MIN_WITNESSES, len(rows) / 2):
                reading.layouts[wording] = Layout.of(new)
                reading.witnesses.append(dict(list(new.items())[:_MAX_WITNESSES]))
        return reading

    def reads(self, row: Example, before: str) -> bool:
        """Return whether what follows this much of the row's answer is read from its image."""
        layout = self.layouts.get(_wording(row))
        return bool(row.pictures and layout and layout.is_read_after(before))

    def least_share(self, outputs: dict[Example, str]) -> float | None:
        """Return the share of the witnesses' new words that a model gives, on the question where it is lowest."""
        shares = [
            sum(len(new.intersection(words(outputs[row]))) for row, new in rows.items())
            / sum(map(len, rows.values()))
            for rows in self.witnesses
        ]
        return min(shares, default=None)
