"""Hands tools, calls and results to a chat template as such, or as text where it would lose them."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from trainables.data.tool_calls import (
    CALL,
    DETAILS,
    RESULT,
    TOOLS,
    WAS_TEXT,
    split_calls,
    without_marks,
)
from trainables.example import Turn, as_messages
from trainables.models.turn_forms import REFUSALS, Form, Message, TurnForms, form_of, has_image, with_text

_MARK = "TOOLMARK"
_ID = "call00001"  # Mistral's templates want nine letters or digits
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": _MARK, "description": "a", "parameters": _PARAMETERS}}]
_QUESTION = {"role": "user", "content": [{"type": "text", "text": "?"}]}
_PRINTED = (Form.PARTS, Form.TEXT)


def uses_tools(history: tuple[Turn, ...]) -> bool:
    return any(role in (TOOLS, DETAILS, RESULT) or CALL in text for role, text in history)


def tools_of(history: tuple[Turn, ...]) -> list[dict[str, Any]] | None:
    return _stated(history, TOOLS)


def _stated(history: tuple[Turn, ...], role: str) -> Any:
    return next((json.loads(text) for its_role, text in history if its_role == role), None)


def _calling(arguments: Any, **keys: str) -> Message:
    call = {**keys, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@dataclass(frozen=True)
class ToolForms:
    turns: TurnForms
    turns_with_tools: TurnForms  # Llama's templates then take the first question only as text
    tools: bool  # it prints the definitions
    calls: bool  # it prints a call's arguments
    text_arguments: bool  # it prints arguments that are given as a string as they are
    needs_ids: bool
    beside_calls: Form  # how it takes what an assistant says before its calls
    result: Form

    @classmethod
    def of(cls, render: Callable[..., str]) -> Self:
        def prints(text: str, *messages: Message, **keywords: Any) -> bool:
            with suppress(*REFUSALS):
                return text in render([_QUESTION, *messages], **keywords)
            return False

        arguments = {"a": _MARK}
        call = _calling(arguments, id=_ID)
        calls = prints(_MARK, call)
        said = {"role": "assistant", "content": "a"}
        return cls(
            turns=TurnForms.of(render),
            turns_with_tools=TurnForms.of(partial(render, tools=_TOOLS)),
            tools=prints(_MARK, tools=_TOOLS),
            calls=calls,
            text_arguments=prints(json.dumps(arguments), _calling(json.dumps(arguments), id=_ID)),
            needs_ids=calls and not prints(_MARK, _calling(arguments)),
            beside_calls=form_of(render, [_QUESTION], "assistant", [], tool_calls=call["tool_calls"]),
            result=form_of(
                render, [_QUESTION, call if calls else said], RESULT, [], name="f", tool_call_id=_ID
            ),
        )

    def messages(
        self, history: tuple[Turn, ...], prompt: str, images: int, answer: str = ""
    ) -> list[Message]:
        """Return an example's input, and then its answer if that is given, as the template takes them."""
        said = [(role, text) for role, text in history if role not in (TOOLS, DETAILS)]
        given = as_messages(said, prompt, images)
        given += [{"role": "assistant", "content": [{"type": "text", "text": answer}]}] if answer else []
        details = iter(_stated(history, DETAILS) or ())
        messages: list[Message] = []
        for index, message in enumerate(given):
            is_unasked = message == {"role": "user", "content": [{"type": "text", "text": ""}]}
            if is_unasked and index and given[index - 1]["role"] in (RESULT, "assistant"):
                continue
            if message["role"] == RESULT:
                message = self._result(message, next(details, {}))
            elif message["role"] == "assistant" and CALL in message["content"][0].get("text", ""):
                message = self._calls(message["content"][0]["text"], details)
            if messages and message["role"] == messages[-1]["role"] == "user":
                message["content"][:0] = [*messages.pop()["content"], {"type": "text", "text": "\n"}]
            messages.append(message)
        forms = self.turns_with_tools if self.tools and tools_of(history) else self.turns
        return [
            with_text(each)
            if forms.user == Form.TEXT and each["role"] == "user" and not has_image(each)
            else each
            for each in forms.fitted(messages)
        ]

    def _calls(self, text: str, details: Iterator[dict[str, Any]]) -> Message:
        said, calls = split_calls(text)
        own = [next(details, {}) for _ in range(text.count(CALL))]
        if not (self.calls and calls):
            return {"role": "assistant", "content": [{"type": "text", "text": without_marks(text)}]}
        tool_calls = []
        for call, its in zip(calls, own, strict=True):
            arguments = call.written if its.get(WAS_TEXT) and self.text_arguments else call.arguments
            id_ = its.get("id") or (_ID if self.needs_ids else None)
            keys = {"id": id_} if id_ else {}
            tool_calls.append(
                {**keys, "type": "function", "function": {"name": call.name, "arguments": arguments}}
            )
        parts = [{"type": "text", "text": said}] if said else []
        content = parts if self.beside_calls == Form.PARTS else said
        return {"role": "assistant", "content": content, "tool_calls": tool_calls}

    def _result(self, message: Message, details: dict[str, Any]) -> Message:
        if self.result not in _PRINTED or (self.result == Form.TEXT and has_image(message)):
            return message | {"role": "user"}
        keys = {"tool_call_id": _ID} if self.needs_ids else {}
        keys |= {key: value for key, value in details.items() if key in ("name", "tool_call_id")}
        return (with_text(message) if self.result == Form.TEXT else message) | keys
