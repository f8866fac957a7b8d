"""Writing that leaves a file or folder whole or absent."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainables.errors import InputError


@contextmanager
def atomic_write(target: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path to fill with a file or a folder, which then takes `target`'s place.

    A `durable` one is on the disk before that, so that a power cut or a full disk cannot leave it torn.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex[:8]}.{target.name}")
    try:
        yield draft
        for file in (draft, *draft.rglob("*")) if durable else ():
            if file.is_file():
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())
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
    """Like `atomic_write`, for a folder that the user names. It overwrites nothing."""
    if not target.exists():
        with atomic_write(target, durable=False) as draft:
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


def user_cache() -> Path:
    """Where built-in models are kept between runs, and the mirror of an object store during one."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sweeper"
