"""The ways to write a person's name: in either order, without titles or middle names, and in two fields."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import nameparser
import regex

Span = tuple[int, int]

# What a table notes beside a name: [deceased], <ilka@example.org>, " - Sales".
_NOTE = re.compile(r"\[[^\]]*\]|<[^<>]*>|\{[^}]*\}|\s[-–—|]\s.*")
_TWO_WORDS = regex.compile(r"(\p{Lu}\p{Ll}+) (\p{Lu}\p{Ll}+)")


class NameParts(NamedTuple):
    """A name's words, without titles and credentials. A name at birth is the last of the middle names."""

    given: tuple[str, ...]
    middle: tuple[str, ...]
    family: tuple[str, ...]
    nicknames: tuple[str, ...]

    def __repr__(self) -> str:  # it reaches tracebacks and logs
        return "NameParts(...)"


def name_parts(name: str) -> NameParts:
    """Take a name apart. Without a comma, the family name is taken to stand last, but in East Asian scripts."""
    plain = _TWO_WORDS.fullmatch(name)
    if plain and _is_only_a_name(plain[1]) and _is_only_a_name(plain[2]):
        return NameParts((plain[1],), (), (plain[2],), ())
    return _parsed(name)


@lru_cache(maxsize=2**12)
def _parsed(name: str) -> NameParts:
    parsed = nameparser.parse(_NOTE.sub(" ", name).strip() or name)
    parts = parsed.given, f"{parsed.middle} {parsed.maiden}", parsed.family, parsed.nickname
    return NameParts(*(tuple(part.split()) for part in parts))


@cache
def _is_only_a_name(word: str) -> bool:
    """Return whether the parser knows a word as no title, credential or particle."""
    return all(reading.category == "name" for reading in nameparser.Lexicon.default().readings_of(word))


_TITLES = re.compile(
    r"^((mr|mrs|ms|miss|mx|dr|prof|herr|frau|mme)\.?\s+)+|,?\s+(jr|sr|ii|iii|phd|md|dds)\.?$", re.IGNORECASE
)
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hangul}\p{Hiragana}\p{Katakana}ー]{2,}|[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{6,}"
)
_FIELD = re.compile(r"""[:=][\s"'*\\]*([^\W\d_][^"\n,;:=(){}|*\\<]{0,40})(?![^"\n,;:=(){}|*\\<])|(\})""")
_FIELDS_APART = 4
_WORD = r"\p{Lu}[\p{L}\p{M}-]{1,30}"
_AROUND_MIDDLE = regex.compile(rf"(?<!\p{{L}})({_WORD}) (?:(?:\p{{Lu}}\.? ?){{1,2}}|{_WORD}) ({_WORD})")


def is_full_name(name: str) -> bool:
    """Return whether a name has more than a given or a family name. Chinese and others write no space."""
    words = _TITLES.sub("", name).replace(",", " ").split()
    return sum(len(word.strip(".")) > 1 for word in words) > 1 or bool(_UNSPACED.fullmatch("".join(words)))


def name_forms(name: str) -> list[str]:
    bare = _TITLES.sub("", name)
    family, comma, given = bare.partition(",")
    words = (f"{given} {family}" if comma else bare).split()
    if len(words) < 2 or len(words) > 8:
        return [name]
    # The table does not say where the family name begins, as in "van der Berg, Anna".
    forms = [words[cut:] + words[:cut] for cut in range(len(words))]
    if len(words) > 2 and min(len(words[0].strip(".")), len(words[-1].strip("."))) > 1:
        forms += [[words[0], words[-1]], [words[-1], words[0]]]
        forms.append([words[0], *(word[0] for word in words[1:-1]), words[-1]])
    return [name, *map(" ".join, forms)]


def split_names(text: str) -> Iterator[tuple[str, list[Span]]]:
    """Yield what may be a name whose two parts stand apart, with where it stands."""
    fields: list[tuple[str, Span]] = []
    for match in _FIELD.finditer(text):
        if match[2]:  # the next object is another person's
            fields.clear()
            continue
        value = re.split(r"\.\s", match[1])[0].rstrip(" .'")
        span = match.start(1), match.start(1) + len(value)
        yield from ((f"{other} {value}", [where, span]) for other, where in fields[-_FIELDS_APART:])
        fields.append((value, span))
    for around in _AROUND_MIDDLE.finditer(text, overlapped=True):
        yield f"{around[1]} {around[2]}", [around.span()]
