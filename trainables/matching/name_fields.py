"""Finds a given and a family name that stand in two fields: of a form, a table, JSON or XML."""

import re
from collections.abc import Iterator
from itertools import islice

from trainables.matching.spelling import Span

Field = tuple[str, Span]

_TWO_FIELDS = re.compile(r"[:=|>\t\n][^:=|>\t\n]*[:=|>\t\n]")
_ENDS = r'"\n\t,;:=(){}\[\]|*\\<'  # a field's value
_VALUE = rf"(?P<value>[^\W\d_](?:\\u\w{{4}}|[^{_ENDS}]){{0,40}})(?![^{_ENDS}])"
# A value, or the end of a record: the next object, or the next element after one that holds others.
_FIELD = re.compile(rf"""(?:[:=][\s"'*\\\[]*|<(?P<tag>[\w:.-]+)[^<>]*>\s*){_VALUE}|\}}|</[^<>]*>\s*(?=</)""")
_CELL = re.compile(rf"(?:^|[|\t])[ *]*{_VALUE}")
_FIELDS_APART = 4

_GIVEN = (
    r"(?:given|first|fore|christian)[ _-]?names?|given|first|fname|vornamen?|pr[eé]noms?|nombres?|nome|voornaam"
    r"|imi[eę]|jm[eé]no|f[oö]rnamn|fornavn|etunimi|имя"
)
_FAMILY = (
    r"(?:family|last|sur)[ _-]?names?|family|last|lname|(?:nach|familien|zu)name|nom|apellidos?|cognome|sobrenome"
    r"|achternaam|nazwisko|p[rř][ií]jmen[ií]|efternamn|ef?t?ternavn|sukunimi|фамилия"
)
_LABEL = re.compile(rf"(?<![^\W\d_])(?:(?P<given>{_GIVEN})|{_FAMILY})(?![^\W\d_])", re.IGNORECASE)
_CLOSING_TAG = re.compile(r"</[^<>]*$")
_IS_A_VALUE = re.compile(r"""[:=]\s*["'][\w-]*$""")
# What follows a label: the rest of its tag, tags and keys, and the texts among them.
_PIECE = re.compile(
    rf"""^[^<>\n]*>|<[^<>]*>|\w[\w -]{{0,40}}["'\\]*\s*[:=]|(?P<value>[^\W\d_](?:\\u\w{{4}}|[^{_ENDS}]){{0,40}})"""
)
_REACH = 200  # characters from a label to its value


def pairs_in(text: str) -> Iterator[tuple[Field, Field]]:
    """Yield the pairs of fields that may be one person's name."""
    if not _TWO_FIELDS.search(text):
        return
    for record in (*_records(text), *_table_rows(text)):
        for position, field in enumerate(record):
            yield from ((other, field) for other in record[max(position - _FIELDS_APART, 0) : position])
    yield from _labelled(text)


def _field(match: re.Match[str], offset: int = 0) -> Field:
    value = match["value"].partition(". ")[0].rstrip(" .'")
    start = offset + match.start("value")
    return value, (start, start + len(value))


def _records(text: str) -> Iterator[list[Field]]:
    """Yield the values of each object or element, whatever they are called."""
    record: list[Field] = []
    tags: list[str] = []
    for match in _FIELD.finditer(text):
        # A tag that comes round again is the next person's. The cells of a row all have one tag.
        if not match["value"] or (match["tag"] in tags and match["tag"] != tags[-1]):
            yield record
            record, tags = [], []
        if match["value"]:
            record.append(_field(match))
            tags += filter(None, [match["tag"]])
            del tags[:-_REACH]
    yield record


def _table_rows(text: str) -> Iterator[list[Field]]:
    if "|" in text or "\t" in text:
        for line in re.finditer(".+", text):
            yield [_field(cell, line.start()) for cell in _CELL.finditer(line[0])]


def _labelled(text: str) -> Iterator[tuple[Field, Field]]:
    """Pair what is labelled as a given name with the family name, however far apart or deeply nested they are."""
    labels = [each for each in _LABEL.finditer(text) if not _is_before(_CLOSING_TAG, text, each.start())]
    record: dict[bool, Field] = {}  # by whether it is the given name
    for number, label in enumerate(labels, 1):
        start = label.end()
        end = min(labels[number].start() if number < len(labels) else len(text), start + _REACH)
        if _is_before(_IS_A_VALUE, text, label.start()):  # {"text": "Ilka", "label": "given_name"}
            start = text.rfind("{", max(start - _REACH, 0), start) + 1 or start
        fields = (_field(piece, start) for piece in _PIECE.finditer(text[start:end]) if piece["value"])
        # "type": "string" may stand before the value.
        first = sorted(
            islice(fields, _FIELDS_APART), key=lambda field: field[0].islower() or _is_label(field)
        )
        if first:
            record[bool(label["given"])] = first[0]
        if len(record) == 2:
            yield record[True], record[False]
            record = {}


def _is_label(field: Field) -> bool:
    return _LABEL.search(field[0]) is not None


def _is_before(pattern: re.Pattern[str], text: str, position: int) -> bool:
    return pattern.search(text, max(position - 30, 0), position) is not None
