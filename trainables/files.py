"""Atomic writes, which leave a file or folder either complete or absent."""

import glob
import os
import shutil
import stat
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainables.disk import writing_to
from trainables.errors import InputError

_NOTE = "UNFINISHED.txt"
_NOTE_TEXT = """\
Sweeper is writing here, or was killed while it did. These files are unfinished and unchecked, and may hold
personal data. Do not use them. The same command removes this folder when it runs again, and so may you.
"""
# The shell's `read` returns when the pipe closes, which it does however this process ends.
# It waits in the background, since Ray kills the children of a worker that ends.
_REMOVE_AFTER_US = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$1") &'


@contextmanager
def atomic_write(target: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path to fill with a file or a folder, which then takes `target`'s place.

    With `durable` it is synced to the disk first, so that a power cut or a full disk cannot leave it torn.
    The path is hidden, so a model that the user will get belongs in `unfinished`.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{uuid.uuid4().hex[:8]}.{target.name}")
    try:
        with writing_to(target.parent):
            yield temporary
            if durable:
                sync(temporary)
        if temporary.is_dir() and target.is_dir():
            shutil.rmtree(target)
        temporary.replace(target)
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary)
        else:
            temporary.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file, or every file of a folder, is on the disk."""
    for file in filter(Path.is_file, (path, *path.rglob("*"))):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())


@contextmanager
def unfinished(target: Path) -> Iterator[Path]:
    """Yield a private folder beside `target` to prepare it in, whose name says so. It never outlives this process.

    Only if the whole machine or container stops is it left, in plain sight, for the next call to remove.
    """
    _remove_unfinished(target)
    work = target.with_name(f"{target.name}.unfinished-{uuid.uuid4().hex[:8]}")
    with removed_afterwards(work), writing_to(target.parent):
        work.mkdir(mode=stat.S_IRWXU, parents=True)
        (work / _NOTE).write_text(_NOTE_TEXT)
        yield work


@contextmanager
def removed_afterwards(folder: Path) -> Iterator[None]:
    """Remove a folder after the block, or as soon as this process is killed, even by kill -9. Never reuse its name."""
    command = ["/bin/sh", "-c", _REMOVE_AFTER_US, "sh", str(folder.absolute())]
    reading, writing = os.pipe()
    try:
        # In a session of its own, it hears no signal that is meant for the command.
        quiet = subprocess.DEVNULL
        subprocess.call(
            command,
            stdin=reading,
            stdout=quiet,
            stderr=quiet,
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(reading)
        os.close(writing)


def _remove_unfinished(target: Path) -> None:
    for left in target.parent.glob(f"{glob.escape(target.name)}.unfinished-{'[0-9a-f]' * 8}"):
        shutil.rmtree(left, ignore_errors=True)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a folder to fill, which then becomes the one that the user named. Refuse to overwrite anything."""
    target = target.absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    inside = target / "files"
    _remove_unfinished(target)
    _remove_unfinished(inside)
    # One that exists may be someone's working folder, so it is filled and not replaced.
    is_filled = target.exists()
    if is_filled and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder. Name a new one.")
    with unfinished(inside if is_filled else target) as work:
        staging = work / "files"
        staging.mkdir()
        yield staging
        if not (work / _NOTE).exists():
            raise InputError(f"Another command has begun to write {target} meanwhile.")
        if is_filled:
            # No model loads without its config, so that comes last.
            for entry in sorted(staging.iterdir(), key=lambda entry: entry.name.endswith("config.json")):
                entry.rename(target / entry.name)
        else:
            staging.rename(target)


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
