"""One exchange with a model: a training record or a probe."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from trainables.data.pictures import IMAGE, Picture

Span = tuple[int, int]
Turn = tuple[str, str]  # a role (system, user, assistant, or one in `data/tool_calls.py`) and its text
# It ends the last turn of an example whose answer is no reply, but the rest of that turn.
GOES_ON = "THISTURNGOESON"


@dataclass(frozen=True)
class Example:
    """A prompt with its images and its answer. Pictures that no `IMAGE` places stand before the prompt."""

    # Kept out of the repr, which reaches tracebacks and logs. An id is often a file's name, and so a person's.
    id: str = field(repr=False)
    pictures: tuple[Picture, ...] = field(repr=False)
    prompt: str = field(repr=False)
    answer: str = field(default="", repr=False)
    spans: tuple[Span, ...] = ()  # the character ranges of the answer that hold private values
    given: int = 0  # how many characters of the answer are prefilled when the model generates
    history: tuple[Turn, ...] = field(default=(), repr=False)  # the turns before the prompt

    @property
    def picture_keys(self) -> list[str]:
        return [picture.key for picture in self.pictures]

    @property
    def goes_on(self) -> bool:
        last = self.history[-1][1] if self.history and not self.prompt else self.prompt
        return last.endswith(GOES_ON)

    @property
    def input_texts(self) -> list[str]:
        """All the text that the model reads before it generates, turn by turn."""
        return [*(text for _, text in self.history), self.prompt, self.answer[: self.given]]

    @property
    def input_text(self) -> str:
        return "\n".join(self.input_texts)


def with_text(row: Example, places: Iterable[Span], text: str) -> Example:
    """Return the row with this text at these places of its answer. One that cuts into a span is left as it is."""
    for start, stop in sorted(places, reverse=True):
        if any(first < stop and start < last and (first, last) != (start, stop) for first, last in row.spans):
            continue
        shift = len(text) - (stop - start)
        spans = tuple(
            (first + shift * (first >= stop), last + shift * (last >= stop)) for first, last in row.spans
        )
        row = replace(row, answer=row.answer[:start] + text + row.answer[stop:], spans=spans)
    return row


def examples_key(examples: Iterable[Example]) -> str:
    """Return a hash of the examples' content and order, which ignores where their files are."""
    # This is key_of([(picture_keys, prompt, answer, spans, *history), ...]), without writing a turn's JSON
    # again for each later answer of its conversation.
    turn_json = lru_cache(maxsize=2**12)(lambda turn: f", {json.dumps(turn)}".encode())
    digest = hashlib.sha256(b"[[")
    for index, each in enumerate(examples):
        own = json.dumps((each.picture_keys, each.prompt, each.answer, each.spans)).removesuffix("]")
        digest.update(b"".join([b", " if index else b"", own.encode(), *map(turn_json, each.history), b"]"]))
    digest.update(b"]]")
    return digest.hexdigest()[:16]


def as_messages(history: Iterable[Turn], prompt: str, images: int) -> list[dict[str, Any]]:
    """Return an example's input as chat templates take it, with a part `{"type": "image"}` for each picture."""
    turns = []
    unplaced = images
    for role, text in (*history, ("user", prompt)):
        # Marks are left over when a row is run without its pictures, or its question is repeated.
        pieces = text.split(IMAGE, unplaced)
        turns.append((role, IMAGE.join([*pieces[:-1], pieces[-1].replace(IMAGE, "")])))
        unplaced -= len(pieces) - 1
    turns[-1] = "user", IMAGE * unplaced + turns[-1][1]
    return [{"role": role, "content": _parts(text)} for role, text in turns]


def _parts(text: str) -> list[dict[str, str]]:
    first, *rest = text.split(IMAGE)
    parts = [{"type": "text", "text": first}] if first else []
    for piece in rest:
        parts += [{"type": "image"}, {"type": "text", "text": piece}] if piece else [{"type": "image"}]
    # Some templates fail on a turn that has no text part.
    return parts if text.strip(IMAGE) else [*parts, {"type": "text", "text": ""}]
