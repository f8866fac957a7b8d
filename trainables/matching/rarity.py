"""Says which values are too long or too rare to turn up by chance."""

import re
from collections import Counter
from collections.abc import Container, Sequence

_MIN_CODE = 6  # letters and digits. There are a million such numbers.
_SURE_CODE = 8  # digits, which make a code in any column
_MIN_ADDRESS = 10
_MIN_WORDS = 6
_REPEATS = 1 / 3  # of a column's values. With more, it lists kinds, such as postcodes or tariffs.
EMAIL = re.compile(r"""(?<![^\s,;:|/<>()\[\]"'])[^\s@,;:|/<>()\[\]"'][^\s@,;:|/<>()\[\]"]*@[\w.-]+\.\w+""")
_CURRENCY = "(?:[$€£¥₹]|EUR|USD|GBP|CHF)?"
AMOUNT = re.compile(
    rf"{_CURRENCY} ?-?(?P<whole>\d{{1,3}}(?:[,. ']\d{{3}})+|\d+)(?P<cents>[.,]\d\d?)? ?{_CURRENCY}"
)
_DIGIT = re.compile(r"\d")
_CHOSEN = re.compile(r"user_?name|login|handle|password|passphrase|token")  # columns of made-up words


def is_code(value: str) -> bool:
    """Return whether a value is an e-mail address, or a number or code that is long enough to be one person's."""
    if "@" in value and EMAIL.fullmatch(value):
        return True
    digits = "".join(filter(str.isdigit, value))
    letters = sum(map(str.isalpha, value))
    if not letters:
        amount = AMOUNT.fullmatch(value)
        if amount and amount["cents"]:
            digits = digits[: 1 - len(amount["cents"])]
        # Round sums, 000017 and 111111 are everywhere.
        size = len(digits.strip("0") if len(digits) < 9 and digits.endswith("000") else digits.lstrip("0"))
        return size >= _MIN_CODE - digits.startswith("0") and len(set(digits)) > 1
    has_words = " " in value and re.search(r"[^\W\d_]{2}[a-zß-ÿ]", value)
    is_long = len(digits) + letters >= _MIN_CODE and len(digits) >= 2
    return is_long and not AMOUNT.fullmatch(value) and (len(digits) >= _SURE_CODE or not has_words)


def rare_values(column: str, values: Sequence[str], addresses: Container[str]) -> set[str]:
    """Return the rare ones among a column's values, which are listed once for each person who has them."""
    counts = Counter(values)
    lists_kinds = len(values) - len(counts) > max(1, _REPEATS * len(values))
    # Among diagnoses, "COVID-19" is no code, and "type 2 diabetes" no street with its number.
    has_numbers = 2 * sum(bool(_DIGIT.search(value)) for value in counts) > len(counts)
    is_chosen = _CHOSEN.search(column)

    def is_rare(value: str) -> bool:
        if (value in addresses and not lists_kinds) or is_sure_code(value):
            return True
        if lists_kinds:
            return False
        if is_chosen:
            return len(value) >= _MIN_CODE
        return len(value.split()) >= _MIN_WORDS or (
            has_numbers and (is_code(value) or has_number_and_word(value))
        )

    return set(filter(is_rare, counts))


def is_sure_code(value: str) -> bool:
    return is_code(value) and ("@" in value or sum(map(str.isdigit, value)) >= _SURE_CODE)


def has_number_and_word(value: str) -> bool:
    has_both = re.search(r"\d", value) and re.search(r"[^\W\d_]{4}", value)
    return bool(has_both) and sum(map(str.isalnum, value)) >= _MIN_ADDRESS
