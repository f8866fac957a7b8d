"""Lists every string of a record as it is stored, so that a person is found in any field."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from trainables.data.chats.images import BASE64
from trainables.data.text import as_text, unpacked

# They stand in every row of their layout, and so say nothing of whose it is.
_LAYOUT_KEYS = frozenset("messages conversations role from content value type text".split())
_LAYOUT_WORDS = frozenset("system user assistant human gpt tool text image image_url function".split())
_KINDS = ("role", "from", "type")
_EMBEDDED = re.compile(r"data:image/[\w.+-]+;base64,[\w+/=%\\-]+", re.IGNORECASE)
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\[nrt"/\\])+')


def stored_strings(record: dict[str, Any], turns: Iterable[tuple[str, str]]) -> tuple[str, ...]:
    """Return the keys, texts and numbers, without images' bytes and the texts that are one of the turns."""
    found: dict[str, None] = {}
    pending: list[Any] = [record]
    for value in pending:  # it grows: JSON in strings may be nested deeper than Python recurses
        if isinstance(value, dict):
            for key, item in value.items():
                if key not in _LAYOUT_KEYS:
                    pending.append(key)
                if not (key in _KINDS and isinstance(item, str) and item in _LAYOUT_WORDS):
                    pending.append(item)
        elif isinstance(value, str):
            found[text := _without_images(value)] = None
            if (inner := unpacked(value)) is not value:
                pending.append(inner)
            elif "\\" in text and _ESCAPES.search(text):  # JSON amid other text
                pending.append(_ESCAPES.sub(_unescaped, text))
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, bytes):
            with suppress(UnicodeDecodeError):  # as an image's bytes raise
                pending.append(value.decode())
        elif not isinstance(value, bool):
            found[as_text(value)] = None
    found.pop("", None)
    for _, text in turns:
        found.pop(text, None)
    return tuple(found)


def _without_images(text: str) -> str:
    if BASE64.fullmatch(text) and " " not in text:
        return ""
    return _EMBEDDED.sub(" ", text) if ";base64," in text else str(text)


def _unescaped(escapes: re.Match[str]) -> str:
    return str(json.loads(f'"{escapes[0]}"'))
