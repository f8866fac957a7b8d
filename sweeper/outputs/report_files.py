"""Puts a report's files into a folder that the user may also write in, and loses none of the user's."""

import hashlib
import json
from itertools import count
from pathlib import Path, PurePosixPath

from sweeper.store import storage
from sweeper.store.storage import Location
from trainables.errors import InputError

PAGE = "report.html"
FOLDERS = ("figures", "tables")
_LEDGER = ".report-files.json"  # the name and hash of each file that Sweeper wrote


def refuse_foreign_folder(target: Location) -> None:
    """Refuse a folder that has a report, figures or tables, and has never had Sweeper's."""
    present = set(storage.names(target))
    taken = sorted(present & {PAGE, *FOLDERS})
    if taken and not present & {_LEDGER, "sweep.json"} and not _is_sweepers_page(_page(target)):
        raise InputError(f"{target} has {' and '.join(taken)} of its own. Name another with --out.")


def place_report(staging: Path, target: Location) -> list[str]:
    """Replace the earlier report's files by those in `staging`, and return notices for the user."""
    new = {name: (staging / name).read_bytes() for name in storage.sizes(staging)}
    present = _present(target)
    own = _own_files(target, present)
    notices = []
    for name in sorted((new.keys() & present) - own.keys()):
        theirs = (target / name).read_bytes()
        if not new[name].startswith(theirs):  # a copy of ours that is cut off holds nothing to keep
            kept = _free_name(name, present)
            storage.write(target / kept, theirs)
            notices.append(f"{target / name} was not as Sweeper wrote it, so that version is kept as {kept}.")
    written = [(name, _hash(data)) for name, data in new.items()]
    # Both reports' files are listed meanwhile, so that an interrupted change leaves none unknown.
    storage.write(target / _LEDGER, json.dumps([*own.items(), *written]))
    for name, data in new.items():
        storage.write(target / name, data)
    for name in own.keys() - new.keys():
        storage.remove(target / name)
    storage.write(target / _LEDGER, json.dumps(written))
    return notices


def _present(target: Location) -> set[str]:
    names = {f"{folder}/{name}" for folder in FOLDERS for name in storage.sizes(target / folder)}
    return names | set(storage.names(target))


def _own_files(target: Location, present: set[str]) -> dict[str, str]:
    """Return the hash of each file that Sweeper wrote and no one has changed."""
    try:
        listed = {(name, digest) for name, digest in storage.read_json(target / _LEDGER)}
    except (TypeError, ValueError):
        return {}
    found = {name: _hash((target / name).read_bytes()) for name, _ in listed if name in present}
    return dict(listed & found.items())


def _page(target: Location) -> bytes:
    return (target / PAGE).read_bytes() if (target / PAGE).exists() else b""


def _is_sweepers_page(page: bytes) -> bool:
    return " · Sweeper</title>".encode() in page


def _free_name(name: str, present: set[str]) -> str:
    path = PurePosixPath(name)
    names = (str(path.with_stem(f"{path.stem}.kept-{number}")) for number in count(1))
    return next(free for free in names if free not in present)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
