"""Text and JSON files, in the encodings that people save them in."""

import codecs
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainables.errors import InputError

MOST_TEXT_BYTES = 2**30
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]
_FENCED = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)  # pasted from Markdown; the line numbers stay
_SPACE = re.compile(r"\s*")
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00\u00ad\u200b\ufeff]")
# Numbers stay as they were typed: 00123 and 1.10 are values here, never quantities.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def read_text(path: Path, notices: list[str], most_bytes: int = MOST_TEXT_BYTES) -> str:
    """The file's text, with \\n for every line end."""
    try:
        if (size := path.stat().st_size) > most_bytes:
            raise InputError(
                f"{path} has {size / 2**20:,.0f} MB, and the limit is {most_bytes // 2**20:,} MB."
            )
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive, not text. Save it as UTF-8 text.")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and 0 in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        text = _decode_legacy(path, data, error, marked=encoding is not None)
        notices.append(f"{path} is not Unicode, so it was read as Windows-1252. Check its accented letters.")
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    fenced = _FENCED.fullmatch(text)
    return fenced[1] if fenced else text


def starts_with_keys(path: Path, *keys: str) -> bool:
    """Whether any of these JSON keys stands near a file's start, in whatever encoding."""
    try:
        with path.open("rb") as file:
            head = file.read(2**16).replace(b"\0", b"").lower()
    except OSError:
        return False
    return any(re.search(rf'"{key}"\s*:'.encode(), head) for key in keys)


def _decode_legacy(path: Path, data: bytes, error: UnicodeDecodeError, marked: bool) -> str:
    kept = data.decode("utf-8", "ignore")
    # Accents of a legacy encoding seldom form valid UTF-8. Where most do, the file is damaged or mixed.
    if not marked and sum(not character.isascii() for character in kept) * 2 <= len(data) - len(
        kept.encode()
    ):
        try:
            return data.decode("cp1252")
        except UnicodeDecodeError:
            pass
    line = data.count(b"\n", 0, error.start) + 1
    raise InputError(
        f"{path}, line {line}: the bytes are not valid {error.encoding}. Save the file as UTF-8."
    )


def clean(text: str) -> str:
    """One Unicode form and single spaces, without invisible marks or a terminal's colour codes."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def json_values(text: str, origin: object) -> Iterator[tuple[int, Any]]:
    """Each JSON value of a text with its line: one for a JSON file, many for JSON Lines."""
    position, line, counted = 0, 1, 0
    while True:
        while position < len(text) and (text[position].isspace() or text[position] == "\ufeff"):
            position += 1
        if position == len(text):
            return
        line, counted = line + text.count("\n", counted, position), position
        value, position = _value_at(text, position, origin)
        yield line, value


def _value_at(text: str, position: int, origin: object) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, position)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{origin}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})."
        ) from None
    except RecursionError:
        raise InputError(
            f"{origin}, line {text.count(chr(10), 0, position) + 1}: the JSON is nested too deeply."
        ) from None


def json_list_under(text: str, key: str, origin: object) -> Iterator[Any]:
    """The items of the list under one key of a JSON object, one at a time, so that a large file fits in memory."""
    position = 0

    def took(mark: str, needed: bool = False) -> bool:
        nonlocal position
        gap = _SPACE.match(text, position)
        position = gap.end() if gap else position
        if not (found := text.startswith(mark, position)) and needed:
            line = text.count("\n", 0, position) + 1
            raise InputError(f"{origin}, line {line}: not valid JSON, or cut short (expected {mark}).")
        position += found * len(mark)
        return found

    def value() -> Any:
        nonlocal position
        took("")
        found, position = _value_at(text, position, origin)
        return found

    took("{", needed=True)
    while not took("}"):
        name = value()
        took(":", needed=True)
        if name != key:
            value()
        elif took("[", needed=True) and not took("]"):
            yield value()
            while not took("]"):
                took(",", needed=True)
                yield value()
        took(",")


def read_json(path: Path, notices: list[str]) -> Any:
    values = [value for _, value in json_values(read_text(path, notices), path)]
    if len(values) != 1:
        raise InputError(f"{path} should hold one JSON value, and holds {len(values)}.")
    return values[0]


def read_json_lines(path: Path, notices: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object with its place in the file. One JSON list of objects is taken too."""
    for line, value in json_values(read_text(path, notices), path):
        listed = isinstance(value, list)
        for number, item in enumerate(value if listed else [value], 1):
            place = f"{path}, item {number}" if listed else f"{path}, line {line}"
            if not isinstance(item, dict):
                raise InputError(f"{place}: expected a JSON object in braces.")
            yield place, item
