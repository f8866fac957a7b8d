"""The record of the code that this user has consented to. It is in their own folder, so no run folder can forge it.

Code is known by its content, so it may move. Code that the user named themselves is also known by its place, so
they may edit it.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sweeper.spec.code import Code
from trainables.files import user_config


def remember(code: Iterable[Code]) -> None:
    """Note the consent to this code as it is now."""
    for each in code:
        _add(each.content)


def remember_as_own(code: Iterable[Code]) -> None:
    """Note the consent to code that the user named, and to their later edits of it."""
    for each in code:
        _add(each.content)
        if each.place:
            _add(_place(each))
        if each.module:
            _add(("module", each.module))  # as it is known while it cannot be found


def remember_beside(code: Iterable[Code], anchor: Path) -> None:
    """Note where the user's own code lies from a run folder's file, so that it stays theirs when both are moved."""
    for each in code:
        if each.place and _has(_place(each)) and anchor.exists():
            _add(_place_beside(each, anchor))


def is_known(code: Code, anchor: Path) -> bool:
    if _has(code.content):
        return True
    if code.place is None:
        return False
    return _has(_place(code)) or (anchor.exists() and _has(_place_beside(code, anchor)))


def _place(code: Code) -> tuple[str, ...]:
    return "place", str(code.place), code.module


def _place_beside(code: Code, anchor: Path) -> tuple[str, ...]:
    # A file keeps these two when its folder is moved, and no copy or archive can be given them.
    found = anchor.stat()
    identity = f"{found.st_ino} {found.st_ctime_ns}"
    return "beside", identity, os.path.relpath(str(code.place), anchor.parent), code.module


def _entry(key: tuple[str, ...]) -> Path:
    """Return the empty file that stands for one consent. Commands that run together then need no lock."""
    return user_config() / "trusted-code" / hashlib.sha256(json.dumps(key).encode()).hexdigest()


def _has(key: tuple[str, ...]) -> bool:
    with suppress(OSError):
        return _entry(key).exists()
    return False


def _add(key: tuple[str, ...]) -> None:
    with suppress(OSError):  # with a read-only home, each later command asks for --trust-code
        entry = _entry(key)
        entry.parent.mkdir(exist_ok=True)
        entry.touch()
