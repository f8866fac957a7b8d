"""The ways to write a person's name: in either order, without titles or middle names, and in two fields."""

import re
from collections.abc import Iterator

import regex

Span = tuple[int, int]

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
