"""Finds phone numbers, with or without the country's code and the digits that stand in its place at home."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache

import phonenumbers

from trainables.matching.spelling import Span

# A column's name, or a label in the cell.
_LABEL = re.compile(
    r"phone|mobil|(\b|_)(tel|cell|fax|handy|gsm|msisdn|whatsapp|sms)(\b|_)|tel[eé]fon|телефон", re.IGNORECASE
)
_NATIONAL = re.compile(r"(?:\w{1,10}: ?)?\W?(0\d{2,4}[ /]+\d{5}|\(\d+\))")  # looks like one in any column
_RUN = re.compile(r"\d(?:[\s()./‐-―-]{0,3}\d){6,}")
_IN_CELL = re.compile(rf"\(?(?:\+[ (]?)?{_RUN.pattern}")
_GROUP = re.compile(r"\d+")
_MIN_DIGITS, _MAX_DIGITS = 7, 18
_LONGEST = 15  # digits of one number (ITU-T E.164)


def numbers_of(value: str, column: str) -> dict[str, list[str]]:
    """Return the phone numbers in a table's cell as they are written, each with its national forms."""
    is_labelled = (
        _is_phone_column(column) or _NATIONAL.match(value) or (":" in value and _LABEL.search(value))
    )
    if not is_labelled and "+" not in value:
        return {}
    runs = [run for run in _IN_CELL.findall(value) if is_labelled or "+" in run]
    forms = {number: _national_forms(number) for run in runs for number in _parted(run)}
    return {number: national for number, national in forms.items() if national}


@lru_cache(maxsize=2**6)
def _is_phone_column(column: str) -> bool:
    return _LABEL.search(column) is not None


def _parted(run: str) -> list[str]:
    """Part numbers that only a slash or a space stands between, as it does where the cell had two lines."""
    if len(run) < 2 * _MIN_DIGITS or ("/" not in run and len(_digits(run)) <= _LONGEST):
        return [run]
    cuts = []
    for gap in re.finditer(r" ?/ ?| - |\s", run):
        left, right = run[: gap.start()], run[gap.end() :]
        sizes = len(_digits(left)), len(_digits(right))
        if min(sizes) >= _MIN_DIGITS and (not gap[0].isspace() or sum(sizes) > _LONGEST):
            # Best is a mark, then a number that begins as national ones do, then numbers of one length.
            cuts.append((gap[0].isspace(), right[0] not in "0(", sizes[1] % sizes[0], left, right))
    if not cuts:
        return [run]
    *_, left, right = min(cuts)
    return _parted(left) + _parted(right)


def _national_forms(written: str) -> list[str]:
    """Return a number's digits without the country's code and leading zeros."""
    digits = _digits(written)
    number = digits.lstrip("0")
    if "+" in written or digits.startswith("00"):
        forms = _parsed(number)
    elif len(number) > 10 and digits == number:  # a spreadsheet drops the plus
        forms = [number, *_parsed(number)]
    else:
        forms = [number]
    return [each for each in dict.fromkeys(forms) if len(each) >= _MIN_DIGITS]


def _parsed(international: str) -> list[str]:
    try:
        number = phonenumbers.parse(f"+{international}")
    except phonenumbers.NumberParseException:
        return [international]
    at_home = phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.NATIONAL)
    return [str(number.national_number), _digits(at_home).lstrip("0")]


def numbers_in(text: str) -> Iterator[tuple[str, Span]]:
    """Yield what may be a national number, with its span. Other numbers may stand before or after it.

    The library's own search is too slow for every row, and misses a national number of an unknown country.
    """
    codes = _country_codes()
    for run in _RUN.finditer(text):
        groups = [(_digits(group[0]), *group.span()) for group in _GROUP.finditer(text, *run.span())]
        for first, (_, start, _) in enumerate(groups):
            start -= text[start - 1 : start] in ("+", "(")
            digits = ""
            for group, _, end in groups[first : first + _MAX_DIGITS]:
                digits += group
                if not _MIN_DIGITS <= len(digits) <= _MAX_DIGITS:
                    continue
                number = digits.lstrip("0")
                yield number, (start, end)
                for code in codes.keys() & (number[:1], number[:2], number[:3]):
                    national = number[len(code) :].lstrip("0")
                    yield national, (start, end)
                    if codes[code]:
                        yield codes[code] + national, (start, end)


@cache
def _country_codes() -> dict[str, str]:
    """Return each country's code with what is dialled in its place at home, such as 8 in Russia, but for zeros."""
    return {
        str(code): (phonenumbers.ndd_prefix_for_region(regions[0], True) or "").lstrip("0")
        for code, regions in phonenumbers.COUNTRY_CODE_TO_REGION_CODE.items()
    }


def _digits(text: str) -> str:
    digits = text if text.isdecimal() else "".join(_GROUP.findall(text))
    return digits if digits.isascii() else phonenumbers.normalize_digits_only(digits)
