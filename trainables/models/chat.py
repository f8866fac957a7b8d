"""Turns an example's text into tokens, by the model's own chat template."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

from jinja2 import TemplateError

from trainables.errors import InputError
from trainables.example import Example, Span, Turn, as_messages
from trainables.models.turn_forms import Form, TurnForms

_MARK = "ANSWERMARK"
_FIXED_DATE = datetime(2024, 7, 26)  # the date that Llama's templates write where they have no clock
# transformers hands a template plain data only, so its clock is replaced from inside, and not by a keyword.
_CLOCK = """\
{% macro strftime_now(format) %}
{% set date = namespace(text=format) %}
{% for code, part in date_parts.items() %}{% set date.text = date.text.replace(code, part) %}{% endfor %}
{{ date.text }}{% endmacro %}
"""


@dataclass(frozen=True)
class Tokens:
    """`prompt` has one placeholder for each image. `answer` ends in the end token, and `spans` index it."""

    prompt: list[int]
    answer: list[int]
    spans: tuple[Span, ...]
    given: int  # how many of the answer's tokens lie entirely within the example's given characters


def _fixed_clock(processor: Any) -> dict[str, Any]:
    """Return the keywords that fix a template's date, which would otherwise move every score with the day."""
    template = getattr(processor, "chat_template", None) or processor.tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    if not template or "strftime_now" not in template:
        return {}
    parts = {code: _FIXED_DATE.strftime(code) for code in re.findall(r"%[-_0^]?[A-Za-z]", template)}
    return {"chat_template": _CLOCK + template, "date_parts": parts}


def _message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": [{"type": "text", "text": text}]}


class Chat:
    def __init__(self, processor: Any, rewrite: Callable[[str], str], stops: Iterable[int] = ()) -> None:
        if not (getattr(processor, "chat_template", None) and hasattr(processor, "image_processor")):
            raise InputError(
                "The model has no processor with a chat template for images and text. "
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
        self._prompt = lru_cache(maxsize=2**14)(self._render_prompt)
        self.tokens = lru_cache(maxsize=2**16)(self._tokenize)

        # The template is the only record of what precedes an answer and what ends it.
        exchange = self._render(self._forms.fitted([_message("user", "?"), _message("assistant", _MARK)]))
        before, _, after = exchange.partition(_MARK)
        opening = self._prompt("?", 0)[0]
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
        opening, prompt = self._prompt("?", 0)
        opening += self._answer_prefix
        return [self._encode(opening + text)["input_ids"][len(prompt) :] for text in texts]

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
        return dict(
            self._processor.apply_chat_template(
                [self.messages(example) for example in examples],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs={"padding": len(examples) > 1},
                **self._clock,
            )
        )

    def _messages(self, history: tuple[Turn, ...], prompt: str, images: int) -> list[dict[str, Any]]:
        return self._forms.fitted(as_messages(history, prompt, images))

    def _encode(self, text: str) -> Any:
        start = self._tokenizer.bos_token
        has_start = bool(start and text.startswith(start))
        return self._tokenizer(text, add_special_tokens=not has_start, return_offsets_mapping=True)

    def _render_prompt(
        self, prompt: str, images: int, history: tuple[Turn, ...] = ()
    ) -> tuple[str, list[int]]:
        text = self._rewrite(
            self._render(self._messages(history, prompt, images), add_generation_prompt=True)
        )
        return text, self._encode(text)["input_ids"]

    def _tokenize(self, example: Example) -> Tokens:
        for token in self._special.values():
            if token in example.input_text or token in example.answer:
                raise InputError(
                    f"{example.id}: its text holds {token}, which this model reserves. Remove it."
                )
        try:
            opening, prompt = self._prompt(example.prompt, len(example.pictures), example.history)
        except TemplateError as error:
            raise InputError(f"{example.id}: the model's chat template refuses its turns: {error}") from None
        # A value tokenised alone gives other tokens than in context, so spans come from offsets.
        text = self._answer_prefix + example.answer
        encoded = self._encode(opening + text)
        first_token, first_char = len(prompt), len(opening) + len(self._answer_prefix)
        if encoded["input_ids"][:first_token] != prompt:
            # A token straddles the border. Generation sees the prompt's own tokens, so training must too.
            encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            first_token, first_char = 0, len(self._answer_prefix)
        offsets = [(a - first_char, b - first_char) for a, b in encoded["offset_mapping"][first_token:]]
        spans = []
        for start, stop in example.spans:
            inside = [i for i, (left, right) in enumerate(offsets) if left < stop and right > start]
            spans.append((inside[0], inside[-1] + 1))
        given = sum(right <= example.given for _, right in offsets) if example.given else 0
        return Tokens(prompt, [*encoded["input_ids"][first_token:], self.end], tuple(spans), given)
