"""Reads tool calls, their results and the tools' definitions, as each trainer stores them."""

import json
from typing import Any

from trainables.data.chats.parts import plain
from trainables.data.parquet import Struct
from trainables.data.text import Number, unpacked
from trainables.data.tool_calls import WAS_TEXT, call_text

Details = dict[str, Any]


def as_json(value: Any) -> str:
    """Return the JSON of what the trainer's own parser would have given."""
    return plain(json.dumps(_typed(value), ensure_ascii=False, default=str))


def _typed(value: Any) -> Any:
    if isinstance(value, Number):
        return json.loads(value)
    if isinstance(value, list):
        return list(map(_typed, value))
    if isinstance(value, dict):
        is_padded = isinstance(value, Struct)
        return {key: _typed(item) for key, item in value.items() if item is not None or not is_padded}
    return value


def read_calls(stored: Any) -> tuple[str, list[Details]] | None:
    """Return one call or several as text, with the details of each, or None if they are in no known form."""
    calls = unpacked(stored)
    text, details = "", []
    for call in map(unpacked, calls if isinstance(calls, list) else [calls]):
        if not isinstance(call, dict):
            return None
        function = call["function"] if isinstance(call.get("function"), dict) else call
        if not isinstance(function.get("name"), str):
            return None
        given = (function.get(key) for key in ("arguments", "parameters", "input"))
        arguments: Any = next((each for each in given if each not in (None, "")), {})
        details.append({"id": call["id"]} if call.get("id") else {})
        written = as_json(unpacked(arguments))
        # Some templates print such a string as it is. With escapes in it, its values would not be found.
        if isinstance(arguments, str) and "\\u" not in arguments and isinstance(unpacked(arguments), dict):
            written = plain(arguments)
            details[-1][WAS_TEXT] = True
        text += call_text(plain(function["name"]), written)
    return (text, details) if details else None


def read_result(message: dict[str, Any], content: Any, text: str) -> tuple[str, Details]:
    """Return a result and its details. `text` is its content, read as any other turn's."""
    details = {key: message[key] for key in ("name", "tool_call_id") if message.get(key)}
    items = content if isinstance(content, list) else [content]
    is_parts = any(isinstance(item, dict) and item.keys() & {"type", "text", "image"} for item in items)
    is_data = isinstance(content, dict | list) and not is_parts
    return as_json(content) if is_data else text, details


def read_definitions(stored: Any) -> str | None:
    """Return the JSON of a row's tools, or None if they are no list of objects."""
    given = unpacked(stored)
    tools = list(map(unpacked, given if isinstance(given, list) else [given]))
    if not all(isinstance(tool, dict) for tool in tools):
        return None
    if isinstance(stored, str):  # LLaMA-Factory and ms-swift store them as text, and wrap the bare ones
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return as_json(tools) if tools else ""
