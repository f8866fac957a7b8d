"""The names of months and weekdays in every country's official languages, from Babel."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache

from babel import Locale, localedata
from babel.core import get_global

from trainables.matching.spelling import letters_of

# Large regional languages, and countries with month names of their own.
_OTHERS = "af cy eu gl gu kn ml mr pa te de_AT ar_DZ ar_MA".split()
_MIN_LETTERS = 3


@lru_cache(maxsize=2**16)
def months_named(word: str) -> frozenset[int]:
    """Return the months that a word may name. Listopad is November in Poland, and October in Croatia."""
    letters = letters_of(word)[0]
    # Hebrew writes "in" onto the month.
    return _months().get(letters) or _months().get(letters.removeprefix("ב"), frozenset())


def is_weekday(word: str) -> bool:
    return letters_of(word)[0] in _weekdays()


@cache
def _locales() -> list[Locale]:
    # All of Babel's languages take three times as long to load, and make many more short words months.
    official = {
        language
        for languages in get_global("territory_languages").values()
        for language, facts in languages.items()
        if facts.get("official_status") in ("official", "de_facto_official") and localedata.exists(language)
    }
    return [Locale.parse(language) for language in (*sorted(official), *_OTHERS)]


@cache
def _months() -> dict[str, frozenset[int]]:
    months = defaultdict(set, mrz={3})  # as German Excel writes March
    for locale in _locales():
        for letters, month in _names(locale.months):
            months[letters].add(month)
    # What is a month in English is that month alone.
    english = {letters: {month} for letters, month in _names(Locale("en").months)}
    return {letters: frozenset(numbers) for letters, numbers in (months | english).items()}


@cache
def _weekdays() -> set[str]:
    return {letters for locale in _locales() for letters, _ in _names(locale.days, shortest=1)}


def _names(names: localedata.LocaleDataDict, shortest: int = _MIN_LETTERS) -> Iterator[tuple[str, int]]:
    """Yield the letters of each name, long or short and in a date or alone, with its number."""
    for context in ("format", "stand-alone"):
        for width in ("wide", "abbreviated"):
            for number, name in names[context][width].items():
                for letters in letters_of(name):
                    if len(letters) >= shortest or width == "wide":
                        yield letters, number
