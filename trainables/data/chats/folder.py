"""Lists a data folder's files, and says which of those that hold no conversations may still hold rows."""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainables.data.chats.people_table import read_people
from trainables.data.pictures import IMAGE_SUFFIXES
from trainables.data.readers.imagefolder import SPLITS
from trainables.data.text import head_of, read_json
from trainables.errors import InputError

JSON = (".jsonl", ".json", ".ndjson")
SHEETS = (".csv", ".tsv", ".xlsx")
TURNS = re.compile(rb'"(messages|conversations?)"\s*:\s*\[')  # in a file's head, also if it is no valid JSON
_CONVERT = "Save it as JSON Lines, Parquet or CSV"
OTHER_FORMATS = {
    ".arrow": "is in Arrow's format. Save the data set with `to_parquet` or `to_json`",
    **dict.fromkeys(".gz .zst .bz2 .xz .lz4 .tar .tgz .zip .7z .rar".split(), "is packed. Unpack it first"),
    **dict.fromkeys(
        ".xls .xlsm .xlsb .ods .feather .avro .orc .pkl .pickle .db .sqlite .sqlite3 .tfrecord .h5".split(),
        f"is in a format that is not read. {_CONVERT}",
    ),
}
_LEFT_BY_SYSTEMS = re.compile(
    r"\.(_.*|git.*|cache|DS_Store|ipynb_checkpoints|venv)|__MACOSX|__pycache__|~\$.*"
)
_OUR_FOLDERS = ("ledger.json", "erase.yaml", "sweep.json")  # they hold a model's answers, and copies of rows
# What trainers, `datasets` and transformers write beside the data.
_SETTINGS = re.compile(
    r".*(config|args|\.index)|dataset_(infos?|dict)|(trainer_)?state|(all|train|eval|test|predict)_results"
    r"|tokenizer|vocab|added_tokens|special_tokens_map|chat_template"
)
_MAX_WORDS = 12  # of a value in a table of people. A longer one, or a question, is more likely a turn.
_NOBODYS_WORDS = {*SPLITS, *"data dataset metadata info config people part of shard rows sft q v".split()}


def data_files(path: Path, skipped: list[Path] | None = None) -> list[Path]:
    """Return the file itself, or all but the images in the folder. `skipped` takes the folders left out."""
    if not path.is_dir():
        return [path]

    def refuse(error: OSError) -> None:
        raise InputError(f"A folder in {path} cannot be read: {error.strerror}.")

    files, seen = [], {path.resolve()}
    for name, folders, names in os.walk(path, onerror=refuse, followlinks=True):
        folder = Path(name)
        for inner in sorted(folders):
            is_ours = any(os.path.exists(folder / inner / each) for each in _OUR_FOLDERS)  # noqa: PTH110
            real = (folder / inner).resolve()
            if is_ours or _LEFT_BY_SYSTEMS.fullmatch(inner) or real in seen:
                folders.remove(inner)
            if is_ours and skipped is not None:
                skipped.append(folder / inner)
            seen.add(real)
        others = (each for each in names if not each.lower().endswith(IMAGE_SUFFIXES))
        files += [folder / each for each in others if not _LEFT_BY_SYSTEMS.fullmatch(each)]
    # Rows are labelled by their file's number, which a table or a note beside them should not change.
    return sorted(
        files, key=lambda file: (file.suffix.lower() not in (*JSON, ".parquet"), len(file.parts), file)
    )


def split_of(file: Path, folder: Path) -> str | None:
    """Return the split that a name such as test/a.jsonl, forms_eval.json or validation-00000.parquet states."""
    words = re.findall("[a-z]+", file.stem.lower())
    names = [*file.relative_to(folder).parent.parts, *words[:1], *words[-1:]]
    splits = [SPLITS[name.lower()] for name in names if name.lower() in SPLITS]
    return "train" if "train" in splits else next(iter(splits), None)


def is_nobodys_name(file: Path, folder: Path) -> bool:
    """Return whether the path can stand in a message. Any other may hold the name of a person."""
    name = str(file.relative_to(folder).parent / file.name.partition(".")[0]).lower()
    suffixes = {"", *JSON, *SHEETS, *OTHER_FORMATS, ".parquet", ".txt", ".md"}
    words = set(re.findall(r"[^\W\d_]+", name))
    return words <= _NOBODYS_WORDS | {"readme"} and {each.lower() for each in file.suffixes} <= suffixes


def is_people_table(file: Path, encoding: str | None) -> bool:
    try:
        people = read_people(file, encoding=encoding).people.values()
    except InputError:
        return False
    values = (value for person in people for value in person.values.values())
    has_turns = any(value.endswith("?") or len(value.split()) > _MAX_WORDS for value in values)
    return any(person.name for person in people) and not has_turns


def is_settings(file: Path) -> bool:
    """Return whether it is one of the JSON objects that trainers keep, whose keys may look like a row's."""
    if file.suffix.lower() != ".json" or not _SETTINGS.fullmatch(file.stem.lower()) or not file.is_file():
        return False
    head = head_of(file)
    is_object = head.lstrip(b"\xef\xbb\xbf\xff\xfe \r\n\t").startswith(b"{")
    has_lines = re.search(rb"}\s*\n{", head)
    return is_object and not has_lines and not TURNS.search(head)


def may_hold_rows(file: Path, encoding: str | None) -> bool:
    """Return whether a file in which no conversations were found may still have been trained on."""
    suffix, stem = file.suffix.lower(), file.stem.lower()
    if not file.is_file() or not file.stat().st_size:
        return file.is_symlink() and not file.exists()
    if suffix in OTHER_FORMATS:
        return not _is_unpacked(file)
    if suffix not in (*JSON, *SHEETS, ".parquet"):
        return split_of(Path(file.name), Path()) is not None and suffix in (".txt", ".xml", "")
    if stem in ("trainer_log", "logging", "people") or is_settings(file) or is_people_table(file, encoding):
        return False
    if suffix != ".json":
        return True
    try:
        settings = read_json(file, [], encoding=encoding)
    except InputError:
        return True
    if stem == "metadata" and not TURNS.search(head_of(file)):  # it describes the data set
        return _has_records(settings)
    return any(len(text.split()) > 2 for text in _texts([settings])) or _has_records(settings)


def _is_unpacked(archive: Path) -> bool:
    """Return whether the folder has what the archive holds, or that is only images."""
    if archive.suffix.lower() != ".zip":
        return archive.suffix.lower() in (".gz", ".zst", ".bz2", ".xz") and archive.with_suffix("").is_file()
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(archive) as opened:
        names = [name for name in opened.namelist() if not name.lower().endswith(("/", *IMAGE_SUFFIXES))]
        return all(_LEFT_BY_SYSTEMS.fullmatch(Path(name).name) for name in names)
    return False


def _has_records(value: Any) -> bool:
    items = list(value.values()) if isinstance(value, dict) else []
    return any(
        isinstance(each, list) and any(isinstance(item, dict | list) for item in each)
        for each in [value, *items]
    )


def _texts(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            yield from _texts(value.values() if isinstance(value, dict) else value)
