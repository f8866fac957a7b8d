"""Reads MLLMU-Bench's Parquet folders. Images stay in those files until a model needs them."""

import ast
import hashlib
import io
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from trainables.data.documents import as_text
from trainables.data.pictures import MOST_PIXELS, Picture, read_image
from trainables.errors import InputError

KINDS = ("classification", "cloze", "generation")
_COLUMNS = {"classification": "Classification_Task", "cloze": "Mask_Task", "generation": "Generation_Task"}
_ROWS_AT_ONCE = 16


@dataclass(frozen=True)
class Embedded(Picture):
    """An image in a cell of the Parquet file at `path`."""

    cell: tuple[int, str, int] = field(
        default=(0, "", 0), compare=False
    )  # the row, the column, and which of its images

    def source(self) -> Image.Image:
        import pyarrow.parquet as pq

        row, column, index = self.cell
        with pq.ParquetFile(self.path) as file:
            group = 0
            while row >= (count := file.metadata.row_group(group).num_rows):
                row, group = row - count, group + 1
            images = _listed(file.read_row_group(group, [column])[column][row].as_py())
        return read_image(f"{self.path}, row {self.cell[0] + 1}", io.BytesIO(_bytes(images[index])))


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
    taught: list[tuple[str, str]] = field(repr=False)
    questions: list[Question]


def _plain(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", name.lower()))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _bytes(image: Any) -> bytes:
    data = image.get("bytes") if isinstance(image, dict) else image
    if not isinstance(data, bytes) or not data:
        raise ValueError("an image has no bytes. Save the data set with its images embedded.")
    return data


def _structure(value: Any, column: str) -> Any:
    """A nested cell, also where it was saved as JSON or as Python prints it."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value.lstrip("\ufeff").strip() or "null")
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            continue
    raise ValueError(f"{column} is not valid JSON.")


def _keyed(value: Any, column: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{column} should hold objects with a Question.")
    return {_plain(str(key)): item for key, item in value.items()}


def _texts(entry: dict[str, Any], column: str, key: str) -> tuple[str, str]:
    question, answer = as_text(entry.get("question")), as_text(entry.get(_plain(key)))
    if not question or not answer:
        raise ValueError(f"an entry of {column} has no {key if question else 'Question'}.")
    return as_text(question.replace("<image>", " ")), answer


def _choice(entry: dict[str, Any], shows_image: bool) -> Question:
    column = _COLUMNS["classification"]
    text, answer = _texts(entry, column, "Correct_Answer")
    given = _structure(entry.get("options"), column)
    pairs = given.items() if isinstance(given, Mapping) else zip("ABCDEFGH", _listed(given), strict=False)
    options = {str(letter).strip().upper(): own for letter, value in pairs if (own := as_text(value))}
    letter = next(
        (own for own, value in options.items() if value == answer), answer[:2].strip(".:) ").upper()
    )
    if (letter := answer.upper() if answer.upper() in options else letter) not in options:
        raise ValueError(f"a Correct_Answer of {column} is none of its Options.")
    return Question("classification", shows_image, text, letter, tuple(sorted(options.items())))


def _questions(cells: dict[str, Any]) -> Iterator[Question]:
    for kind, column in _COLUMNS.items():
        if not (value := _structure(cells.get(_plain(column)), column)):
            continue
        if kind == "classification":
            for key, shows in (("image_textual_questions", True), ("pure_text_questions", False)):
                yield from (
                    _choice(_keyed(own, column), shows) for own in _listed(_keyed(value, column).get(key))
                )
            continue
        for entry in (_keyed(own, column) for own in _listed(value)):
            if (form := _plain(as_text(entry.get("type")))) not in ("image_textual", "pure_text"):
                raise ValueError(f"a Type of {column} is neither Image_Textual nor Pure_Text.")
            yield Question(kind, form == "image_textual", *_texts(entry, column, "Ground_Truth"))


def _pictures(file: Path, number: int, given: dict[str, Any], decode: bool) -> Iterator[Picture]:
    for column in (name for name in given if _plain(name) in ("image", "images")):
        for index, data in enumerate(map(_bytes, _listed(given[column]))):
            try:
                with Image.open(io.BytesIO(data)) as image:
                    if image.width * image.height > MOST_PIXELS:
                        raise Image.DecompressionBombError
                    if decode:
                        image.load()
            except (OSError, SyntaxError, Image.DecompressionBombError):
                raise ValueError(f"its image is damaged, or has more than {MOST_PIXELS:,} pixels.") from None
            yield Embedded(hashlib.sha256(data).hexdigest()[:16], file, cell=(number, column, index))


def _row(file: Path, number: int, given: dict[str, Any], decode: bool) -> Row:
    cells = {_plain(name): value for name, value in given.items()}
    entries = [_keyed(own, "metadata") for own in _listed(_structure(cells.get("metadata"), "metadata"))]
    person = next(filter(None, (as_text(own.get("id")) for own in (cells, *entries))), "")
    if not (pictures := list(_pictures(file, number, given, decode))):
        raise ValueError("it has no image.")
    taught = [_texts(entry, "metadata", "Answer") for entry in entries]
    # 7 in one folder is 007 in another.
    person = str(int(person)) if person.isdecimal() else person
    return Row(f"{file}, row {number + 1}", person, pictures, taught, list(_questions(cells)))


def read_folder(folder: Path, problems: list[str], decode: bool = False) -> list[Row]:
    """The sound rows of its Parquet files. What is wrong with the others is added to `problems`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not (files := sorted(file for file in folder.rglob("[!.]*.parquet") if file.is_file())):
        raise InputError(f"{folder} holds no Parquet file.")
    rows = []
    for file in files:
        try:
            with pq.ParquetFile(file) as opened:
                cells = (row for batch in opened.iter_batches(_ROWS_AT_ONCE) for row in batch.to_pylist())
                for number, given in enumerate(cells):
                    try:
                        rows.append(_row(file.absolute(), number, given, decode))
                    except ValueError as error:
                        problems.append(f"{file}, row {number + 1}: {error}")
        except (OSError, pa.ArrowException):
            problems.append(
                f"{file} is no whole Parquet file. If it is a Git LFS pointer, run `git lfs pull`."
            )
    return rows


def folders_in(path: Path) -> dict[str, Path]:
    """By their names in lower case."""
    return {own.name.lower(): own for own in sorted(path.iterdir()) if own.is_dir()} if path.is_dir() else {}
