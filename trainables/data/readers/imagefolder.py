"""Hugging Face's imagefolder: a metadata table whose `file_name` column leads to each image."""

from pathlib import Path
from typing import Any

from trainables.data.documents import Reading, as_text, field_name
from trainables.data.readers import DocumentReader
from trainables.data.tables import read_rows
from trainables.errors import InputError

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_SPLITS = {
    "train": "train",
    "validation": "validation",
    "val": "validation",
    "valid": "validation",
    "test": "test",
}


def _metadata(folder: Path) -> list[Path]:
    found = sorted(
        f for f in folder.iterdir() if f.stem.lower() == "metadata" and f.suffix.lower() in _SUFFIXES
    )
    if len(found) > 1:
        raise InputError(
            f"{folder} has both {found[0].name} and {found[1].name}. Keep one, or name the file."
        )
    return found


def _by_field(place: str, row: dict[str, Any]) -> dict[str, Any]:
    columns: dict[str, str] = {}
    for column in sorted(row, key=lambda column: column != "file_name"):
        name = field_name(column)
        if name == "file_name" and columns.get(name) == "file_name":
            continue  # a looser spelling such as `image` yields to the real column
        if name and columns.setdefault(name, column) != column:
            raise InputError(
                f"{place}: the columns '{columns[name]}' and '{column}' both mean {name}. Keep one."
            )
    return {name: row[column] for name, column in columns.items()}


class ImageFolder(DocumentReader):
    name = "imagefolder"
    expects = (
        "an imagefolder (metadata.csv, .jsonl or .parquet, there or under train/, validation/ and test/)"
    )

    def label_files(self, path: Path) -> list[Path]:
        if path.is_file():
            return [path] if path.suffix.lower() in (*_SUFFIXES, ".txt", ".ndjson") else []
        splits = sorted(f for f in path.iterdir() if f.is_dir() and f.name.lower() in _SPLITS)
        return _metadata(path) or [file for folder in splits for file in _metadata(folder)]

    def read(self, file: Path, path: Path, reading: Reading) -> None:
        split = None if path in (file, file.parent) else _SPLITS[file.parent.name.lower()]
        rows = read_rows(
            file, lambda name: field_name(name) == "file_name", reading.notices, reading.problems
        )
        for place, row in rows:
            values = _by_field(place, row)
            name = values.pop("file_name", None)
            if not as_text(name):
                reading.problems.append(f"{place}: no file_name.")
                continue
            face = values.pop("face_box", None)
            reading.add(place, file.parent, str(name), values, face, split)
