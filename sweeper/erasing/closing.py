"""Puts a request's model, evidence and ledger in place together, wherever the command is killed.

They are first written to `closing/`, the ledger last. Without a ledger that folder is a draft, and is thrown
away. With one it is whole, and this command or the next moves its files into place.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sweeper.erasing.model_folder import MODEL
from sweeper.erasing.records import RECORDS
from sweeper.store import lock, storage
from trainables.errors import InputError

LEDGER = "ledger.json"
_CLOSING = "closing"


@contextmanager
def closing(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill with the files that are to replace those of `folder`."""
    draft = folder / _CLOSING
    _finish(folder)
    draft.mkdir()
    try:
        yield draft
    finally:
        _finish(folder)


def finish_stopped(folder: Path, dry_run: bool) -> None:
    """Clear up after a command that was killed while it wrote its results."""
    if not (folder / _CLOSING).is_dir() or not (folder / LEDGER).exists():
        return
    if not dry_run:
        with lock.acquire(folder):
            _finish(folder)
    elif (folder / _CLOSING / LEDGER).exists():
        raise InputError(
            f"The last request's results are not yet in place in {folder}. "
            "Run `sweeper erase` with only --out, which finishes that."
        )


def _finish(folder: Path) -> None:
    draft = folder / _CLOSING
    if (draft / LEDGER).exists():
        # The model goes first, so that no evidence ever stands beside an older model than its own.
        _move_model(draft, folder)
        for record in (draft / RECORDS).glob("*"):
            (folder / RECORDS).mkdir(exist_ok=True)
            record.rename(folder / RECORDS / record.name)
        for file in sorted(draft.glob("[!.]*.*"), key=lambda file: file.name == LEDGER):
            file.replace(folder / file.name)
    storage.remove(draft)


def _move_model(draft: Path, folder: Path) -> None:
    replaced = draft / "replaced"
    if (draft / MODEL).exists():
        if (folder / MODEL).exists():
            replaced.mkdir(exist_ok=True)
            (folder / MODEL).rename(replaced / MODEL)  # removing it in place could leave half of it
        (draft / MODEL).rename(folder / MODEL)
        for left in folder.glob(f".*.{MODEL}"):  # by an earlier release that was killed
            storage.remove(left)
    storage.remove(replaced)
