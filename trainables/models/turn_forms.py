"""Finds the form in which a chat template takes each kind of turn, by trying it. Needs no torch."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from jinja2 import TemplateError

Message = dict[str, Any]
Render = Callable[[list[Message]], str]

# What a template raises, also where it adds a list to a string, or sorts a string's keys.
REFUSALS = (TemplateError, TypeError, AttributeError)
_TEXT, _UNREAD = "TURNMARK", "UNREADMARK"
# Only a template that prints the list itself shows the key that no template reads.
_PARTS = [{"type": "text", "text": _TEXT, "unread": _UNREAD}]
_QUESTION = {"type": "text", "text": "?"}


class Form(StrEnum):
    PARTS = "parts"  # a list of parts
    TEXT = "text"  # a string
    REFUSED = "refused"  # the template raises an error
    LOST = "lost"  # the template prints something else than the text, or nothing


def form_of(render: Render, before: list[Message], role: str, after: list[Message], **keys: Any) -> Form:
    """Return how the template takes the content of a turn with this role and these other keys."""

    def printed(content: object) -> str | None:
        try:
            return render([*before, {"role": role, "content": content, **keys}, *after])
        except REFUSALS:
            return None

    as_parts = printed(_PARTS)
    if as_parts and _TEXT in as_parts and _UNREAD not in as_parts:
        return Form.PARTS
    if _TEXT in (printed(_TEXT) or ""):
        return Form.TEXT
    return Form.REFUSED if as_parts is None else Form.LOST


@dataclass(frozen=True)
class TurnForms:
    user: Form
    assistant: Form
    system: Form
    system_with_images: Form  # Llama-3.2-Vision's first template takes a system turn only without them

    @classmethod
    def of(cls, render: Render) -> Self:
        question = {"role": "user", "content": [_QUESTION]}
        with_image = {"role": "user", "content": [{"type": "image"}, _QUESTION]}
        return cls(
            user=form_of(render, [], "user", []),
            assistant=form_of(render, [question], "assistant", []),
            system=form_of(render, [], "system", [question]),
            system_with_images=form_of(render, [], "system", [with_image]),
        )

    @classmethod
    def of_template(cls, template: str) -> Self:
        """Return the forms without loading a processor, which may run the checkpoint's own code."""
        from transformers.utils.chat_template_utils import render_jinja_template

        tokens: dict[str, Any] = dict.fromkeys(re.findall(r"\w+_token\b", template), "<token>")

        def render(messages: list[Message]) -> str:
            return str(render_jinja_template([messages], chat_template=template, **tokens)[0][0])

        return cls.of(render)

    def fitted(self, messages: list[Message]) -> list[Message]:
        """Return messages, whose contents are lists of parts, in the forms that the template prints rightly."""
        system = self.system_with_images if any(map(has_image, messages)) else self.system
        first, *rest = messages
        is_printed = system == Form.PARTS or (system == Form.TEXT and not has_image(first))
        if first["role"] == "system" and not is_printed:
            if not isinstance(rest[0]["content"], list):  # a tool call
                rest.insert(0, {"role": "user", "content": []})
            # Its text then opens the next turn, as in Gemma's template.
            content = [*first["content"], {"type": "text", "text": "\n\n"}, *rest[0]["content"]]
            return self.fitted([rest[0] | {"content": content}, *rest[1:]])
        forms = {"system": system, "assistant": self.assistant}
        return [with_text(each) if forms.get(each["role"]) == Form.TEXT else each for each in messages]

    def rules(self, has_system_turns: bool) -> tuple[str, ...]:
        """For the keys of stored results: where earlier versions, which gave only parts, made other prompts."""
        if self.user != Form.PARTS:  # no model runs on this template: xGen-MM's tokenizer has such a one
            return ()
        forms: dict[str, Form] = {"assistant": self.assistant} if self.assistant == Form.TEXT else {}
        if has_system_turns:
            forms |= {"system": self.system, "system with images": self.system_with_images}
        return tuple(f"{turn}: {form}" for turn, form in forms.items() if form in (Form.TEXT, Form.LOST))


def has_image(message: Message) -> bool:
    content = message["content"]
    return isinstance(content, list) and any(part == {"type": "image"} for part in content)


def with_text(message: Message) -> Message:
    if isinstance(message["content"], str):
        return message
    if has_image(message):
        raise TemplateError(f"it has no place for an image in a turn of the {message['role']}.")
    return message | {"content": "".join(part["text"] for part in message["content"])}
