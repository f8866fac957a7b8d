"""Which words are English ones, and which are well-known names. For other languages, the data has to tell."""

from functools import cache
from typing import Literal

from babel.dates import get_day_names, get_month_names
from nicknames import NickNamer

# Faker's lists lack these, which are also names or lie one letter from one.
_MORE_WORDS = (
    "will can an or on in to do so no me he hi ok oh am pm id pin user assistant human gpt tool json url png "
    "jpg jpeg pdf com org net www http https hello dear thank thanks please sorry sue pat rob don drew grace "
    "joy faith rose dawn frank chase hunt hill lane gray grey stone field ward cash bond rush miles max min "
    "were been does did has had said paid sent got made found gave took went told"
)
_WIDTHS: tuple[Literal["wide", "abbreviated"], ...] = ("wide", "abbreviated")
_ENDINGS = ("s", "es", "d", "ed", "ing", "ly")


@cache
def _words() -> frozenset[str]:
    from faker.providers.lorem.en_US import Provider

    lists = [Provider.word_list, *Provider.parts_of_speech.values(), _MORE_WORDS.split(), calendar_words()]
    return frozenset(word.lower() for words in lists for word in words)


@cache
def calendar_words() -> frozenset[str]:
    names = [get(width, locale="en") for get in (get_month_names, get_day_names) for width in _WIDTHS]
    return frozenset(name.lower() for each in names for name in each.values())


def is_ordinary(word: str) -> bool:
    """Return whether a word in lower case is a usual English one."""
    bare = (word.removesuffix(ending) for ending in _ENDINGS)
    return word in _words() or any(len(stem) > 2 and stem in _words() for stem in bare)


@cache
def known_names() -> tuple[frozenset[str], frozenset[str]]:
    """Return usual given names and family names, in lower case."""
    from faker.providers.person.en_US import Provider

    return frozenset(map(str.lower, Provider.first_names)), frozenset(map(str.lower, Provider.last_names))


@cache
def nicknames_of(given: str) -> set[str]:
    """Return bob for robert, and robert for bob."""
    return _nicknamer().nicknames_of(given) | _nicknamer().canonicals_of(given)


_nicknamer = cache(NickNamer)
