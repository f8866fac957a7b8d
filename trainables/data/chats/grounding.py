"""Puts a grounding row's labels and boxes in place of their marks, as ms-swift does."""

import re
from typing import Any

from trainables.data.chats.parts import plain
from trainables.data.chats.turns import Turns
from trainables.data.text import as_text, unpacked

_MARKS = re.compile("<ref-object>|<bbox>")
GROUNDED = (
    "have `objects`. Their labels and boxes are read in place of <ref-object> and <bbox>, as plain text"
)


def grounded(turns: Turns, stored: Any) -> Turns:
    objects = unpacked(stored)
    if isinstance(objects, list):  # the older form has an entry for each object
        entries = [entry for entry in objects if isinstance(entry, dict)]
        objects = {
            "ref": [each.get("caption") for each in entries],
            "bbox": [each.get("bbox") for each in entries],
        }
    if not isinstance(objects, dict):
        return turns
    labels = (plain(label) for label in _listed(objects.get("ref")))
    boxes = (plain(f"[{', '.join(map(as_text, _listed(box)))}]") for box in _listed(objects.get("bbox")))

    def filled(mark: re.Match[str]) -> str:
        return next(boxes if mark[0] == "<bbox>" else labels, mark[0])

    return [(role, _MARKS.sub(filled, text)) for role, text in turns]


def _listed(value: Any) -> list[Any]:
    return [item for item in (value if isinstance(value, list) else [value]) if item is not None]
