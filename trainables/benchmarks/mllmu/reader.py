"""Reads MLLMU-Bench's Parquet folders. Images stay in those files until a model needs them."""

import ast
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainables.data.documents import snake_case
from trainables.data.embedded import as_list, embedded_pictures, folder_rows
from trainables.data.pictures import Picture
from trainables.data.text import MAX_JSON_DEPTH, as_text, is_too_deep

KINDS = ("classification", "cloze", "generation")
_COLUMNS = {"classification": "Classification_Task", "cloze": "Mask_Task", "generation": "Generation_Task"}


@dataclass(frozen=True)
class Question:
    kind: str
    shows_image: bool
    text: str = field(repr=False)
    answer: str = field(repr=False)  # for classification, its letter
    options: tuple[tuple[str, str], ...] = field(default=(), repr=False)


@dataclass
class Row:
    origin: str
    person: str  # empty where the row does not say
    pictures: list[Picture]
    taught: list[tuple[str, str]] = field(repr=False)  # the training questions and answers
    questions: list[Question]


def _parse_nested(value: Any, column: str) -> Any:
    """Return a nested cell's value, also where it was saved as JSON or as Python prints it."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            parsed = parse(value.lstrip("\ufeff").strip() or "null")
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            continue
        if not is_too_deep(parsed):
            return parsed
    raise ValueError(f"{column} is not valid JSON, or is nested more than {MAX_JSON_DEPTH} levels deep.")


def _as_object(value: Any, column: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{column} should hold objects with a Question.")
    return {snake_case(str(key)): item for key, item in value.items()}


def _texts(entry: dict[str, Any], column: str, key: str) -> tuple[str, str]:
    question, answer = as_text(entry.get("question")), as_text(entry.get(snake_case(key)))
    if not question or not answer:
        raise ValueError(f"an entry of {column} has no {key if question else 'Question'}.")
    return as_text(question.replace("<image>", " ")), answer


def _choice(entry: dict[str, Any], shows_image: bool) -> Question:
    column = _COLUMNS["classification"]
    text, answer = _texts(entry, column, "Correct_Answer")
    raw = _parse_nested(entry.get("options"), column)
    pairs = raw.items() if isinstance(raw, Mapping) else zip("ABCDEFGH", as_list(raw), strict=False)
    options = {str(letter).strip().upper(): as_text(value) for letter, value in pairs if as_text(value)}
    # The answer may be a letter, an option's text, or a letter with its text, as in "B) Lima".
    by_text = [letter for letter, option in options.items() if option == answer]
    for letter in (answer.upper(), *by_text, answer[:2].strip(".:) ").upper()):
        if letter in options:
            return Question("classification", shows_image, text, letter, tuple(sorted(options.items())))
    raise ValueError(f"a Correct_Answer of {column} is none of its Options.")


def _questions(cells: dict[str, Any]) -> Iterator[Question]:
    for kind, column in _COLUMNS.items():
        value = _parse_nested(cells.get(snake_case(column)), column)
        if value and kind == "classification":
            for key, shows_image in (("image_textual_questions", True), ("pure_text_questions", False)):
                for entry in as_list(_as_object(value, column).get(key)):
                    yield _choice(_as_object(entry, column), shows_image)
        elif value:
            for entry in (_as_object(item, column) for item in as_list(value)):
                form = snake_case(as_text(entry.get("type")))
                if form not in ("image_textual", "pure_text"):
                    raise ValueError(f"a Type of {column} is neither Image_Textual nor Pure_Text.")
                yield Question(kind, form == "image_textual", *_texts(entry, column, "Ground_Truth"))


def _row(place: str, file: Path, number: int, raw: dict[str, Any], decode: bool) -> Row:
    cells = {snake_case(name): value for name, value in raw.items()}
    metadata = _parse_nested(cells.get("metadata"), "metadata")
    entries = [_as_object(item, "metadata") for item in as_list(metadata)]
    person = next(filter(None, (as_text(item.get("id")) for item in (cells, *entries))), "")
    pictures = list(embedded_pictures(file, number, raw, decode))
    if not pictures:
        raise ValueError("it has no image.")
    taught = [_texts(entry, "metadata", "Answer") for entry in entries]
    person = str(int(person)) if person.isdecimal() else person  # 7 in one folder is 007 in another
    return Row(place, person, pictures, taught, list(_questions(cells)))


def read_folder(folder: Path, problems: list[str], decode: bool = False) -> list[Row]:
    """Return the valid rows of the folder's Parquet files, and add what is wrong with others to `problems`."""
    rows = []
    for place, file, number, cells in folder_rows(folder, problems):
        try:
            rows.append(_row(place, file, number, cells, decode))
        except ValueError as error:
            problems.append(f"{place}: {error}")
    return rows


def folders_in(path: Path) -> dict[str, Path]:
    """Return the folders under `path`, by their names in lower case."""
    return {folder.name.lower(): folder for folder in sorted(path.glob("*")) if folder.is_dir()}
