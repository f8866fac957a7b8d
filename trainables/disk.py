"""Tells a full disk from other errors, in whichever form a library or another process reports it."""

import errno
import math
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainables.errors import InputError

# safetensors, pyarrow, torch and SQLite have error types of their own, and Ray passes errors on as text.
_WORDS = re.compile(
    r"No space left on device|quota exceeded \(os error|Disk quota exceeded|database or disk is full|OutOfDiskError"
)
_OWN_WORDS = re.compile(r"the disk is full at (.+) \(No space left on device\)\. Finished")
_NO_ROOM_BYTES = 2**16
_LITTLE_ROOM_BYTES = 2**26  # not 0, since what failed may have been removed again


class DiskFullError(OSError):
    """It ends the command, and is no trial's fault."""

    def __init__(self, place: object) -> None:
        super().__init__(errno.ENOSPC, "No space left on device", str(place))

    def __str__(self) -> str:
        return (
            f"the disk is full at {self.filename} ({self.strerror}). "
            "Finished work is kept: once there is room, the same command goes on."
        )

    def __reduce__(self) -> tuple[object, ...]:
        return DiskFullError, (self.filename,)


def full_disk(error: BaseException, *places: Path) -> DiskFullError | None:
    """Return the plain error if a full disk led to this one. `places` are being written, the likeliest first."""
    causes = list(_causes(error))
    for cause in reversed(causes):  # the first to happen knows the place best
        if told := told_in(str(cause)):
            return told
    for cause in reversed(causes):
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            file = cause.filename2 or cause.filename  # a copy names its source first
            return DiskFullError(Path(file).parent if isinstance(file, str | Path) else _fullest(places))
    # A message about the input may quote anything.
    if any(_WORDS.search(str(cause)) for cause in causes if not isinstance(cause, InputError)):
        return DiskFullError(_fullest(places))
    # Ray's own processes just die or time out, so an error that names no cause is put down to a disk without room.
    if isinstance(error, InputError) or getattr(error, "errno", None):
        return None
    fullest = min([*places, _temporary()], key=_room)
    return DiskFullError(fullest) if _room(fullest) < _NO_ROOM_BYTES else None


def told_in(text: str) -> DiskFullError | None:
    """Return the error that another process has put into words."""
    told = _OWN_WORDS.search(text)
    return DiskFullError(told[1]) if told else None


@contextmanager
def writing_to(*places: Path) -> Iterator[None]:
    """Raise DiskFullError in place of whatever error a full disk causes in the block."""
    try:
        yield
    except Exception as error:
        if full := full_disk(error, *places):
            raise full from None
        raise


def _fullest(places: tuple[Path, ...]) -> object:
    """Return the place with the least room. Under a quota none seems full, and then it is the likeliest."""
    temporary = _temporary()
    fullest = min([*places, temporary], key=_room)
    if _room(fullest) < _LITTLE_ROOM_BYTES:
        return fullest
    return places[0] if places else f"this command's output or {temporary}"


def _temporary() -> Path:
    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError:  # none of the usual folders could be written
        return Path("/tmp")


def _room(place: Path) -> float:
    with suppress(OSError):
        usage = shutil.disk_usage(place)
        if usage.total:  # some mounts report no size at all
            return usage.free
    return math.inf


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
