"""Finds what makes a row unsure: a part of a name or of a number, an id, or a value that few people have.

Leaving a stranger's row out costs little, and training on the person's row undoes the erasure. So a word counts
unless the row or the data shows that it means something else. The rules are ours, and docs/data.md states them.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache

from trainables.data.chats import Person
from trainables.matching.hint import CLEAR, FAINT, FEW, SLIGHT, Hint, Owners
from trainables.matching.mentions import Mention, ValueIndex
from trainables.matching.name_hints import NameHints
from trainables.matching.number_hints import NumberHints, by_chance
from trainables.matching.spelling import letters_of, readings
from trainables.matching.vocabulary import is_ordinary

_MIN_LETTERS, _MIN_DIGITS = 3, 4  # of a value. A shorter one, such as "no" or 42, stands in any row.
_SOME_ROWS = 10
_MANY_ROWS, _VERY_MANY_ROWS = 0.05, 0.25  # of all. A family name itself is given up last.
_PLACE = re.compile(r"(^|_)(city|town|state|region|country|ort|stadt|ville|ciudad)(_|$)")
_FEW_NEIGHBOURS = 0.05  # of the people
_MAY_BE_ENCODED = re.compile(r"[^\n -~]|[\\&%]")
_SPELT_OUT = re.compile(r"\b[^\W\d_](?:[ .-][^\W\d_]\b){3,}")
_KOREAN_TITLE = re.compile(" (?=씨|님|선생|고객)")


class HintIndex:
    """Looks for everyone's hints at once."""

    def __init__(self, people: Collection[Person], index: ValueIndex) -> None:
        self._index, self._people = index, len(people)
        self._names = NameHints(people)
        self._numbers = NumberHints(people)
        values = {value for person in people for value in person.values.values()}
        self._sizes = Counter(len(value) for value in values if value.isdigit())
        self._of_value, self._of_name = cache(self._hint_of_value), cache(self._hint_of_name)
        self._explains = cache(self._explains_its_words)

    def within(self, texts: Mapping[str, Sequence[Mention]], about: Owners) -> tuple[Hint, ...]:
        """Return the hints in a row, given its texts with what the index finds there, and whose it surely is."""
        hints: list[Hint | None] = []
        rests = []
        for text, mentions in texts.items():
            if not mentions:
                rests.append(text)
                continue
            settled = [each for each in mentions if self._index.is_rare(each.value)]
            for each in mentions:
                if each.column == "name":
                    hints.append(self._of_name(each.value))
                elif about.isdisjoint(each.owners) and not _is_within(each, settled):
                    hints.append(self._of_value(each.value, each.column, each.owners))
            rests.append(
                _without(text, [each for each in mentions if self._explains(each.value, each.column)])
            )
        rest = _readable("\n".join(rests))
        hints += self._names.within(rest, about) + self._numbers.within(rest)
        return tuple(hint for hint in dict.fromkeys(hints) if hint and not hint.owners <= about)

    def _explains_its_words(self, value: str, column: str) -> bool:
        """Return whether a word within this value means nobody else, as in a full name or an e-mail address."""
        if _PLACE.search(column):  # Port Daniel is a town, and Jackson may be a person
            return not self._names.words.is_family_name(value) and not self._names.words.is_given_name(value)
        is_prose = column != "name" and " " in value and not any(map(str.isdigit, value))
        return self._index.is_rare(value) and not is_prose

    def _hint_of_name(self, name: str) -> Hint | None:
        owners = self._names.words.nicknamed(name)
        return Hint("nickname", owners, CLEAR) if owners else None

    def _hint_of_value(self, value: str, column: str, owners: tuple[str, ...]) -> Hint | None:
        letters = letters_of(value)[0]
        is_short = len(letters) < (_MIN_DIGITS if letters.isdigit() else _MIN_LETTERS)
        if len(owners) > FEW or is_short or is_ordinary(letters):
            return None
        # Thousands live in a town, so only a long table can show that few of its people do.
        if _PLACE.search(column) and len(owners) > _FEW_NEIGHBOURS * self._people:
            return None
        is_faint = value.isdigit() and by_chance(self._sizes[len(value)], len(value))
        return Hint("value", frozenset(owners), FAINT if is_faint else SLIGHT, letters, may_be_common=True)


def _is_within(mention: Mention, others: Iterable[Mention]) -> bool:
    start, end = mention.span
    return any(each.span[0] <= start and end <= each.span[1] for each in others)


def _without(text: str, mentions: Iterable[Mention]) -> str:
    pieces, done = [], 0
    for start, end in sorted(each.span for each in mentions):
        if start >= done:
            pieces.append(text[done:start])
        done = max(done, end)
    return " ~ ".join([*pieces, text[done:]])


def _readable(text: str) -> str:
    """Return a text in which a name is one word, though it was escaped or spelt out."""
    if _MAY_BE_ENCODED.search(text):
        # Each reading counts, since the \n in scans\novak.png is no line end.
        text = _KOREAN_TITLE.sub("", "\n".join(readings(text)))
    return _SPELT_OUT.sub(lambda letters: letters[0][::2], text)


def without_common(hints: Sequence[tuple[Hint, ...]], about: Sequence[Owners]) -> list[tuple[Hint, ...]]:
    """Return each row's hints, but for those whose word the data shows to be no sign of a person."""
    rows: Counter[Hint] = Counter()
    others: dict[Hint, set[str]] = defaultdict(set)  # the people in whose own rows it stands
    for found, ids in zip(hints, about, strict=True):
        rows.update(found)
        for hint in found if ids else ():
            if hint.word and ids.isdisjoint(hint.owners):
                others[hint] |= ids
    people = len(frozenset().union(*about))

    @cache
    def judged(hint: Hint) -> Hint | None:
        has_spread = len(others.get(hint, ())) > FEW + len(hint.owners)
        if has_spread and (hint.may_be_common or len(others[hint]) > people / 2):
            return None
        if not hint.may_be_common or rows[hint] <= _SOME_ROWS:
            return hint
        share = _MANY_ROWS if hint.weight < CLEAR else _VERY_MANY_ROWS
        return None if rows[hint] > share * len(hints) else hint._replace(weight=FAINT)

    return [tuple(filter(None, map(judged, found))) for found in hints]
