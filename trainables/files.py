"""Writing that leaves a file or folder whole or absent."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainables.errors import InputError


@contextmanager
def whole(target: Path) -> Iterator[Path]:
    """Yield a path to fill with a file or a folder, which then takes `target`'s place."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex[:8]}.{target.name}")
    try:
        yield draft
        if draft.is_dir() and target.is_dir():
            shutil.rmtree(target)
        draft.replace(target)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink(missing_ok=True)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Like `whole`, for a folder that the user names. It overwrites nothing."""
    if not target.exists():
        with whole(target) as draft:
            draft.mkdir()
            yield draft
    elif target.is_dir() and not any(target.iterdir()):
        # It may be someone's working folder, so it is filled and not replaced.
        with tempfile.TemporaryDirectory(prefix=".", dir=target) as scratch:
            yield Path(scratch)
            for entry in Path(scratch).iterdir():
                entry.rename(target / entry.name)
    else:
        raise InputError(f"{target} exists and is not an empty folder. Name a new one.")


def write_text(target: Path, text: str) -> None:
    with whole(target) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def write_json(target: Path, value: object) -> None:
    write_text(target, json.dumps(value, ensure_ascii=False, allow_nan=False) + "\n")


def user_cache() -> Path:
    """Where things that hold no user data are kept between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sweeper"
