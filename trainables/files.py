"""Atomic writes, which leave a file or folder either complete or absent."""

import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainables.errors import InputError


@contextmanager
def atomic_write(target: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path to fill with a file or a folder, which then takes `target`'s place.

    With `durable` it is synced to the disk first, so that a power cut or a full disk cannot leave it torn.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{uuid.uuid4().hex[:8]}.{target.name}")
    try:
        yield temporary
        if durable:
            for file in filter(Path.is_file, (temporary, *temporary.rglob("*"))):
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())
        if temporary.is_dir() and target.is_dir():
            shutil.rmtree(target)
        temporary.replace(target)
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary)
        else:
            temporary.unlink(missing_ok=True)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Like `atomic_write`, for a folder that the user names. Refuse to overwrite anything."""
    if not target.exists():
        with atomic_write(target, durable=False) as temporary:
            temporary.mkdir()
            yield temporary
    elif target.is_dir() and not any(target.iterdir()):
        # It may be someone's working folder, so it is filled and not replaced.
        with tempfile.TemporaryDirectory(prefix=".", dir=target) as scratch:
            yield Path(scratch)
            for entry in Path(scratch).iterdir():
                entry.rename(target / entry.name)
    else:
        raise InputError(f"{target} exists and is not an empty folder. Name a new one.")


def make_private(folder: Path) -> bool:
    """Take all rights to a folder from other users. Say whether that worked, since some mounts refuse or ignore it."""
    others = stat.S_IRWXG | stat.S_IRWXO
    with suppress(OSError):
        folder.chmod(stat.S_IMODE(folder.stat().st_mode) & ~others)
    return not folder.stat().st_mode & others


def user_cache() -> Path:
    """Return the folder for built-in models between runs, and for an object store's mirror during one."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sweeper"


def user_config() -> Path:
    """Return the folder for this user's secrets, which is made if need be and closed to other users."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "sweeper"
    folder.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
    make_private(folder)
    return folder
