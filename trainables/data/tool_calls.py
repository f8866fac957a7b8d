"""How tool calls and their results stand in turns of text, in which values can be found and replaced."""

import json
import re
from typing import Any, NamedTuple

# In an assistant's turn, it stands before each call, which is {"name": ..., "arguments": ...} as JSON.
CALL = "\ufdd0"

# The roles beside system, user and assistant.
RESULT = "tool"
TOOLS = "tools"  # its text is the JSON list of the tools' definitions
# Its text is a JSON list with an object for each call and result, in their order: what templates may print
# beside them, such as ids. That is kept out of the answers, since it is nobody's value.
DETAILS = "tool details"
WAS_TEXT = "was text"  # a detail of a call: its arguments were stored as a string of JSON

_CALL = re.compile(r'\{"name": ("(?:[^"\\]|\\.)*"), "arguments": (.*)\}\s*', re.DOTALL)
_SCALAR = re.compile(r'"(?:[^"\\]|\\.)*"|[^\s"{}\[\],:](?:[^"{}\[\],]*[^\s"{}\[\],])?')
_PLAIN_SCALAR = re.compile(r'".*|true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?', re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: Any
    written: str  # the arguments' JSON, as it stands in the text


def call_text(name: str, arguments: str) -> str:
    """Return a call for an assistant's turn. Its arguments are given as JSON."""
    return f'{CALL}{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": {arguments}}}'


def split_calls(text: str) -> tuple[str, list[Call]]:
    """Return what an assistant says, and the calls after it. Text that has been cut in a call is all said."""
    said, *pieces = text.split(CALL)
    calls = []
    for piece in pieces:
        match = _CALL.fullmatch(piece)
        if match is None:
            return without_marks(text), []
        # Another value may have been put in a number's place, and 0042 is no JSON.
        written = _SCALAR.sub(_quoted, match[2])
        try:
            calls.append(Call(json.loads(match[1]), json.loads(written, strict=False), written))
        except ValueError:
            return without_marks(text), []
    return said, calls


def without_marks(text: str) -> str:
    """Return the text with each call as a line of JSON."""
    return text.removeprefix(CALL).replace(CALL, "\n")


def _quoted(scalar: re.Match[str]) -> str:
    return scalar[0] if _PLAIN_SCALAR.fullmatch(scalar[0]) else json.dumps(scalar[0], ensure_ascii=False)
