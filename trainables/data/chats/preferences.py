"""Rewrites a row of preference data as an ordinary one, whose answer is the preferred one."""

import os
from typing import Any

from trainables.data.chats.turns import ROLES
from trainables.data.text import unpacked

CHOSEN = ("chosen", "chosen_response", "response_chosen", "preferred_output")
REJECTED = ("rejected", "rejected_response", "response_rejected", "rejected_messages", "non_preferred_output")
PREFERRED = "are preference pairs. The rejected answer is searched, and not trained on"


def as_turns(cell: Any) -> list[Any] | None:
    """Return a cell as a list of messages, or None if it is the content of one."""
    value = unpacked(cell)
    items = value if isinstance(value, list) else [value]
    if isinstance(cell, str):  # an answer may be JSON with a `role` of its own
        is_turns = bool(items) and all(
            isinstance(_role(item), str) and _role(item) in ROLES for item in items
        )
        is_turns = is_turns and all(item.keys() & {"content", "value", "tool_calls"} for item in items)
    else:
        is_turns = any(map(_role, items))
    return items if is_turns else None


def with_chosen(before: list[Any], record: dict[str, Any], key: str) -> list[Any]:
    """Return the whole conversation. `before` holds the messages that the row has beside the answer."""
    chosen = record[key]
    turns = as_turns(chosen)
    if turns is None:
        if not before and isinstance(chosen, str):
            question, chosen = _parted(chosen, record.get("rejected"))
            before = [{"role": "user", "content": question}]
        turns = [{"role": "assistant", "content": chosen}]
    if any(map(_is_question, turns)):  # TRL's implicit prompt: both answers repeat it
        has_system = _role(turns[0]) == "system"
        return turns if has_system else [turn for turn in before[:1] if _role(turn) == "system"] + turns
    if before and _role(before[-1]) in ("assistant", "gpt"):
        return before[:-1] + turns  # `messages` repeats one of the answers
    return before + turns


def _role(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return None
    return turn.get("role") or (turn.get("from") if "value" in turn else None)


def _is_question(turn: Any) -> bool:
    return _role(turn) in ("user", "human")


def _parted(chosen: str, rejected: Any) -> tuple[str, str]:
    """Return the words with which both texts begin, which TRL takes as the prompt, and the rest."""
    shared = os.path.commonprefix([chosen, rejected if isinstance(rejected, str) else ""])  # noqa: RUF071
    end = max(shared.rfind(" "), shared.rfind("\n"), 0)
    return chosen[:end], chosen[end:].lstrip()
