"""Sums up what was done to the rows, and names what is searched and is no part of their turns."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainables.data.chats.turns import Parsed

_MAX_NAMED = 30
_AS_PROGRAMS_SPELL = re.compile(r"[a-z_][a-zA-Z0-9_]{0,40}")


@dataclass
class Notes:
    layouts: Counter[str] = field(default_factory=Counter)
    columns: set[str] = field(default_factory=set)  # of the tables
    _done: Counter[str] = field(default_factory=Counter)
    _first: dict[str, str] = field(default_factory=dict)  # by note, the row
    _unread: Counter[tuple[str, str]] = field(default_factory=Counter)

    def add(self, parsed: Parsed, origin: str) -> None:
        self.layouts[parsed.layout] += 1
        for note in sorted(set(parsed.notes)):
            self._done[note] += 1
            self._first.setdefault(note, origin)
        for key in dict.fromkeys(parsed.unread):
            self._unread[key] += 1

    def notices(self) -> Iterator[str]:
        for note, count in self._done.items():
            yield f"{count} rows {note}. The first is {self._first[note]}."
        for kind in ("field", "turn key"):
            keys = {key: count for (its_kind, key), count in self._unread.most_common() if its_kind == kind}
            named = [f"`{key}` ({count} rows)" for key, count in keys.items() if self._is_nobodys(key, count)]
            del named[_MAX_NAMED:]
            if others := len(keys) - len(named):
                named.append(f"{others} more, not named here")
            if keys:
                yield (
                    f"These {kind}s are searched for people, and are not trained on: {', '.join(named)}. "
                    "If your trainer put one into the prompt or the answer, write it there."
                )

    def _is_nobodys(self, key: str, rows: int) -> bool:
        """Return whether the key can stand in a message. That of a few rows may be a person's name."""
        is_usual = key in self.columns or rows > max(1, self.layouts.total() / 2)
        return is_usual or bool(_AS_PROGRAMS_SPELL.fullmatch(key))
