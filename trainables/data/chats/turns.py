"""Reads one turn of a conversation, both as plain text and as the trainer took it."""

from dataclasses import dataclass, field
from typing import Any

from trainables.data.chats.conversation import UNLEARNT
from trainables.data.chats.images import is_source
from trainables.data.chats.parts import MARKER, kind_of, plain, read_content
from trainables.data.chats.tools import Details, read_calls, read_result
from trainables.data.pictures import IMAGE
from trainables.data.text import as_text
from trainables.data.tool_calls import CALL, RESULT

Turns = list[tuple[str, str]]
_SPEAKERS = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant gpt model bot chatgpt",
    "call": "function_call tool_call",
    "result": "tool function observation tool_response ipython",
}
ROLES = {name: role for role, names in _SPEAKERS.items() for name in names.split()}
THOUGHTS = ("reasoning_content", "thinking", "reasoning", "reasoning_text", "thought", "thoughts")
_CONTENTS = ("content", "value", "text")
_CALLS = ("tool_calls", "function_call")
# The keys by which trainers are told not to learn a turn: by a false value, or by a true one.
_LEARN = (
    "weight loss loss_scale loss_weight loss_mask step_loss_mask label train training trainable learn".split()
)
_MASK = ("mask", "masked")
_PLAIN_TURNS = {"role", "content"}, {"from", "value"}
_READ = {"role", "from", "tool_call_id", *_LEARN, *_MASK}


@dataclass(slots=True)
class Parsed:
    layout: str
    turns: Turns = field(default_factory=list)
    trained: Turns = field(default_factory=list)  # see Conversation.trained
    details: list[Details] = field(default_factory=list)  # of each call and result in `trained`
    images: list[Any] = field(default_factory=list)  # as the record gives them, one for each IMAGE
    fields: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what was done to it; each completes "N rows ..."
    unread: list[tuple[str, str]] = field(default_factory=list)  # "field" or "turn key", and its name


def role_of(message: Any) -> str:
    if not isinstance(message, dict):
        raise ValueError("a turn must be an object with `role` and `content`, or with `from` and `value`.")
    given = message.get("role") or message.get("from")
    role = (isinstance(given, str) and ROLES.get(given)) or ROLES.get(as_text(given).lower())
    if role is None:  # it is not quoted, since a speaker may go by their name
        raise ValueError("a turn's role is missing, or is none of system, user, assistant and tool.")
    return role


def is_off(flag: Any) -> bool:
    return as_text(flag).lower() in ("false", "0", "0.0", "0.00")


def is_filled(value: Any) -> bool:
    return value not in (None, "", [], {})


def unlearnt_note(key: str) -> str:
    return f"have an answer that `{key}` excludes from training. It is searched, and not trained on"


def add_turn(message: Any, parsed: Parsed, is_excluded: bool = False) -> None:
    """Add the message to both lists of turns. With `is_excluded`, the row says that it was not learnt."""
    speaker = role_of(message)
    # A system turn amid the conversation is input like any other, and few chat templates allow it.
    late_system = speaker == "system" and any(role != "system" for role, _ in parsed.turns)
    role = "user" if speaker == "result" or late_system else "assistant" if speaker == "call" else speaker
    content_key = _filled_key(message, _CONTENTS)
    content = message[content_key] if content_key else None
    text = read_content(content, parsed.images, parsed.layout == "llava", role == "assistant")
    calls = None
    if message.keys() not in _PLAIN_TURNS:
        text, calls = _with_other_keys(message, speaker, content_key, text, parsed)
        is_excluded |= role == "assistant" and _is_masked(message, parsed)
    whole = "\n".join(filter(None, [text, plain(calls)])) if calls else text
    if role == "assistant" and IMAGE in whole:
        raise ValueError(f"an answer holds an image or {MARKER}, and only the model's input may.")
    _join(parsed.turns, role, whole)

    if speaker == "result":
        _add_result(message, content, text, parsed)
    elif role == "assistant":
        answer = _with_calls(speaker, content, text, calls, parsed) or whole
        _add_answer(UNLEARNT if is_excluded else role, answer, speaker, parsed)
    elif results := _tool_parts(content, "tool_result"):  # Anthropic's, which stand in the user's turn
        for part in results:
            result = read_content(part.get("content"), []).replace(IMAGE, "")
            _add_result({"tool_call_id": part.get("tool_use_id")}, None, result, parsed)
        _join(parsed.trained, role, _text_beside(results, content, parsed))
    else:
        _join(parsed.trained, role, whole)


def _filled_key(message: dict[str, Any], keys: tuple[str, ...]) -> str:
    for key in keys:
        if message.get(key) is not None:
            return key
    return ""


def _join(turns: Turns, role: str, text: str) -> None:
    if not text.strip():
        return
    if turns and turns[-1][0] == role:  # chat templates want the two sides to alternate
        text = f"{turns.pop()[1]}\n{text}"
    turns.append((role, text))


def _with_other_keys(
    message: dict[str, Any], speaker: str, content_key: str, text: str, parsed: Parsed
) -> tuple[str, Any]:
    """Return the turn's text with its reasoning and its own images, and its calls. Note the keys left over."""
    calls_key, thought_key, images_key = (
        next((key for key in keys if message.get(key)), "")
        for keys in (_CALLS, THOUGHTS, ("images", "image"))
    )
    if not calls_key and message.keys().isdisjoint(_CONTENTS):
        raise ValueError("a turn has neither `content` nor `value`.")
    read = {content_key, calls_key, thought_key, "name" if speaker == "result" else ""}
    if thought_key:
        text = f"<think>{plain(message[thought_key])}</think>{text}"
    if images_key and speaker == "user":  # as Ollama has them
        given = message[images_key]
        images = given if isinstance(given, list) else [given]
        first = len(parsed.images) - text.count(IMAGE)
        if (
            all(map(is_source, images))
            and not any(parsed.images[first:])
            and text.count(IMAGE) <= len(images)
        ):
            text = IMAGE * (len(images) - text.count(IMAGE)) + text
            parsed.images[first:] = images
            read.add(images_key)
    for key, value in message.items():
        if key not in read and key not in _READ and is_filled(value):
            parsed.unread.append(("turn key", key))
    return text, message[calls_key] if calls_key else None


def _is_masked(message: dict[str, Any], parsed: Parsed) -> bool:
    keys = [key for key in _LEARN if is_off(message.get(key))]
    keys += [key for key in _MASK if as_text(message.get(key)).lower() == "true"]
    parsed.notes += map(unlearnt_note, keys)
    return bool(keys)


def _tool_parts(content: Any, kind: str) -> list[dict[str, Any]]:
    if not isinstance(content, list):
        return []
    return [part for part in content if kind_of(part) == "tool" and part.get("type") == kind]


def _text_beside(parts: list[dict[str, Any]], content: Any, parsed: Parsed) -> str:
    return read_content([part for part in content if part not in parts], [], parsed.layout == "llava")


def _with_calls(speaker: str, content: Any, text: str, calls: Any, parsed: Parsed) -> str | None:
    """Return an assistant's text with its calls marked, or None if it has none in a known form."""
    if speaker == "call" and not calls:
        text, calls = "", content if isinstance(content, dict) else text
    elif not calls and (calls := _tool_parts(content, "tool_use")):
        text = _text_beside(calls, content, parsed)
    found = read_calls(calls) if calls else None
    if found is None:
        return None
    parsed.details += found[1]
    return text + found[0]


def _add_answer(role: str, text: str, speaker: str, parsed: Parsed) -> None:
    last_role, last = parsed.trained[-1] if parsed.trained else ("", "")
    if speaker == "call" and text.startswith(CALL) and last_role == role:
        parsed.trained[-1] = role, last + text  # ms-swift gives each call of one turn a message of its own
    elif CALL in text or CALL in last:
        parsed.trained += [(role, text)] if text.strip() else []
    else:
        _join(parsed.trained, role, text)


def _add_result(message: dict[str, Any], content: Any, text: str, parsed: Parsed) -> None:
    result, details = read_result(message, None if IMAGE in text else content, text)
    parsed.trained.append((RESULT, result))
    parsed.details.append(details)
