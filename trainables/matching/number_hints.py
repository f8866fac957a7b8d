"""Finds people's ids in a row, and the parts of their long numbers and of their e-mail addresses."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

from trainables.data.chats import Person
from trainables.data.chats.people_table import is_date_column
from trainables.matching.hint import CLEAR, FAINT, FEW, SLIGHT, STRONG, Hint
from trainables.matching.vocabulary import is_ordinary

PERSON_WORDS = (
    "person|people|customer|client|user|patient|employee|member|subject|identity|owner|holder|account"
)
_PART = 6  # digits
_END = 4  # digits, as a masked card shows
_LONG_ID = 5  # digits. A shorter id is also a count, a price or a row's number.
_MAX_PIECES = 8  # of a code, between its dashes
_MAX_DIGITS = 34  # an IBAN's
_BY_CHANCE = 0.05  # of all numbers of a length

_NUMBER = re.compile(r"\d(?:[ ()./-]{0,2}\d){5,}")
_MASKED = re.compile(
    r"(?:[*•…]|\.\.\.|xx|\bend(?:s|ing|et)(?: in| with| auf)?|\b(?:digits|four)(?: are| is)?)[ :-]{0,2}"
    r"(\d{4,5})(?!\d)"
)
_CODE = re.compile(r"[^\W_]+(?:[-_.][^\W_]+)*")
_PIECE = re.compile(r"\d+|[^\W\d_]+")
_LABELLED = re.compile(
    rf"""(?:(?:{PERSON_WORDS}|kunden?|cliente)s?(?:[\s_-]?(?:id|key|number|no|nr|nummer))?[\s"'#:=/._-]{{0,5}}"""
    r"""|\bid[ "'#:=]{1,5})(?:is )?(\d+|(?<![a-z])[a-z]+)(?![^\W_])"""
)
_DIGIT = re.compile(r"\d")
_EMAIL_USER = re.compile(r"([\w.+-]{5,64})@")


def by_chance(count: int, digits: int) -> bool:
    """Return whether any number of so many digits may well be one of `count`."""
    return count > _BY_CHANCE * 10**digits


def _plain(code: str) -> str:
    """Return what is equal in C-017 and c17."""
    return "".join(piece.lstrip("0") or "0" for piece in _PIECE.findall(code.casefold()))


class NumberHints:
    def __init__(self, people: Iterable[Person]) -> None:
        self._ids: dict[str, set[str]] = defaultdict(set)
        self._users: dict[str, set[str]] = defaultdict(set)  # by what stands before the @
        self._numbers: dict[str, list[tuple[str, str]]] = defaultdict(
            list
        )  # with owners, by each of their parts
        for person in people:
            self._ids[_plain(person.id)].add(person.id)
            for column, value in person.values.items():
                for user in _EMAIL_USER.findall(value) if "@" in value else ():
                    if not is_ordinary(user.lower()):
                        self._users[_plain(user)].add(person.id)
                for number in () if is_date_column(column) else _NUMBER.findall(value):
                    self._add_number(_digits(number)[:_MAX_DIGITS], person.id)
        self._sizes = Counter(map(len, self._numbers))
        self._id_sizes = Counter(len(id_) for id_ in self._ids if id_.isdigit())
        self._needs_labels = any(id_.isdigit() or id_.isalpha() for id_ in self._ids)
        self._in_word = lru_cache(maxsize=2**17)(self._hints_in_word)

    def _add_number(self, digits: str, id_: str) -> None:
        entry = digits, id_
        for part in {digits[-_END:], *(digits[at : at + _PART] for at in range(len(digits) - _PART + 1))}:
            self._numbers[part].append(entry)

    def within(self, text: str) -> list[Hint]:
        text = text.casefold()
        hints = [hint for found in filter(None, map(self._in_word, text.split())) for hint in found]
        for label in _LABELLED.findall(text) if self._needs_labels else ():
            if (label.isdigit() or not is_ordinary(label)) and (ids := self._ids.get(_plain(label))):
                hints.append(Hint("id", frozenset(ids), STRONG))
        if not _DIGIT.search(text):
            return hints
        for number in _NUMBER.findall(text):
            hints += self._parts_in(number)
        for digits in _MASKED.findall(text):
            hints += self._part(_digits(digits), is_end=True)
        return hints

    def _hints_in_word(self, word: str) -> list[Hint]:
        return [hint for code in _CODE.findall(word) for hint in self._hints_in_code(code)]

    def _hints_in_code(self, code: str) -> list[Hint]:
        """Return the ids and users among a word's pieces, as in c17_front.png."""
        pieces = list(map(_plain, re.split("[-_.]", code)))
        hints = []
        for first in range(len(pieces)):
            for last in range(first, min(first + _MAX_PIECES, len(pieces))):
                plain = "".join(pieces[first : last + 1])
                if plain in self._ids and (hint := self._id(plain, is_one_piece=first == last)):
                    hints.append(hint)
                if 0 < len(self._users.get(plain, ())) <= FEW:
                    hints.append(Hint("part of a value", frozenset(self._users[plain]), CLEAR, plain))
        return hints

    def _id(self, plain: str, is_one_piece: bool) -> Hint | None:
        """Return the hint of an id that no word such as "customer" stands before."""
        ids = frozenset(self._ids[plain])
        if plain.isdigit():
            if len(plain) < _LONG_ID or (len(plain) < 2 * _END and not is_one_piece):
                return None
            return Hint(
                "id", ids, FAINT if by_chance(self._id_sizes[len(plain)], len(plain)) else CLEAR, plain
            )
        if plain.isalpha() and (len(plain) < 3 or is_ordinary(plain)):
            return None
        return Hint("id", ids, STRONG, plain)

    def _parts_in(self, number: str) -> Iterator[Hint]:
        groups = [_digits(group) for group in re.findall(r"\d+", number)]
        yield from self._part("".join(groups), is_end=False)
        # Other numbers may stand beside it. But its first groups alone are a bank's or an area's code.
        for first in range(len(groups) if len(groups) > 1 else 0):
            for last in range(first, min(first + _MAX_PIECES, len(groups))):
                digits = "".join(groups[first : last + 1])
                if len(digits) >= _PART:
                    yield from self._part(digits, is_end=True)

    def _part(self, digits: str, is_end: bool) -> Iterator[Hint]:
        size = _PART if len(digits) >= _PART else _END
        if digits[-size:] not in self._numbers or len(set(digits.rstrip("0"))) < 2:
            return
        entries = self._numbers[digits[-size:]]
        if size == _PART:  # thousands may share one of its ends
            entries = min(entries, self._numbers.get(digits[:_PART], []), key=len)
        has_it = str.endswith if is_end else str.__contains__
        owners = frozenset(id_ for number, id_ in entries if has_it(number, digits))
        if size == _END and owners:
            is_faint = by_chance(self._sizes[_END], len(digits))
            yield Hint("part of a number", owners, FAINT if is_faint else SLIGHT)
        elif 0 < len(owners) <= FEW:
            is_faint = by_chance(self._sizes[_PART], len(digits))
            yield Hint("part of a number", owners, FAINT if is_faint else CLEAR, digits)


def _digits(text: str) -> str:
    digits = re.sub(r"\D", "", text)
    return digits if digits.isascii() else "".join(str(int(digit)) for digit in digits)
