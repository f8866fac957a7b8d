"""The ways to write a person's name: in either order, without titles or middle names, and by a nickname."""

import re
from functools import cache, lru_cache
from typing import NamedTuple

import nameparser
import regex

from trainables.matching.spelling import letters_of

# What a table notes beside a name: [deceased], <ilka@example.org>, " - Sales".
_NOTE = re.compile(r"\[[^\]]*\]|<[^<>]*>|\{[^}]*\}|\s[-–—|/]\s.*")
_BRACKET = re.compile(r"\([^()\d]*\)")
_TWO_WORDS = regex.compile(r"(\p{Lu}\p{Ll}+) (\p{Lu}\p{Ll}+)")
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hangul}\p{Hiragana}\p{Katakana}ー]{2,}|[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{6,}"
)
_GENERATION = re.compile(r"\b(?:jr|sr|ii|iii|iv)\b(?=\.?(?:$|,))", re.IGNORECASE)
_NAME_WORD = regex.compile(r"[\p{Lu}\p{Lo}][\p{L}\p{M}'’.-]*")
_MAX_WORDS = 8
_MAX_GUESSED_WORDS = 6
# The parser's kinds of words.
_NEVER_NAMES = {"salutation", "academic"}
_GIVEN_NAMES = {"given", "familiar", "spelling"}
_LINKS = {"particle", "conjunction"}  # "van", "y"
_JOBS = {"occupation", "modifier", "office"}


class NameParts(NamedTuple):
    """A name's words, without titles and credentials. A name at birth is the last of the middle names."""

    given: tuple[str, ...]
    middle: tuple[str, ...]
    family: tuple[str, ...]
    nicknames: tuple[str, ...]

    def __repr__(self) -> str:  # it reaches tracebacks and logs
        return "NameParts(...)"


@lru_cache(maxsize=2**16)  # the matcher and the hints each take the whole table apart
def name_parts(name: str) -> NameParts:
    """Take a name apart. Without a comma, the family name is taken to stand last, but in East Asian scripts."""
    plain = _TWO_WORDS.fullmatch(name)
    if plain and _is_only_a_name(plain[1]) and _is_only_a_name(plain[2]):
        return NameParts((plain[1],), (), (plain[2],), ())
    return _parsed(name)


def _parsed(name: str) -> NameParts:
    parsed = nameparser.parse(_NOTE.sub(" ", name).strip() or name)
    given = parsed.given
    if not given and parsed.title.isalpha() and _kinds(parsed.title).isdisjoint(_NEVER_NAMES):
        given = parsed.title  # Judge Reinhold is no judge
    parts = given, f"{parsed.middle} {parsed.maiden}", parsed.family, parsed.nickname
    return NameParts(*(tuple(part.split()) for part in parts))


@cache
def _readings(word: str) -> tuple[nameparser.LexiconReading, ...]:
    return nameparser.Lexicon.default().readings_of(word)


def _kinds(word: str) -> set[str]:
    return {reading.kind for reading in _readings(word)}


def _categories(word: str) -> set[str]:
    return {reading.category for reading in _readings(word)}


def _is_only_a_name(word: str) -> bool:
    """Return whether the parser knows a word as no title, credential or particle."""
    return _categories(word) <= {"name", *_GIVEN_NAMES}


def _is_given_name(word: str) -> bool:
    """Return whether the parser knows a word as a given name. An Arabic one may be the father's, and so is none."""
    given = [reading for reading in _readings(word) if reading.kind in _GIVEN_NAMES]
    return bool(given) and not any(language.startswith("ar") for each in given for language in each.languages)


def _words(name: str) -> list[str]:
    given, middle, family, _ = name_parts(name)
    return [*given, *middle, *family]


def _is_spelt_out(word: str) -> bool:
    return len(word.strip(".")) > 1


def is_full_name(name: str) -> bool:
    """Return whether a name has more than a given or a family name. Chinese and others write no space."""
    words = _words(name)
    return sum(map(_is_spelt_out, words)) > 1 or bool(_UNSPACED.fullmatch("".join(words)))


def looks_like_name(value: str) -> bool:
    """Return whether a value of no known column may be a full name, and is no job or phrase."""
    words = _BRACKET.sub(" ", _NOTE.sub(" ", value)).replace(",", " ").split()
    if not 1 < len(words) <= _MAX_GUESSED_WORDS or not _is_spelt_out(words[-1]):
        return False
    for word in words:
        if not _NAME_WORD.fullmatch(word.strip('"')) and (
            word in ("of", "and") or _categories(word).isdisjoint(_LINKS)
        ):
            return False
        if "name" not in _categories(word) and not _kinds(word).isdisjoint(_JOBS):
            return False
    return is_full_name(value)


def name_key(name: str) -> str:
    """Return what is equal in the names of two namesakes, whatever their titles."""
    words = "".join(_words(name))
    if not words or _UNSPACED.match(words):  # where the parser turns the order round only if it finds a space
        return letters_of(name)[-1]
    return letters_of(" ".join([words, *_GENERATION.findall(name)]))[-1]


def name_forms(name: str) -> list[str]:
    """Return the name as it is, and the other ways to write it that have both its ends."""
    words = _words(name)
    if _UNSPACED.fullmatch("".join(words)) and " " not in name.partition("(")[0].strip():
        return list(dict.fromkeys([name, "".join(reversed(words))]))  # the family name stands first
    if len(words) < 2 and len(name.split()) == 2:  # what the parser takes for a title may be a name
        words = name.split()
    if len(words) < 2 or len(words) > _MAX_WORDS:
        return [name]
    # The table does not say where the family name begins, as in "van der Berg, Anna".
    forms = [words[cut:] + words[:cut] for cut in range(len(words))]
    given, middle, family, nicknames = name_parts(name)
    ends = [(list(nicknames), list(family))] if nicknames and family else []
    if len(words) > 2 and _is_spelt_out(words[0]) and _is_spelt_out(words[-1]):
        forms.append([words[0], *(word[0] for word in words[1:-1]), words[-1]])
        ends.append((words[:1], words[-1:]))
        if given and middle and family:
            ends.append((list(given), list(family)))
    for first, last in ends:
        forms += [first + last, last + first]
    in_own_script = [word for word in nicknames if _UNSPACED.fullmatch(word) and not _UNSPACED.match(name)]
    return list(dict.fromkeys([name, *map(" ".join, forms), *in_own_script]))


def short_names(name: str) -> list[str]:
    """Return a name without its last word, which is a second family name in Spain and a patronymic in Russia."""
    words = _words(name)
    if not 2 < len(words) <= _MAX_WORDS:
        return []
    first, *between, _ = words
    while between and not _categories(between[-1]).isdisjoint(_LINKS):
        between.pop()
    forms = []
    for rest in (between, between[-1:]):
        is_spelt_out = rest and _is_spelt_out(first) and _is_spelt_out(rest[-1])
        # Mary Ann is no more than a given name.
        if is_spelt_out and not (_is_given_name(first) and _is_given_name(rest[-1])):
            forms += [[first, *rest], [*rest, first]]
    return list(dict.fromkeys(map(" ".join, forms)))
