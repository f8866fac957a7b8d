"""Finds dates in a text, whichever way they are written."""

import re
from collections.abc import Iterator
from datetime import date
from typing import NamedTuple

from trainables.matching.spelling import letters_of

# English, German, French, Spanish, Italian, Portuguese, Dutch, Polish and Russian, without accents.
_MONTH_NAMES = (
    "january jan januar janner janvier janv enero ene gennaio janeiro januari stycznia января",
    "february feb februar fevrier fevr fev febrero febbraio fevereiro februari lutego февраля",
    "march mar marz maerz mrz mars marzo marco maart marca марта",
    "april apr avril avr abril abr aprile kwietnia апреля",
    "may mai mayo maggio maio mei maja мая",
    "june jun juni juin junio giugno junho czerwca июня",
    "july jul juli juillet juil julio luglio julho lipca июля",
    "august aug aout agosto ago augustus sierpnia августа",
    "september sep sept septembre septiembre settembre setembro wrzesnia сентября",
    "october oct oktober okt octobre octubre ottobre outubro pazdziernika октября",
    "november nov novembre noviembre novembro listopada ноября",
    "december dec dezember dez decembre diciembre dic dicembre dezembro grudnia декабря",
)
_MONTHS = {name: month for month, names in enumerate(_MONTH_NAMES, 1) for name in names.split()}
_ORDINALS = (
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth "
    "fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"
).split()
_DAYS = {word: day for day, word in enumerate([*_ORDINALS, *(f"twenty{word}" for word in _ORDINALS[:9])], 1)}
_DAYS |= {"thirtieth": 30, "thirtyfirst": 31}

_DAY = (
    rf"(?P<day>\d\d?(?!\d)|(?:twenty|thirty)?[ -]?(?:{'|'.join(_ORDINALS)}|thirtieth))(?:st|nd|rd|th|er|º|°)?"
)
_MONTH = r"(?P<month>[^\W\d_]{3,13})"
_YEAR = r"['’]?(?P<year>\d{4}|\d\d)(?!\d)"
_GAP = r"[\s,./*_\\-]{0,4}(?:(?:of|de|del|the|in)\s)?"
_SEPARATOR = r"(?:\s?\\?[-./‐-―−年月년월]\s?|\s)"
# Each looks ahead, so that what is no date does not hide one that overlaps it.
_PATTERNS = [
    re.compile(f"(?=(?P<all>{pattern}))", re.IGNORECASE)
    for pattern in (
        rf"(?<!\d)(?P<year>\d{{4}}){_SEPARATOR}(?P<month>\d\d?){_SEPARATOR}(?P<day>\d\d?)(?!\d)",
        rf"(?<!\d)(?P<day>\d\d?)(?P<mark>{_SEPARATOR})(?P<month>\d\d?){_SEPARATOR}{_YEAR}",
        rf"(?<![\da-z-])(?!\s){_DAY}{_GAP}{_MONTH}{_GAP}{_YEAR}",
        rf"(?<![^\W\d_]){_MONTH}{_GAP}{_DAY}{_GAP}{_YEAR}",
        rf"(?<!\d)(?P<year>\d{{4}}){_GAP}{_MONTH}{_GAP}{_DAY}",
    )
]
_COMPACT = re.compile(r"(?<!\d)(?:\d{8}|\d{6})(?!\d)")
_TWO_DIGITS = re.compile(r"\d\d")


class Written(NamedTuple):
    """One way to read a date in a text."""

    day: date
    span: tuple[int, int]
    order: str = ""  # "day first" or "month first", where the numbers alone stand before the year


def dates_in(text: str, compact: bool = True) -> Iterator[Written]:
    """Yield every reading of every date: 03/09/87 has four. `compact` ones are 19870309, 09031987 and 870309."""
    if not _TWO_DIGITS.search(text):
        return
    for pattern in _PATTERNS:
        for match in pattern.finditer(text):
            year, month, day = match["year"], match["month"], match["day"]
            span, mark = match.span("all"), match.groupdict().get("mark")
            readings = list(_dates(year, month, day))
            yield from (Written(each, span, "day first" if mark else "") for each in readings)
            if mark and not ("." in mark and readings):  # those who write dots put the day first
                yield from (Written(each, span, "month first") for each in _dates(year, day, month))
    for match in _COMPACT.finditer(text) if compact else ():
        digits = match[0]
        orders = [(digits[:-4], digits[-4:-2], digits[-2:])]
        if len(digits) == 8:
            orders += [(digits[4:], digits[2:4], digits[:2]), (digits[4:], digits[:2], digits[2:4])]
        yield from (Written(each, match.span()) for order in orders for each in _dates(*order))


def _dates(year: str, month: str, day: str) -> Iterator[date]:
    month_number = int(month) if month.isdecimal() else _MONTHS.get("".join(letters_of(month)[:1]), 0)
    day_number = int(day) if day.isdecimal() else _DAYS.get(letters_of(day)[0], 0)
    for full_year in [int(year)] if len(year) == 4 else [1900 + int(year), 2000 + int(year)]:
        try:
            if 1850 <= full_year < 2100:
                yield date(full_year, month_number, day_number)
        except ValueError:
            continue


def date_of(value: str, is_date_column: bool) -> list[Written]:
    """Return the readings of a table's value if it is a date and no more, but for a time of day."""
    day = re.sub(r"[T ]\d\d?:\d\d[\d:.+Z -]*$|[.日일]$", "", value)
    if len(day) > 40 or not day[-1:].isdigit() or (day.isdigit() and not is_date_column):
        return []
    if not is_date_column and re.fullmatch(r"\d\d?\D\d\d?\D\d\d", day) and not re.search("[./]", day):
        return []  # a sort code such as 12-03-45
    return [each for each in dates_in(day, compact=is_date_column) if each.span == (0, len(day))]
