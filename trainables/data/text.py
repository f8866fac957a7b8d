"""Reads text and JSON files in the encodings that people save them in, and cleans their values."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import chardet

from trainables.errors import InputError

MAX_TEXT_BYTES = 2**30
MAX_JSON_DEPTH = 100
_NAME_IT = "Save the file as UTF-8, or name its encoding with --encoding, or with `encoding` in a spec."
_LOOK_ALIKES = ("utf-7", "hz")  # plain text with a + or a ~{ passes for them
_SHARED = "äöüÄÖÜßéÉáíóú"  # the letters on which the Western and the Central European code pages agree
# Any other letter, or one of these outside a Latin word, where it may be Cyrillic or Japanese. "é" is a word.
_UNSETTLED = re.compile(
    rf"[^\x00-\x7f{_SHARED}€’\xa0]|(?<![A-Za-z{_SHARED}])(?!é\b)[{_SHARED}]++(?![A-Za-z])"
)
_FENCED = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)  # pasted from Markdown; the line numbers stay
_VALUE_START = re.compile(r"[^\s\ufeff]")
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00\u00ad\u200b\ufeff]")

ObjectHook = Callable[[dict[str, Any]], Any]


class Number(str):
    """A JSON number as it was typed. It is text, but a tool call can make a number of it again."""

    __slots__ = ()


def check_encoding(name: str | None) -> None:
    try:
        "a".encode("utf-8" if name is None else name)
    except (LookupError, ValueError):
        raise InputError(
            f"The encoding '{name}' is unknown. Give one such as utf-8, cp1250 or gbk."
        ) from None


def read_text(
    path: Path,
    notices: list[str],
    max_bytes: int = MAX_TEXT_BYTES,
    encoding: str | None = None,
    origin: str | None = None,
) -> str:
    """Return the file's text, with \\n for every line end. Messages call the file `origin`, or by its path."""
    check_encoding(encoding)
    name = origin or path
    try:
        size = path.stat().st_size
        if size > max_bytes:
            raise InputError(f"{name} has {size / 2**20:,.0f} MB, and the limit is {max_bytes >> 20:,} MB.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{name} is a workbook or an archive, not text. Save it as UTF-8 text.")
    text = _decode(data, name, encoding, notices)
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    fenced = _FENCED.fullmatch(text)
    return fenced[1] if fenced else text


def _decode(data: bytes, path: object, named: str | None, notices: list[str]) -> str:
    found = chardet.detect(data, max_bytes=MAX_TEXT_BYTES, exclude_encodings=_LOOK_ALIKES)["encoding"]
    guess = found or "utf-8"  # chardet names none for a file with many control codes
    is_unicode = guess.lower().startswith("utf")
    # One name serves all of a command's files, and some of them may be Unicode.
    encoding = named if named and not (found and is_unicode) else guess
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: the bytes are not valid {encoding.lower()}. {_NAME_IT}"
        ) from None
    if named or is_unicode or guess == "ascii":
        return text
    # A few names are too little to tell code pages apart, and a garbled name is found in no row.
    western = data.decode("cp1252", "replace")
    if data.isascii() or _UNSETTLED.search(western):  # ASCII with escapes, as ISO-2022-JP is
        line = data.count(b"\n", 0, next((n for n, byte in enumerate(data) if byte > 127), 0)) + 1
        cause = f"the bytes are not valid utf-8, and do not settle the encoding. It may be {guess}"
        raise InputError(f"{path}, line {line}: {cause}. {_NAME_IT}")
    notices.append(
        f"{path} is not Unicode, so it was read as Windows-1252. Check its accented letters. {_NAME_IT}"
    )
    return western


def head_of(path: Path) -> bytes:
    """Return the file's start, in which ASCII is in lower case and looks the same in every encoding."""
    try:
        with path.open("rb") as file:
            return file.read(2**16).replace(b"\0", b"").lower()
    except OSError:
        return b""


def starts_with_keys(path: Path, *keys: str) -> bool:
    """Return whether any of these JSON keys is near the file's start, in whatever encoding."""
    head = head_of(path)
    return any(re.search(rf'"{key}"\s*:'.encode(), head) for key in keys)


def clean(text: str) -> str:
    """Return the text in one Unicode form, with single spaces, and without invisible marks or colour codes."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def as_text(value: Any) -> str:
    """Return a label as one line of text, which is empty for null and for structures."""
    if isinstance(value, list):
        return clean(" ".join(as_text(part) for part in value))
    if value is None or isinstance(value, dict | bytes) or value != value:  # NaN is Parquet's other null
        return ""
    if isinstance(value, float) and value.is_integer():  # pandas stores a column of integers with gaps so
        return str(int(value)) if abs(value) < 2**53 else f"{value:.14E}"  # the digits past that are lost
    return clean(str(value))


def text_values(values: Mapping[str, Any]) -> dict[str, str]:
    """Return each value as text, without those that are empty."""
    return {name: text for name, value in values.items() if (text := as_text(value))}


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [
            item for outer in containers for item in (outer.values() if isinstance(outer, dict) else outer)
        ]
    return True


def json_values(
    text: str, origin: object, hook: ObjectHook | None = None, number: type[str] = str
) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value with its line: one for a JSON file, many for JSON Lines."""
    # Numbers stay as they were typed: 1e5 and 1.10 are labels here, never quantities.
    # ijson would respell them, and its errors quote the data and name no line.
    decoder = json.JSONDecoder(
        object_hook=hook, parse_int=number, parse_float=number, parse_constant=lambda _: None
    )
    line = 1
    start = end = 0
    while match := _VALUE_START.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
            brackets = text.count("{", start, end) + text.count("[", start, end)
            if brackets > MAX_JSON_DEPTH and is_too_deep(value):
                raise RecursionError
        except json.JSONDecodeError as error:
            place = f"{origin}, line {error.lineno}, column {error.colno}"
            raise InputError(f"{place}: not valid JSON ({error.msg}).") from None
        except RecursionError:
            limit = f"The limit is {MAX_JSON_DEPTH} levels."
            raise InputError(f"{origin}, line {line}: the JSON is nested too deeply. {limit}") from None
        yield line, value


def unpacked(cell: Any) -> Any:
    """Return the list or object in a cell of JSON text, as CSV and some Parquet files store them."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(InputError, ValueError):
            [(_, cell)] = json_values(cell, "a cell", number=Number)
    return cell


def read_json(
    path: Path,
    notices: list[str],
    hook: ObjectHook | None = None,
    encoding: str | None = None,
    origin: str | None = None,
) -> Any:
    text = read_text(path, notices, encoding=encoding, origin=origin)
    values = [value for _, value in json_values(text, origin or path, hook)]
    if len(values) != 1:
        raise InputError(f"{origin or path} should hold one JSON value, and holds {len(values)}.")
    return values[0]


def read_json_lines(
    path: Path, notices: list[str], encoding: str | None = None, origin: str | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object with its place in the file, which may also be one JSON list of objects."""
    text = read_text(path, notices, encoding=encoding, origin=origin)
    yield from json_objects(json_values(text, origin or path), origin or path)


def json_objects(values: Iterable[tuple[int, Any]], origin: object) -> Iterator[tuple[str, dict[str, Any]]]:
    for line, value in values:
        is_list = isinstance(value, list)
        for number, item in enumerate(value if is_list else [value], 1):
            place = f"{origin}, item {number}" if is_list else f"{origin}, line {line}"
            if not isinstance(item, dict):
                raise InputError(f"{place}: expected a JSON object in braces.")
            yield place, item
