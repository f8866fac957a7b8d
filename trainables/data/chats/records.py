"""Reads the turns, images and fields of one record."""

from typing import Any

from trainables.data.chats.grounding import GROUNDED, grounded
from trainables.data.chats.layouts import IMAGES, MEDIA, layout_of, messages_of
from trainables.data.chats.parts import MARKER
from trainables.data.chats.tools import as_json, read_definitions
from trainables.data.chats.turns import Parsed, Turns, add_turn, is_filled, is_off, role_of, unlearnt_note
from trainables.data.documents import snake_case
from trainables.data.pictures import IMAGE, looks_like_image
from trainables.data.text import as_text, unpacked
from trainables.data.tool_calls import DETAILS, TOOLS

MAX_CHARACTERS = 1_000_000  # of one row's turns
_VERDICTS = ("label", "kto_tag")  # on the last answer
_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale", "loss")  # of the whole row
_FLAGS = frozenset((*_VERDICTS, *_WEIGHTS))

# What was done to a row. Each completes "N rows ...".
_UNPLACED = (
    f"have more images than {MARKER} marks, though they have some. The rest stand before the first question"
)
_UNANSWERED = "end without an answer. That text counts for whose row it is, and is not trained on"
_UNKNOWN_KEY = "name an image file under a key other than `images` or `image`, and are read without it"


def parse_record(record: dict[str, Any]) -> Parsed:
    """Return the record's turns, or raise ValueError with the cause, which quotes none of its text."""
    layout = layout_of(record)
    if layout is None:
        raise ValueError("no `messages`, no `conversations`, and no question with its answer.")
    for key in MEDIA:
        if record.get(key):
            raise ValueError(f"it has `{key}`, and only text and images are read.")
    parsed = Parsed(layout)
    messages, used = messages_of(record, parsed)
    first_excluded = _first_excluded(record, messages, parsed, used)
    for index, message in enumerate(messages):
        add_turn(message, parsed, index >= first_excluded)
    if not parsed.turns:
        raise ValueError("it has no turns, or only empty ones.")
    if sum(len(text) for _, text in parsed.turns) > MAX_CHARACTERS:
        raise ValueError(f"its turns have more than the limit of {MAX_CHARACTERS:,} characters.")
    if "objects" in record and (filled := grounded(parsed.turns, record["objects"])) != parsed.turns:
        parsed.turns, parsed.trained = filled, grounded(parsed.trained, record["objects"])
        parsed.notes.append(GROUNDED)
        used.append("objects")
    used += _place_images(record, parsed)
    used += _add_tools(record, parsed)
    if parsed.turns[-1][0] != "assistant":
        parsed.notes.append(_UNANSWERED)
    _add_fields({key: value for key, value in record.items() if key not in used}, parsed)
    return parsed


def _first_excluded(record: dict[str, Any], messages: list[Any], parsed: Parsed, used: list[str]) -> int:
    """Return the index of the message from which on the trainer was told to learn nothing."""
    if _FLAGS.isdisjoint(record):
        return len(messages)
    for key in _WEIGHTS:
        if is_off(record.get(key)):
            parsed.notes.append(unlearnt_note(key))
            used.append(key)
            return 0
    for key in _VERDICTS:
        verdict = as_text(record.get(key)).lower()
        # Outside KTO's own layouts, a label of 0 is more likely a class, and its answer was learnt.
        is_flag = verdict in ("true", "false") or key == "kto_tag" or "completion" in record
        if is_flag and verdict in ("true", "1"):
            used.append(key)
        elif is_flag and is_off(verdict):
            parsed.notes.append(unlearnt_note(key))
            used.append(key)
            return max((n for n, message in enumerate(messages) if role_of(message) == "user"), default=0)
    return len(messages)


def _place_images(record: dict[str, Any], parsed: Parsed) -> list[str]:
    """Give each mark its image, and return the key that listed them."""
    key = next((key for key in IMAGES if record.get(key)), None)
    if key is None and not parsed.images:
        return []
    given = unpacked(record[key]) if key else []
    listed = [image for image in (given if isinstance(given, list) else [given]) if image]
    marks = parsed.images.count(None)
    if parsed.images and not marks and len(listed) <= len(parsed.images):
        return [key or ""]  # the parts name their images, and a list beside them names the same
    if marks > len(listed):
        raise ValueError(f"its turns have places for {marks} images, and it names {len(listed)}.")
    if unplaced := len(listed) - marks:
        before = _mark_first_question(parsed.turns, unplaced)
        _mark_first_question(parsed.trained, unplaced)
        parsed.images[before:before] = [None] * unplaced
        parsed.notes += [_UNPLACED] if marks else []
    remaining = iter(listed)
    parsed.images = [next(remaining) if image is None else image for image in parsed.images]
    return [key or ""]


def _mark_first_question(turns: Turns, images: int) -> int:
    """Place images that have no mark, as TRL and ms-swift do. Return how many others stand before them."""
    first = next((n for n, (role, _) in enumerate(turns) if role != "system"), len(turns))
    if first == len(turns) or turns[first][0] != "user":
        turns.insert(first, ("user", ""))
    turns[first] = "user", IMAGE * images + turns[first][1]
    return sum(text.count(IMAGE) for _, text in turns[:first])


def _add_tools(record: dict[str, Any], parsed: Parsed) -> list[str]:
    """Put what the template needs to know of tools before the turns, and return the key that defined them."""
    if parsed.details:
        parsed.trained.insert(0, (DETAILS, as_json(parsed.details)))
    key = "tools" if record.get("tools") else "functions"
    definitions = read_definitions(record[key]) if record.get(key) else None
    if definitions:
        parsed.trained.insert(0, (TOOLS, definitions))
    return [] if definitions is None else [key]


def _add_fields(others: dict[str, Any], parsed: Parsed) -> None:
    """Keep the keys that are no part of the turns, since one of them may say whose row it is."""
    for key, value in others.items():
        if is_filled(value) and snake_case(key) != "split":
            parsed.unread.append(("field", key))
    metadata = unpacked(others.pop("metadata", None))
    for key, value in (metadata | others if isinstance(metadata, dict) else others).items():
        items = value if isinstance(value, list) else [value]  # a row may list several people's ids
        if key not in IMAGES and (text := ", ".join(filter(None, map(as_text, items)))):
            parsed.fields[key] = text
    if not parsed.images and any(map(looks_like_image, parsed.fields.values())):
        parsed.notes.append(_UNKNOWN_KEY)
