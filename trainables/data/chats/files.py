"""Reads the records of one file of conversations."""

import re
from itertools import islice
from pathlib import Path
from typing import Any

from trainables.data.chats.conversation import Conversations
from trainables.data.chats.folder import JSON, OTHER_FORMATS, SHEETS, TURNS, data_files, is_settings
from trainables.data.chats.layouts import TEXT_KEYS, layout_of, with_usual_keys
from trainables.data.documents import STANDARD_FIELDS, Reading, UnknownLayout, field_name
from trainables.data.json_tables import Row
from trainables.data.readers.imagefolder import SPLITS
from trainables.data.tables import read_rows
from trainables.data.text import Number, head_of, json_objects, json_values, read_text, starts_with_keys
from trainables.errors import InputError

MAX_ROWS = 1_000_000
TABLES = (*SHEETS, ".parquet")
_BESIDE = "beside the rows"  # the field of each row that holds what its file has around them
_TRIED_FILES = 50  # a set of documents may have a label file for each image


def looks_like_rows(file: Path) -> bool:
    """Return whether the file has the suffix of a table or of JSON, or else begins as JSON rows do."""
    if not file.is_file() or is_settings(file):
        return False
    if file.suffix.lower() in (*JSON, *TABLES):
        return True
    is_json = head_of(file).lstrip(b"\xef\xbb\xbf\xff\xfe \r\n\t[").startswith(b"{")
    return is_json and file.suffix.lower() != ".ipynb" and starts_with_keys(file, *TEXT_KEYS)


def is_conversation(record: dict[str, Any]) -> bool:
    return layout_of(with_usual_keys(record)) is not None


def read_records(file: Path, shown: str, encoding: str | None, found: Conversations, limit: int) -> list[Row]:
    """Return at most `limit` records as they are stored, each with its place. Messages call the file `shown`."""
    suffix = file.suffix.lower()
    if suffix in OTHER_FORMATS:
        raise InputError(f"{shown} {OTHER_FORMATS[suffix]}.")
    if suffix in TABLES:
        return _table(file, shown, encoding, found, limit)
    if file.name.lower() == "metadata.json" and (rows := _table(file, shown, encoding, found, limit)):
        return rows
    text = read_text(file, found.notices, encoding=encoding, origin=shown)
    rows = list(islice(json_objects(json_values(text, shown, number=Number), shown), limit))
    if len(rows) == 1 and not is_conversation(rows[0][1]):
        return _unwrapped(rows[0][1], shown)[:limit] or rows
    return rows


def _table(file: Path, shown: str, encoding: str | None, found: Conversations, limit: int) -> list[Row]:
    def renamed(message: str) -> str:
        return message.replace(str(file), shown)

    reading = Reading("table", encoding=encoding, is_header=_is_header)
    try:
        rows = [(renamed(place), row) for place, row in islice(read_rows(file, reading), limit)]
    except UnknownLayout:
        return []
    except InputError as error:
        raise InputError(renamed(str(error))) from None
    found.notices += map(renamed, reading.notices)
    found.problems += map(renamed, reading.problems)
    return rows


def _is_header(cells: list[str]) -> bool:
    has_images = len(cells) > 1 and "file_name" in map(field_name, cells)
    return has_images or is_conversation(dict.fromkeys(cells, ""))


def _unwrapped(record: dict[str, Any], shown: str) -> list[Row]:
    """Return the rows in a file such as {"data": [...]} or {"train": [...], "test": [...]}, or none."""
    lists = {
        key: value
        for key, value in record.items()
        if isinstance(value, list) and any(isinstance(item, dict) and is_conversation(item) for item in value)
    }
    beside = {key: value for key, value in record.items() if key not in lists}
    rows: list[Row] = []
    for key, items in lists.items():
        around: dict[str, Any] = {_BESIDE: beside} if beside else {}
        if len(lists) > 1:
            around |= {"split": key} if key.lower() in SPLITS else {_BESIDE: beside | {key: None}}
        for item in items:
            rows.append((f"{shown}, item {len(rows) + 1}", around | item if isinstance(item, dict) else {}))
    return rows


def holds_conversations(path: Path, encoding: str | None = None) -> bool:
    """Return whether the data has turns, questions or captions, and is not one of labelled documents."""
    files = data_files(path.absolute())
    sheets = [file for file in files if file.suffix.lower() in SHEETS]
    for file in filter(looks_like_rows, dict.fromkeys(files[:_TRIED_FILES] + sheets[:_TRIED_FILES])):
        is_json = file.suffix.lower() not in TABLES
        if is_json and TURNS.search(head_of(file)):
            return True
        if is_json and not starts_with_keys(file, *TEXT_KEYS):
            continue  # a label file may be large, and would be parsed twice
        try:
            first = read_records(file, str(file), encoding, Conversations(), limit=2)
        except InputError:
            if _has_question_header(file):
                return True  # so that the cause is told
            continue
        if any(is_conversation(row) and STANDARD_FIELDS.isdisjoint(map(field_name, row)) for _, row in first):
            return True
    return False


def _has_question_header(file: Path) -> bool:
    names = re.findall(r"\w+", head_of(file)[:500].partition(b"\n")[0].decode("ascii", "ignore"))
    return (
        file.suffix.lower() in SHEETS
        and "file_name" not in names
        and is_conversation(dict.fromkeys(names, ""))
    )
