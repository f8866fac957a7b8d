"""Finds phone numbers in a text, with or without the country's code and the zero that stands in its place."""

import re
from collections.abc import Iterator

_COLUMN = re.compile(r"phone|mobil|(^|_)(tel|cell|fax|handy|gsm|msisdn|whatsapp)(_|$)|tel[eé]fon")
_NUMBER = re.compile(r"(?P<number>\(?\+?[\d\s()./‐-―-]{7,30}?)\s*((x|ext\.?|#)\s*\d{1,6})?", re.IGNORECASE)
# No country's code begins with another's (ITU-T E.164), so the first digits say how long it is.
_COUNTRY = re.compile(r"[17]|2[07]|3[0-469]|4[013-9]|5[1-8]|6[0-6]|8[1246]|9[0-58]|\d{3}")
_RUN = re.compile(r"\d(?:[\s()./‐-―-]{0,3}\d){6,}")
_MIN_DIGITS, _MAX_DIGITS = 7, 18


def national_numbers(value: str, column: str) -> list[str]:
    """Return a table's value without the country's code and leading zeros, if it is a phone number."""
    match = _NUMBER.fullmatch(value)
    has_plus = value.lstrip("(").startswith("+")
    if not match or not (
        has_plus or _COLUMN.search(column) or re.match(r"0\d{2,4}[ /]+\d{5}|\(\d+\)", value)
    ):
        return []
    digits = _digits(match["number"])
    number = digits.lstrip("0")
    if has_plus or digits.startswith("00"):
        numbers = [_without_country(number)]
    else:  # a spreadsheet drops the plus
        numbers = [number, _without_country(number)] if len(number) > 10 and digits == number else [number]
    return [each for each in numbers if len(each) >= _MIN_DIGITS]


def numbers_in(text: str) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield what may be a national number, with its span. Other numbers may stand before or after it."""
    for run in _RUN.finditer(text):
        groups = [(_digits(group[0]), group.span()) for group in re.finditer(r"\d+", run[0])]
        for first, (_, (start, _)) in enumerate(groups):
            start += run.start()
            start -= text[start - 1 : start] in ("+", "(")
            digits = ""
            for group, (_, end) in groups[first : first + _MAX_DIGITS]:
                digits += group
                if _MIN_DIGITS <= len(digits) <= _MAX_DIGITS:
                    number = digits.lstrip("0")
                    yield number, (start, run.start() + end)
                    yield _without_country(number), (start, run.start() + end)


def _digits(text: str) -> str:
    digits = re.sub(r"\D", "", text)
    return digits if digits.isascii() else "".join(str(int(digit)) for digit in digits)


def _without_country(number: str) -> str:
    code = _COUNTRY.match(number)
    return number[code.end() :].lstrip("0") if code else number
