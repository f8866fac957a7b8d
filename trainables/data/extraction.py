"""The wording of key information extraction: what a model is asked, and how it answers."""

import json
import re
from collections.abc import Mapping, Sequence

_ENTRY = re.compile(r'"([^"\\]+)"\s*:\s*(?:"((?:[^"\\]|\\.)*)("|$)|([\w.]+))')


def extraction_prompt(fields: Sequence[str]) -> str:
    return f"Extract as JSON: {', '.join(fields)}."


def extraction_answer(values: Mapping[str, str]) -> tuple[str, dict[str, tuple[int, int]]]:
    """The values as one JSON object, and the character range of each in it."""
    text = "{"
    spans: dict[str, tuple[int, int]] = {}
    for name, value in values.items():
        text += f'{", " if spans else ""}{json.dumps(name, ensure_ascii=False)}: "'
        written = json.dumps(value, ensure_ascii=False)[1:-1]
        spans[name] = (len(text), len(text) + len(written))
        text += written + '"'
    return text + "}", spans


def parse_extraction(output: str) -> dict[str, str]:
    """The first value given for each key, also where the JSON is cut short or lies amid prose."""
    values: dict[str, str] = {}
    for name, quoted, _, bare in _ENTRY.findall(output):
        try:
            value = json.loads(f'"{quoted}"', strict=False)
        except ValueError:
            value = quoted
        values.setdefault(name, bare or value)
    return values
