"""The wording of key information extraction: what a model is asked, and how it answers."""

import json
import re
from collections.abc import Mapping, Sequence

_SLOT = re.compile(r"\{(\w+)\}")
_ENTRY = re.compile(r'"([^"\\]+)"\s*:\s*(?:"((?:[^"\\]|\\.)*)("|$)|([\w.]+))')


def extraction_prompt(fields: Sequence[str]) -> str:
    return f"Extract as JSON: {', '.join(fields)}."


def answer_fields(template: str) -> list[str]:
    return _SLOT.findall(template)


def extraction_answer(
    values: Mapping[str, str], template: str | None = None
) -> tuple[str, dict[str, tuple[int, int]]]:
    """Return the values in the template's braces, or else as JSON, and the character range of each."""
    spans: dict[str, tuple[int, int]] = {}
    if template is not None:
        text, *parts = _SLOT.split(template)
        for name, after in zip(parts[::2], parts[1::2], strict=True):
            value = values.get(name, "")
            spans[name] = (len(text), len(text) + len(value))
            text += value + after
        return text, spans
    text = "{"
    for name, value in values.items():
        text += f'{", " if spans else ""}{json.dumps(name, ensure_ascii=False)}: "'
        escaped = json.dumps(value, ensure_ascii=False)[1:-1]
        spans[name] = (len(text), len(text) + len(escaped))
        text += escaped + '"'
    return text + "}", spans


def parse_extraction(output: str) -> dict[str, str]:
    """Return the first value given for each key, also where the JSON is cut short or lies amid prose."""
    values: dict[str, str] = {}
    for name, quoted, _, bare in _ENTRY.findall(output):
        try:
            value = json.loads(f'"{quoted}"', strict=False)
        except ValueError:
            value = quoted
        values.setdefault(name, bare or value)
    return values
