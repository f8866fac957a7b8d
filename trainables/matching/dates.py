"""Finds dates in a text, whichever way they are written."""

import re
from collections.abc import Iterator
from datetime import date
from functools import lru_cache
from typing import NamedTuple

from trainables.matching.calendar_words import is_weekday, months_named
from trainables.matching.spelling import Span, letters_of

_ORDINALS = (
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth "
    "fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"
).split()
_DAYS = {word: day for day, word in enumerate([*_ORDINALS, *(f"twenty{word}" for word in _ORDINALS[:9])], 1)}
_DAYS |= {"thirtieth": 30, "thirtyfirst": 31}

_DAY = rf"(?P<day>\d\d?(?!\d)|(?:twenty|thirty)?[ -]?(?:{'|'.join(_ORDINALS)}|thirtieth)\b)(?:st|nd|rd|th|er|º|°)?"
# Unlike \w, this has the vowel signs of Indian scripts.
_LETTER = r"(?-i:[^\s\d\x00-@\[-`{-¿،\u2000-\u2bff\u3000-\U0010ffff])"
_MONTH = rf"(?P<month>{_LETTER}{{2,14}})(?!{_LETTER})"
_YEAR = r"['’]?(?P<year>\d{4}|\d\d)(?!\d)"
# The words in "9 de marzo de 1987". "9 out of 87" is no day in October.
_GAP = r"[\s,،./*_\\-]{0,4}(?:(?:of(?!\s\d\d\b)|de|del|the|in|m\.)\s|d['’])?"
_SEPARATOR = r"(?:\s?\\?(?:[-./‐-―−年月년월]|tháng|,? ?năm|(?<=ng \d),|(?<=ng 1\d),)\s?|\s)"


def _overlapping(*patterns: str) -> list[re.Pattern[str]]:
    """Each looks ahead, so that what is no date does not hide one that overlaps it."""
    return [re.compile(f"(?=(?P<all>{pattern}))", re.IGNORECASE) for pattern in patterns]


_IN_NUMBERS = _overlapping(
    rf"(?<!\d)(?P<year>\d{{4}}){_SEPARATOR}(?P<month>\d\d?){_SEPARATOR}(?P<day>\d\d?)(?!\d)",
    rf"(?<!\d)(?P<day>\d\d?)(?P<mark>{_SEPARATOR})(?P<month>\d\d?){_SEPARATOR}{_YEAR}",
)
_WITH_NAME = _overlapping(
    rf"(?<![\da-z-])(?!\s){_DAY}{_GAP}{_MONTH}{_GAP}{_YEAR}",
    rf"(?<!{_LETTER}){_MONTH}{_GAP}{_DAY}{_GAP}{_YEAR}",
    rf"(?<!\d)(?P<year>\d{{4}}){_GAP}{_MONTH}{_GAP}{_DAY}",
)
_COMPACT = re.compile(r"\d(?<!\d\d)(?:\d{7}|\d{5})(?!\d)")

# Those patterns are slow, so they are tried only on a text that has these.
_ANY_YEAR = re.compile(r"\d(?<!\d\d)\d(?:\d\d)?(?!\d)")
_THREE_NUMBERS = re.compile(rf"\d{_SEPARATOR}\d\d?{_SEPARATOR}['’]?\d", re.IGNORECASE)
_WORD = re.compile(rf"{_LETTER}{{2,}}")

_ZONE = (
    r"\s?(?:Z|(?-i:[A-Z]{3,5})\b)?(?:\s?[-+]\d\d?(?::?\d\d)?(?!\d))?"  # GMT+0100
    r"(?:\s?[\[(]?\w+/[a-z_/]+[\])]?|\s\([^()\d]+\))?"  # its name
)
_TIME = re.compile(
    r"(?:(?:[T_\s,]|(?<=\d{4}):|[上下]午|午[前後]|오[전후]\s?)+|^)"
    r"(?:\d\d?[:h]\d\d(?::\d\d(?:[.,]\d+)?)?|(?<=T)\d{4,6}|(?:\d\d\.\d\d\.\d\d[.\d]*|\d\d?)(?=\s?[AP]\.?M\b))"
    rf"(?:\s?[AP]\.?\s?M\b\.?)?{_ZONE}|(?<=\d)(?:Z|[-+]\d\d:\d\d)$",
    re.IGNORECASE,
)
_FILLERS = set("at on the um uhr h den a à le las às d г года р r 日 일".split())  # beside a date
_MAX_LENGTH = 100  # of a date with its time and zone


class Written(NamedTuple):
    """One way to read a date in a text."""

    day: date
    span: Span
    order: str = ""  # "day first" or "month first", where the numbers alone stand before the year


@lru_cache(maxsize=2**6)
def dates_in(text: str, compact: bool = True) -> list[Written]:
    """Return every reading of every date: 03/09/87 has four. `compact` ones are 19870309, 09031987 and 870309."""
    found = []
    for pattern in _patterns_for(text):
        for match in pattern.finditer(text):
            year, month, day = match["year"], match["month"], match["day"]
            span, mark = match.span("all"), match.groupdict().get("mark")
            readings = list(_dates(year, month, day))
            found += [Written(each, span, "day first" if mark else "") for each in readings]
            if mark and not ("." in mark and readings):  # those who write dots put the day first
                found += [Written(each, span, "month first") for each in _dates(year, day, month)]
    for match in _COMPACT.finditer(text) if compact else ():
        digits = match[0]
        orders = [(digits[:-4], digits[-4:-2], digits[-2:])]
        if len(digits) == 8:
            orders += [(digits[4:], digits[2:4], digits[:2]), (digits[4:], digits[:2], digits[2:4])]
        found += [Written(each, match.span()) for order in orders for each in _dates(*order)]
    return found


def _patterns_for(text: str) -> list[re.Pattern[str]]:
    if not _ANY_YEAR.search(text):
        return []
    in_numbers = _IN_NUMBERS if _THREE_NUMBERS.search(text) else []
    return in_numbers + _WITH_NAME if any(map(_may_be_month, _WORD.findall(text))) else in_numbers


@lru_cache(maxsize=2**16)
def _may_be_month(word: str) -> bool:
    return bool(
        months_named(word) or (word[:2].lower() in ("st", "nd", "rd", "th", "er") and months_named(word[2:]))
    )


def _dates(year: str, month: str, day: str) -> Iterator[date]:
    day_number = int(day) if day.isdecimal() else _DAYS.get(letters_of(day)[0], 0)
    for month_number in [int(month)] if month.isdecimal() else sorted(months_named(month)):
        for full_year in [int(year)] if len(year) == 4 else [1900 + int(year), 2000 + int(year)]:
            try:
                if 1850 <= full_year < 2100:
                    yield date(full_year, month_number, day_number)
            except ValueError:
                continue


def date_of(value: str, is_date_column: bool) -> list[Written]:
    """Return the readings of a table's value if it is a date and no more, but for a weekday, a time and a zone."""
    if len(value) > _MAX_LENGTH or not (is_date_column or _patterns_for(value)):
        return []
    day = _TIME.sub(" ", value).strip()
    if not is_date_column and re.fullmatch(r"\d\d?([^\d./]\d\d?[^\d./]|[^\W\d]+)\d\d", day):
        return []  # a code such as 12-03-45 or 12SET45
    return [each for each in dates_in(day, is_date_column) if _stands_alone(day, each.span, is_date_column)]


def _stands_alone(text: str, span: Span, is_date_column: bool) -> bool:
    rest = f"{text[: span[0]]} {text[span[1] :]}"
    if any(map(str.isdigit, rest)):
        return False
    words = re.findall(r"\w+(?:-feira)?", rest.lower())
    if is_date_column and len(words) <= 3:  # such as "about"
        return True
    return all(word in _FILLERS or is_weekday(word) for word in words)
