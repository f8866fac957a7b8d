"""Finds a record's messages, in each layout that trainers take."""

from functools import lru_cache
from typing import Any

from trainables.data.chats.parts import plain
from trainables.data.chats.preferences import CHOSEN, PREFERRED, REJECTED, as_turns, with_chosen
from trainables.data.chats.turns import ROLES, Parsed, role_of
from trainables.data.documents import field_name, snake_case
from trainables.data.pictures import looks_like_image
from trainables.data.text import unpacked

CAPTION_PROMPT = "Describe this image."
LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "question", "instruction", "query")
_ANSWERS = ("completion", "answer", "response", "output")
_CAPTIONS = ("text", "caption")
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "sys_prompt")
_CONTEXTS = ("instruction", "context", "contexts", "passage")  # they stand before the question
_THOUGHTS = ("reasoning", "reasoning_content", "thinking", "chain_of_thought", "cot", "complex_cot")
IMAGES = ("images", "image", "image_url", "image_paths", "file_names", "file_name")
MEDIA = ("video", "videos", "audio", "audios")
TEXT_KEYS = (*LISTS, *_QUESTIONS, *_CAPTIONS, *CHOSEN, "output")
_KNOWN = {*TEXT_KEYS, *_ANSWERS, *_SYSTEMS, *_CONTEXTS, *_THOUGHTS, *IMAGES, *MEDIA, *REJECTED}
_KNOWN |= {"input", "history", "tools", "functions", "objects", "metadata", "label", "kto_tag"}
_CAPTIONED = f"have a caption and no question, so they are read as answers to '{CAPTION_PROMPT}'"


def with_usual_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record without nulls, and with `Question` and the like in lower case."""
    usual = {}
    for key, value in record.items():
        name = _usual_key(key)
        if name is None:  # such as `File` or `image_path`
            is_image = isinstance(value, str) and looks_like_image(value) and field_name(key) == "file_name"
            name = "file_name" if is_image and "file_name" not in record else key
        if value is not None:
            usual[name] = value
    if "preferred_output" in usual and isinstance(given := unpacked(usual.get("input")), dict):
        del usual["input"]
        return given | usual  # OpenAI keeps the messages and the tools there
    return usual


@lru_cache(maxsize=2**12)
def _usual_key(key: str) -> str | None:
    name = snake_case(key)
    return name if name in _KNOWN else None


def layout_of(record: dict[str, Any]) -> str | None:
    """Return the name of the record's layout, or None if it holds no turns."""
    if "messages" in record:
        return "messages"
    if _first(record, LISTS):
        return "llava" if "image" in record else "sharegpt"
    if _first(record, CHOSEN) and (_first(record, REJECTED) or _first(record, _QUESTIONS)):
        return "messages"
    has_answer = _question_key(record) and _first(record, _ANSWERS)
    if "file_name" in record or "file_names" in record:
        return "imagefolder" if has_answer or _first(record, _CAPTIONS) else None
    if has_answer:
        return "messages" if "prompt" in record else "questions"
    return "imagefolder" if _first(record, _CAPTIONS) and _first(record, IMAGES) else None


def messages_of(record: dict[str, Any], parsed: Parsed) -> tuple[list[Any], list[str]]:
    """Return the record's turns as a list of messages, and the keys that held them."""
    chosen, rejected = (next((key for key in keys if record.get(key)), None) for keys in (CHOSEN, REJECTED))
    if key := _first(record, LISTS):
        messages, used = _listed(record[key], key), [key]
    else:
        messages, used = _from_columns(record, parsed, has_answer=not chosen)
    # Beside a whole conversation, a lone `chosen` is some other field.
    if chosen and (rejected or not key or not messages or role_of(messages[-1]) != "assistant"):
        messages = with_chosen(messages, record, chosen)
        used.append(chosen)
    if rejected:
        parsed.notes.append(PREFERRED)
        used.append(rejected)
    system = next((key for key in _SYSTEMS if record.get(key)), None)
    if system and not (messages and role_of(messages[0]) == "system"):
        return [{"role": "system", "content": record[system]}, *messages], [*used, system]
    return messages, used


def _first(record: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    for key in keys:
        if key in record:
            return key
    return None


def _question_key(record: dict[str, Any]) -> str | None:
    return _first(record, (*_QUESTIONS, "input"))


def _listed(cell: Any, key: str) -> list[Any]:
    turns = unpacked(cell)
    if isinstance(turns, dict) and all(isinstance(column, list) for column in turns.values()):
        # Hugging Face's datasets stores a sequence of objects as an object of lists.
        turns = [dict(zip(turns, cells, strict=False)) for cells in zip(*turns.values(), strict=False)]
    if not isinstance(turns, list):
        raise ValueError(f"`{key}` must be a list of turns.")
    return [message for turn in turns for message in _sides(turn)]


def _sides(turn: Any) -> list[Any]:
    """Return a turn as messages. ms-swift also writes both sides in one, as {"human": ..., "assistant": ...}."""
    if not isinstance(turn, dict) or "assistant" not in turn or not turn.keys() <= ROLES.keys():
        return [turn]
    roles = sorted(turn, key=lambda role: (role != "system", role == "assistant"))
    return [{"role": role, "content": turn[role]} for role in roles]


def _from_columns(record: dict[str, Any], parsed: Parsed, has_answer: bool) -> tuple[list[Any], list[str]]:
    question, answer = _question_key(record), _first(record, _ANSWERS)
    if has_answer and (question is None or answer is None):
        caption = _first(record, _CAPTIONS) or ""
        question = _first(record, _QUESTIONS)
        parsed.notes += [] if question else [_CAPTIONED]
        asked = _said("user", record[question] if question else CAPTION_PROMPT)
        return asked + _said("assistant", record.get(caption)), [question or "", caption]
    if question is None:
        return [], []
    messages, used = _asked(record, question)
    if not has_answer or answer is None:
        return messages, used
    said = _said("assistant", record[answer])
    thought = next((key for key in _THOUGHTS if record.get(key)), None)
    if thought and isinstance(record[answer], str) and plain(record[thought]) not in record[answer]:
        said[0]["reasoning_content"] = record[thought]
        used.append(thought)
    return messages + said, [*used, answer]


def _asked(record: dict[str, Any], question: str) -> tuple[list[Any], list[str]]:
    """Return the messages before the answer, and their keys."""
    earlier = unpacked(record.get("history") or [])
    if not isinstance(earlier, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in earlier
    ):
        raise ValueError("`history` must be a list of pairs, each a question and its answer.")
    messages = [turn for asked, said in earlier for turn in _said("user", asked) + _said("assistant", said)]
    used = [question, "input", "history"]
    # A prompt that is a list of messages is whole, and so is one that repeats the context.
    for key in _CONTEXTS if isinstance(record[question], str) and not as_turns(record[question]) else ():
        if key != question and record.get(key):
            texts = record[key] if isinstance(record[key], list) else [record[key]]
            new = [text for text in texts if plain(text) not in record[question]]
            messages += [{"role": "user", "content": text} for text in new]
            used.append(key)
    messages += _said("user", record[question])
    if question != "input":
        messages += _said("user", record.get("input"))  # Alpaca's second part
    return messages, used


def _said(role: str, content: Any) -> list[Any]:
    """Return one side of an exchange as messages. TRL's prompt and completion may be such lists already."""
    turns = as_turns(content) if isinstance(unpacked(content), list) else None
    return turns or [{"role": role, "content": content}]
