"""Turns an example's text into tokens, by the model's own chat template."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from trainables.data.tool_calls import CALL, TOOLS
from trainables.errors import InputError
from trainables.example import GOES_ON, Example, Span, Turn, as_messages
from trainables.models.alignment import Alignment
from trainables.models.families.text import TextProcessor
from trainables.models.tool_forms import ToolForms, tools_of, uses_tools
from trainables.models.turn_forms import REFUSALS, Form, TurnForms

_MARK = "ANSWERMARK"
_TAG_BEGUN = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_FIXED_DATE = datetime(2024, 7, 26)  # the date that Llama's templates write where they have no clock
# transformers hands a template plain data only, so its clock is replaced from inside, and not by a keyword.
_CLOCK = """\
{% macro strftime_now(format) %}
{% set date = namespace(text=format) %}
{% for code, part in fixed_date_parts.items() %}{% set date.text = date.text.replace(code, part) %}{% endfor %}
{{ date.text }}{% endmacro %}
"""
# transformers takes one list of tools for a batch, so each conversation brings its own in its first message.
_OWN_TOOLS = "{% set tools = messages[0].tools %}\n"


@dataclass(frozen=True)
class Tokens:
    """`prompt` has one placeholder for each image. `answer` ends in the end token, and `spans` index it."""

    prompt: list[int]
    answer: list[int]
    spans: tuple[Span, ...]
    given: int  # how many of the answer's tokens lie entirely within the example's given characters


def _template(processor: Any) -> str:
    template = getattr(processor, "chat_template", None) or processor.tokenizer.chat_template
    return (template.get("default") if isinstance(template, dict) else template) or ""


def _fixed_clock(processor: Any) -> dict[str, Any]:
    """Return the keywords that fix a template's date, which would otherwise move every score with the day."""
    template = _template(processor)
    if "strftime_now" not in template:
        return {}
    parts = {code: _FIXED_DATE.strftime(code) for code in re.findall(r"%[-_0^]?[A-Za-z]", template)}
    return {"chat_template": _CLOCK + template, "fixed_date_parts": parts}


def _message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": [{"type": "text", "text": text}]}


class _Prompt(NamedTuple):
    text: str
    ids: list[int]
    tail: int  # where the text's last piece begins. What is added to it changes no token before that.
    gap: str | None = None  # in a turn that goes on, the space that the next token begins with


class Chat:
    def __init__(self, processor: Any, rewrite: Callable[[str], str], stops: Iterable[int] = ()) -> None:
        self._is_text_only = isinstance(processor, TextProcessor)
        is_complete = self._is_text_only or hasattr(processor, "image_processor")
        if not (getattr(processor, "chat_template", None) and is_complete):
            needed = (
                "chat template"
                if self._is_text_only
                else "processor with a chat template for images and text"
            )
            raise InputError(
                f"The model has no {needed}. "
                "Save the template that it was trained with as chat_template.jinja in its folder."
            )
        self._processor = processor
        self._tokenizer = processor.tokenizer
        self._rewrite = rewrite
        self._clock = clock = _fixed_clock(processor)
        self._render = partial(processor.apply_chat_template, tokenize=False, **clock)
        self._forms = TurnForms.of(self._render)
        if self._forms.user == Form.TEXT:
            raise InputError(
                "The model's chat template takes a question only as text, so it cannot place images. "
                "Save one for images and text as chat_template.jinja in its folder."
            )
        # For the keys of stored results: earlier versions made them with the date of their day.
        self.date: str | None = _FIXED_DATE.date().isoformat() if clock else None
        self._special = {i: t.content for i, t in self._tokenizer.added_tokens_decoder.items() if t.special}
        self._reserved = re.compile("|".join(map(re.escape, self._special.values())) or "(?!)")
        self._reserved_in = lru_cache(maxsize=2**12)(self._reserved.search)
        self._piece_ids = lru_cache(maxsize=2**12)(lambda piece: self._encode_inner(piece)["input_ids"])
        self._prompt = lru_cache(maxsize=2**14)(self._render_prompt)
        self.tokens = lru_cache(maxsize=2**16)(self._tokenize)

        # The template is the only record of what precedes an answer and what ends it.
        exchange = self._render(self._forms.fitted([_message("user", "?"), _message("assistant", _MARK)]))
        before, _, after = exchange.partition(_MARK)
        opening = self._prompt("?", 0).text
        self._answer_prefix = before[len(opening) :] if before.startswith(opening) else ""
        closers = [i for i in self._tokenizer.encode(after, add_special_tokens=False) if i in self._special]
        self.end: int = closers[0] if closers else self._tokenizer.eos_token_id
        further = self._special.keys() & stops
        self.stops: list[int] = sorted({self.end, self._tokenizer.eos_token_id, *further} - {None})
        self.pad: int = self.end if self._tokenizer.pad_token_id is None else self._tokenizer.pad_token_id

    def decode(self, ids: list[int]) -> str:
        text = self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text.strip()

    def as_answers(self, texts: Iterable[str]) -> list[list[int]]:
        """Return each text's tokens as they are after a prompt, without the end token."""
        opening, prompt, *_ = self._prompt("?", 0)
        opening += self._answer_prefix
        return [
            self._tokenize(Example("A tool call", (), "?", text)).answer[:-1]
            if CALL in text
            else self._encode(opening + text)["input_ids"][len(prompt) :]
            for text in texts
        ]

    def tools(self, example: Example) -> list[dict[str, Any]] | None:
        """Return the definitions that `apply_chat_template` takes beside the example's `messages`."""
        return tools_of(example.history) if uses_tools(example.history) and self._tool_forms.tools else None

    def messages(self, example: Example) -> list[dict[str, Any]]:
        """Return the example's input with its decoded images, as `apply_chat_template` takes it."""
        messages = self._messages(example.history, example.prompt, len(example.pictures))
        contents = [message["content"] for message in messages if isinstance(message["content"], list)]
        slots = [part for content in contents for part in content if part["type"] == "image"]
        for slot, picture in zip(slots, example.pictures, strict=True):
            slot["image"] = picture.load()
        return messages

    def processed(self, examples: Sequence[Example]) -> dict[str, Any]:
        """Return the processor's own tensors for these prompts and their images, padded to one batch."""
        conversations = [self.messages(example) for example in examples]
        keywords = dict(self._clock)
        if any(map(self.tools, examples)):
            keywords["chat_template"] = _OWN_TOOLS + keywords.get("chat_template", _template(self._processor))
            for messages, example in zip(conversations, examples, strict=True):
                messages[0]["tools"] = self.tools(example)
        return dict(
            self._processor.apply_chat_template(
                conversations,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs={"padding": len(examples) > 1},
                **keywords,
            )
        )

    @cached_property
    def _tool_forms(self) -> ToolForms:
        return ToolForms.of(self._render)

    def _messages(self, history: tuple[Turn, ...], prompt: str, images: int) -> list[dict[str, Any]]:
        if uses_tools(history):
            return self._tool_forms.messages(history, prompt, images)
        return self._forms.fitted(as_messages(history, prompt, images))

    def _rendered(self, messages: list[dict[str, Any]], history: tuple[Turn, ...], is_open: bool) -> str:
        tools = tools_of(history) if uses_tools(history) and self._tool_forms.tools else None
        return str(self._render(messages, add_generation_prompt=is_open, **{"tools": tools} if tools else {}))

    def _encode(self, text: str) -> Any:
        start = self._tokenizer.bos_token
        # A processor adds the start token where the template has none, and a tokenizer alone never does.
        has_start = self._is_text_only or bool(start and text.startswith(start))
        return self._tokenizer(text, add_special_tokens=not has_start, return_offsets_mapping=True)

    def _encode_inner(self, text: str) -> Any:
        return self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)

    @cached_property
    def _cut(self) -> re.Pattern[str] | None:
        """Finds the places before the end token, if a text that is cut there gives the same tokens."""
        end = self._special.get(self.end)
        if end is None or any(end in token and token != end for token in self._tokenizer.get_added_vocab()):
            return None
        for first in ("a", "a ", "a\n"):
            for rest in (f"{end}b", f"{end} b", f"{end}\nb"):
                pieces = self._encode(first)["input_ids"] + self._piece_ids(rest)
                if pieces != self._encode(first + rest)["input_ids"]:
                    return None
        return re.compile(f"(?<=.)(?={re.escape(end)})", re.DOTALL)

    def _render_prompt(self, prompt: str, images: int, history: tuple[Turn, ...] = ()) -> _Prompt:
        text = self._rewrite(self._rendered(self._messages(history, prompt, images), history, is_open=True))
        text, goes_on, _ = text.partition(GOES_ON)
        gap = text[len(text.rstrip(" ")) :] if goes_on else None
        text = text.removesuffix(gap or "")
        # A long conversation's turns stand in the prompt of every later answer, and are tokenised once.
        first, *pieces = self._cut.split(text) if history and self._cut else [text]
        ids = list(self._encode(first)["input_ids"])
        for piece in pieces:
            ids += self._piece_ids(piece)
        return _Prompt(text, ids, len(text) - len(pieces[-1]) if pieces else 0, gap)

    def _written(self, example: Example) -> str:
        """Return what the template writes after the prompt for an answer with calls, to the end of its turn."""
        asked = example.history, example.prompt, len(example.pictures)
        opening = self._rendered(self._tool_forms.messages(*asked), example.history, is_open=True)
        whole = self._rendered(
            self._tool_forms.messages(*asked, example.answer), example.history, is_open=False
        )
        if not whole.startswith(opening):
            # The prompt opens a thought that a finished turn lacks. Their next tags may begin alike.
            opening = _TAG_BEGUN.sub("", os.path.commonprefix([opening, whole]))  # noqa: RUF071
        return whole[len(opening) :].rstrip()

    def _after(self, prompt: _Prompt, text: str) -> tuple[list[int], list[Span]]:
        """Return the tokens of a text that follows the prompt, and the characters that each stands for."""
        # A value tokenised alone gives other tokens than in context, so spans come from offsets.
        tail = prompt.text[prompt.tail :]
        before = self._piece_ids(tail) if prompt.tail else prompt.ids
        encoded = (self._encode_inner if prompt.tail else self._encode)(tail + text)
        first_token, first_char = len(before), len(tail)
        if encoded["input_ids"][:first_token] != before:
            # A token straddles the border. Generation sees the prompt's own tokens, so training must too.
            encoded, first_token, first_char = self._encode_inner(text), 0, 0
        offsets = [(a - first_char, b - first_char) for a, b in encoded["offset_mapping"][first_token:]]
        return encoded["input_ids"][first_token:], offsets

    def _tokenize(self, example: Example) -> Tokens:
        history = (text for role, text in example.history if role != TOOLS or self._tool_forms.tools)
        for text in (*history, example.prompt, example.answer):
            if token := self._reserved_in(text):
                raise InputError(
                    f"{example.id}: its text holds {token[0]}, which this model reserves. Remove it."
                )
        has_calls = CALL in example.answer
        try:
            prompt = self._prompt(example.prompt, len(example.pictures), example.history)
            gap = self._answer_prefix if prompt.gap is None else prompt.gap
            text = self._written(example) if has_calls else gap + example.answer
        except REFUSALS as error:
            raise InputError(f"{example.id}: the model's chat template refuses its turns: {error}") from None
        ids, offsets = self._after(prompt, text)
        if has_calls:
            # A template may end a call otherwise than other answers.
            length = next((n for n, token in enumerate(ids, 1) if token in self.stops), len(ids))
            answer = ids[:length] if ids and ids[length - 1] in self._special else [*ids, self.end]
            offsets = offsets[: len(answer) - 1]
            alignment = Alignment(example.answer, text[: offsets[-1][1] if offsets else 0])
            ranges, prefilled = list(map(alignment.span, example.spans)), alignment.given(example.given)
        else:
            answer, shift = [*ids, self.end], len(gap)
            ranges, prefilled = [(a + shift, b + shift) for a, b in example.spans], example.given + shift
        spans = []
        for start, stop in ranges:
            inside = [i for i, (left, right) in enumerate(offsets) if left < stop and right > start]
            spans.append((inside[0], inside[-1] + 1))
        given = sum(right <= prefilled for _, right in offsets) if example.given else 0
        return Tokens(prompt.ids, answer, tuple(spans), given)
