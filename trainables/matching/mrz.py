"""Finds the fields of a passport's, visa's or card's machine-readable zone (ICAO 9303), which nothing parts.

Check digits are not checked, and fillers are not counted: a model that gets those wrong still gives the rest away.
"""

import re
from collections.abc import Iterator

from trainables.matching.spelling import Span

_STATE = "[A-Z][A-Z<]{2}"
_DATES = r"(\d{6})[\d<][MFX<](\d{6})\d"  # of birth and of expiry
_ANY_DATES = re.compile(r"\d{7}[MFX<]\d{7}")
# Each group is a field.
_LINES = [
    re.compile(pattern)
    for pattern in (
        # The kind of document, the state and the name. A card's name has a line of 30 characters to itself.
        rf"(?<![A-Z0-9<])(?:[PVIAC]<|(?=[A-Z0-9<]{{31}})[PVIAC][A-Z]){_STATE}([A-Z]+<[A-Z<]*)",
        # The number, the nationality, the dates and a personal number, on a passport or a visa.
        rf"([A-Z0-9<]{{9}})[\d<]{_STATE}{_DATES}([A-Z0-9<]{{0,14}})",
        # The first line of a card. A number of over nine characters goes on after a filler.
        rf"(?<![A-Z0-9<])[IAC][A-Z0-9<]{_STATE}(?:([A-Z0-9<]{{9}})\d([A-Z0-9<]{{0,15}})|([A-Z0-9]{{9}}<[A-Z0-9]+)\d<)",
        rf"(?<!\d){_DATES}(?:{_STATE}([A-Z0-9<]{{0,11}}))?",
    )
]


def fields_in(text: str) -> Iterator[Span]:
    if "<<" not in text and not _ANY_DATES.search(text):
        return
    for pattern in _LINES:
        for line in pattern.finditer(text):
            yield from (line.span(group) for group in range(1, pattern.groups + 1) if line[group])
