"""Says which values are too long or too rare to turn up by chance, and which parts of a cell are such values."""

import re
from collections import Counter
from collections.abc import Sequence

_MIN_CODE = 6  # letters and digits. There are a million such numbers.
_SURE_CODE = 8  # digits, which make a code in any column
_MIN_ADDRESS = 10
_MIN_WORDS = 6
_REPEATS = 1 / 3  # of a column's values. With more, it lists kinds, such as postcodes or tariffs.
_EMAIL = re.compile(r"[^\s@]+@[^\s@]+\.\w+")
_CURRENCY = "(?:[$€£¥₹]|EUR|USD|GBP|CHF)?"
_AMOUNT = re.compile(
    rf"{_CURRENCY} ?-?(?P<whole>\d{{1,3}}(?:[,. ']\d{{3}})+|\d+)(?P<cents>[.,]\d\d?)? ?{_CURRENCY}"
)
_UNIT = re.compile(r" [^\W\d]{1,7}$")
_CHOSEN = re.compile(r"user_?name|login|handle|password|passphrase|token")  # columns of made-up words
_FLAT = re.compile(r"(flat|apartment|apt|suite|unit|room|floor|building|studio)\W+\w+$", re.IGNORECASE)
_STREETS = {"street": "st", "road": "rd", "avenue": "ave", "drive": "dr", "lane": "ln", "boulevard": "blvd"}
_STREETS |= {"court": "ct", "place": "pl", "square": "sq", "strasse": "str"}
_OTHER_WORD = _STREETS | {short: word for word, short in _STREETS.items()}
_STREET_WORD = re.compile(rf"\b(?:{'|'.join(_OTHER_WORD)})\b|str(?:asse|aße)?\b", re.IGNORECASE)
_NUMBER_FIRST = re.compile(rf"\d+\w? (?:\S+ ){{1,3}}?(?:{'|'.join(_OTHER_WORD)})\b", re.IGNORECASE)


def is_code(value: str) -> bool:
    """Return whether a value is an e-mail address, or a number or code that is long enough to be one person's."""
    if _EMAIL.fullmatch(value):
        return True
    digits = "".join(filter(str.isdigit, value))
    letters = sum(map(str.isalpha, value))
    if not letters:
        amount = _AMOUNT.fullmatch(value)
        if amount and amount["cents"]:
            digits = digits[: 1 - len(amount["cents"])]
        # Round sums, 000017 and 111111 are everywhere.
        size = len(digits.strip("0") if len(digits) < 9 and digits.endswith("000") else digits.lstrip("0"))
        return size >= _MIN_CODE - digits.startswith("0") and len(set(digits)) > 1
    has_words = " " in value and re.search(r"[^\W\d_]{2}[a-zß-ÿ]", value)
    is_long = len(digits) + letters >= _MIN_CODE and len(digits) >= 2
    return is_long and not _AMOUNT.fullmatch(value) and (len(digits) >= _SURE_CODE or not has_words)


def rare_values(column: str, values: Sequence[str]) -> set[str]:
    """Return the rare ones among a column's values, of which there is one for each person."""
    counts = Counter(values)
    lists_kinds = len(values) - len(counts) > max(1, _REPEATS * len(values))
    # Among diagnoses, "COVID-19" is no code, and "type 2 diabetes" no street with its number.
    has_numbers = 2 * sum(bool(re.search(r"\d", value)) for value in counts) > len(counts)

    def is_rare(value: str) -> bool:
        if _is_sure_code(value):
            return True
        if lists_kinds:
            return False
        if _CHOSEN.search(column):
            return len(value) >= _MIN_CODE
        return len(value.split()) >= _MIN_WORDS or (has_numbers and (is_code(value) or _is_address(value)))

    return set(filter(is_rare, counts))


def _is_sure_code(value: str) -> bool:
    return is_code(value) and ("@" in value or sum(map(str.isdigit, value)) >= _SURE_CODE)


def _is_address(value: str) -> bool:
    has_both = re.search(r"\d", value) and re.search(r"[^\W\d_]{4}", value)
    return bool(has_both) and sum(map(str.isalnum, value)) >= _MIN_ADDRESS


def short_forms(value: str) -> list[str]:
    """Return what gives a cell away and has other letters, such as one of two numbers, or an address's street."""
    if amount := _AMOUNT.fullmatch(value) or _AMOUNT.fullmatch(_UNIT.sub("", value)):
        whole, cents = amount["whole"].lstrip("0"), (amount["cents"] or "").rstrip("0").rstrip(".,")
        forms = [whole + cents, whole + cents.ljust(3, "0")] if cents else [whole]  # 12.5 is 12.50
        return [form for form in forms if sum(map(str.isdigit, form)) >= 4]
    if _EMAIL.fullmatch(value):
        user, _, domain = value.partition("@")
        return [f"{user} at {domain.replace('.', ' dot ')}"]
    pieces = [piece.strip() for piece in re.split(r"[;|]|, | / ", value)]
    line = next((piece for piece in pieces if not _FLAT.match(piece)), "")
    streets = _streets(line) if _is_address(line) else []
    if len(pieces) == 1:
        return streets
    listed = [item.strip() for item in value.split(";") if len(item.strip()) > 3] if ";" in value else []
    # Beside words, a short code is a postcode, which the neighbours have too.
    codes = pieces if all(map(is_code, pieces)) else filter(_is_sure_code, pieces)
    return [*listed, *codes, *streets]


def _streets(line: str) -> list[str]:
    """Return an address's first line, also without the town, and with Street as St and the other way round."""
    street = _NUMBER_FIRST.match(line)
    forms = [line, street[0]] if street else [line]
    return forms + [
        _STREET_WORD.sub(lambda word: _OTHER_WORD.get(word[0].casefold(), word[0]), form) for form in forms
    ]
