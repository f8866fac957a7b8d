"""Checksums of stored work, so that a damaged file counts as absent. A copy may lack these hidden files."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeper.store import storage
from sweeper.store.storage import Location, Remote
from trainables.keys import file_key

# Each file and content that has passed. Reading it again then takes one request to a store, and not two.
_passed: set[tuple[str, str]] = set()


def _beside(file: Location) -> Location:
    """Return the hidden file that holds a file's checksum."""
    name = f".{file.name}.sha256"
    if isinstance(file, Remote):
        return replace(file, mirror=file.mirror.with_name(name), parts=(*file.parts[:-1], name))
    return file.with_name(name)


def write(file: Location, data: bytes | str) -> None:
    """Write a file and its checksum. The checksum comes first, so that a crash leaves no file without one."""
    data = data.encode() if isinstance(data, str) else data
    storage.write(_beside(file), hashlib.sha256(data).hexdigest())
    storage.write(file, data)


def read(file: Location) -> bytes | None:
    """Return a file's content, or None if it is absent or differs from its checksum."""
    try:
        data = file.read_bytes()
    except FileNotFoundError:
        return None
    checksum = hashlib.sha256(data).hexdigest()
    if (str(file), checksum) not in _passed:
        with suppress(FileNotFoundError):
            if _beside(file).read_bytes() != checksum.encode():
                return None
        _passed.add((str(file), checksum))
    return data


def read_json(file: Location) -> Any:
    """Return a file's JSON value, or None if the file is absent, cut off or damaged."""
    with suppress(ValueError):
        return json.loads(read(file) or b"")


def of_folder(folder: Path) -> dict[str, str]:
    """Return the checksum of every file below a folder, by its relative path."""
    return {name: file_key(folder / name) for name in sorted(storage.sizes(folder))}


def of_file(file: Location) -> str | None:
    """Return a file's checksum as `of_folder` gives it, or None if it is absent."""
    try:
        return (
            file_key(file) if isinstance(file, Path) else hashlib.sha256(file.read_bytes()).hexdigest()[:16]
        )
    except FileNotFoundError:
        return None


def all_match(folder: Location, expected: dict[str, str]) -> bool:
    return all(of_file(folder / name) == checksum for name, checksum in expected.items())
