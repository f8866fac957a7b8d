"""Takes a table's cell apart: the values that it lists, and the other ways to write each of them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from trainables.matching.addresses import streets
from trainables.matching.phones import numbers_of
from trainables.matching.rarity import AMOUNT, EMAIL, has_number_and_word, is_code, is_sure_code

_UNIT = re.compile(r" [^\W\d]{1,7}$")
_ONE_WORD = re.compile(r"[\w-]*")
_NEXT_IBAN = r" (?=[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){3})"
_DIGIT = re.compile(r"\d")
# These part any values. The last is a list as JSON or Python writes it.
_LIST_MARK = re.compile(r"""[;|\n•]|:{2,}|^[\[{]["']|["'], ?["']|["'][\]}]$""")
# These stand inside values too, so they part only codes.
_CODE_MARK = re.compile(rf"{_LIST_MARK.pattern}|[,~^\[\]]| (?:[/&+–-]|and|or|und|oder|et|ou) |{_NEXT_IBAN}")
_NOTE = re.compile(r"^[^\W\d][^\d:]{0,20}: *| *\([^\d()]*\)$")  # "old: 481220", "481220 (old)"
_MIN_ITEM = 3  # characters
_MIN_AMOUNT = 4  # digits


class Item(NamedTuple):
    """One value in a cell."""

    text: str
    forms: Sequence[str] = ()  # what gives it away and has other letters, such as an address's street
    phones: Sequence[str] = ()  # its national digits, if it is a phone number
    is_address: bool = False

    def __repr__(self) -> str:  # it reaches tracebacks and logs
        return "Item(...)"


def items_of(value: str, column: str) -> list[Item]:
    """Return the values in a cell, without the marks and labels around them."""
    contacts, rest = _contacts(value, column)
    if contacts:
        codes = filter(is_sure_code, _pieces(rest, _CODE_MARK)) if _DIGIT.search(rest) else ()
        return [*contacts, *map(Item, codes)]
    whole = _item(value, column)
    if whole.forms or _ONE_WORD.fullmatch(value):
        return [whole]
    if len(listed := _pieces(value, _LIST_MARK)) > 1:
        return [_item(each, column) for each in listed if len(each) >= _MIN_ITEM] or [whole]
    return [_item(each, column) for each in _codes(value)] or [Item(value, _first_line(value))]


def _contacts(value: str, column: str) -> tuple[list[Item], str]:
    """Return a cell's e-mail addresses and phone numbers, whatever parts them, and the rest of it."""
    found = []
    for address in EMAIL.findall(value) if "@" in value else ():
        user, _, domain = address.partition("@")
        found.append(Item(address, [f"{user} at {domain.replace('.', ' dot ')}"]))
        value = value.replace(address, ";", 1)
    for number, national in numbers_of(value, column).items():
        found.append(Item(number, phones=national))
        value = value.replace(number, ";", 1)
    return found, value


def _item(text: str, column: str) -> Item:
    if not _DIGIT.search(text):
        return Item(text)
    if amount := AMOUNT.fullmatch(text) or AMOUNT.fullmatch(_UNIT.sub("", text)):
        whole, cents = amount["whole"].lstrip("0"), (amount["cents"] or "").rstrip("0").rstrip(".,")
        forms = [whole + cents, whole + cents.ljust(3, "0")] if cents else [whole]  # 12.5 is 12.50
        if sum(map(str.isdigit, forms[-1])) >= _MIN_AMOUNT:
            return Item(text, [form for form in forms if sum(map(str.isdigit, form)) >= _MIN_AMOUNT])
    if (" " in text or not text.isascii()) and (found := streets(text, column)):
        # Beside words, a short code is a postcode, which the neighbours have too.
        codes = [each for each in _CODE_MARK.split(text) if each.strip().isalnum() and is_sure_code(each)]
        return Item(text, found + codes, is_address=True)
    return Item(text)


def _pieces(value: str, marks: re.Pattern[str]) -> list[str]:
    pieces = (_NOTE.sub("", piece.strip()) for piece in marks.split(value))
    return list(filter(None, pieces))


def _codes(value: str) -> list[str]:
    """Return the codes that a cell lists, or has beside words."""
    pieces = _pieces(value, _CODE_MARK)
    if len(pieces) == 1:
        # Of numbers only those of one length, since a space or a slash also parts a bank's number from the account's.
        halves = re.split("[ /]", pieces[0])
        are_alike = len(set(map(len, halves))) == 1 or not any(map(str.isdigit, halves))
        if are_alike and all(map(is_code, halves)):
            return halves
    if all(map(is_code, pieces)):
        return pieces
    return list(filter(is_sure_code, pieces))


def _first_line(value: str) -> list[str]:
    """Return the start of what may be an address in a form that `streets` does not know."""
    line, comma, _ = value.partition(", ")
    return [line] if comma and has_number_and_word(line) else []
