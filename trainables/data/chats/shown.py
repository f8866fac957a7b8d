"""Writes a conversation as it is read, in the layout `messages`."""

import json
from typing import Any

from trainables.data.chats.conversation import UNLEARNT, Conversation
from trainables.data.chats.parts import MARKER
from trainables.data.pictures import IMAGE
from trainables.data.tool_calls import DETAILS, TOOLS, split_calls


def as_shown(row: Conversation) -> dict[str, Any]:
    """Return the row's `messages`, and its `tools` if it has some."""
    messages: list[dict[str, Any]] = []
    shown: dict[str, Any] = {"messages": messages}
    for role, text in row.trained:
        if role == TOOLS:
            shown["tools"] = json.loads(text)
        elif role != DETAILS:
            messages.append(_message(role, text))
    return shown


def _message(role: str, text: str) -> dict[str, Any]:
    said, calls = split_calls(text)
    message: dict[str, Any] = {"role": role, "content": said.replace(IMAGE, MARKER)}
    if calls:
        functions = ({"name": call.name, "arguments": call.arguments} for call in calls)
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return message | {"role": "assistant", "weight": 0} if role == UNLEARNT else message
