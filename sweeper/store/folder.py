"""The run folder: the record of a sweep, of which MLflow and the tables are views."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeper.store import checksums, lock, migrate, storage
from sweeper.store.migrate import FORMAT
from sweeper.store.read_once import ReadOnce
from sweeper.store.storage import Location, Remote
from sweeper.store.trial_folder import Record, TrialFolder, json_line
from trainables.disk import DiskFullError, full_disk
from trainables.errors import InputError, damaged
from trainables.files import make_private, user_cache

SAVED_SPEC = "spec-as-given.json"
# The driver writes these on its local disk. On an object store they are fetched first and uploaded last.
_DRIVER_FILES = ("mlflow.db", "mlflow-artifacts", "sweeper.log")


def _is_whole(name: str, data: bytes) -> bool:
    """Say whether a result file has its end, which tells a cut-off one that has no checksum."""
    if name.endswith(".json"):
        try:
            return isinstance(json.loads(data), dict)
        except (ValueError, RecursionError):
            return False
    return data.endswith(b"PAR1") or not name.endswith(".parquet")


class RunFolder:
    def __init__(self, path: Location) -> None:
        self.path = path
        self.models = path / "models"
        # The folder itself, or for one on an object store its mirror, which each node has at the same path.
        self.local = storage.mirror(path)
        self.data = self.local / "data"
        self.log = self.local / "sweeper.log"
        self.features = self.local / "cache" / "features"
        self.scratch = self.local / "cache" / "ray"
        self.read_once = ReadOnce()

    @classmethod
    def at(cls, text: str | Path) -> "RunFolder":
        location = storage.locate(str(text), Path.cwd(), user_cache() / "mirrors")
        return cls(location if isinstance(location, Remote) else location.resolve())

    def reference(self, key: str) -> TrialFolder:
        return TrialFolder(self.path / "references" / key)

    def trial(self, key: str) -> TrialFolder:
        return TrialFolder(self.path / "trials" / key)

    def trial_records(self) -> dict[str, Record]:
        keys = (key for key in storage.names(self.path / "trials") if not key.startswith("."))
        records = {key: self.trial(key).record() for key in keys}
        return {key: record for key, record in records.items() if record}

    def manifest(self) -> dict[str, Any]:
        try:
            manifest = dict(json.loads((self.path / "sweep.json").read_bytes()))
            version = int(manifest["format"])
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError, RecursionError):
            if {"sweep.json", SAVED_SPEC} <= set(storage.names(self.path)):
                raise damaged(self.path, "sweep.json") from None
            raise InputError(f"{self.path} is not a run folder: it has no readable sweep.json.") from None
        if version > FORMAT:
            raise InputError(
                f"{self.path} was written by a newer Sweeper (format {version}). Upgrade to open it."
            )
        return manifest

    def update_manifest(self, **entries: Any) -> None:
        file = self.path / "sweep.json"
        stored = storage.read_json(file)
        is_whole = isinstance(stored, dict) and isinstance(stored.get("format"), int)
        if is_whole or (stored is not None and not (self.path / SAVED_SPEC).exists()):
            manifest = self.manifest()  # which refuses another program's sweep.json
        else:
            copy = storage.read_json(self.path / "results.json")
            manifest = migrate.surviving_entries(copy if isinstance(copy, dict) else {})
        storage.write(file, json_line({"format": FORMAT} | manifest | entries))

    def upgrade_to_read(self) -> None:
        """Upgrade the folder if its records cannot be read as they are. A command that claims it need not."""
        manifest = self.manifest()
        if manifest["format"] == FORMAT or not migrate.is_from_6ff83c2(manifest):
            return
        try:
            with lock.acquire(self.path):
                migrate.upgrade(self)
        except PermissionError:
            raise InputError(
                f"{self.path} is from an earlier Sweeper, and must be upgraded. Copy it to where you can write."
            ) from None

    def result(self, name: str) -> bytes:
        """Return one of the files that a sweep writes at its end."""
        self.manifest()
        data = checksums.read(self.path / name)
        if data and _is_whole(name, data):
            return data
        raise InputError(f"{self.path} has no whole {name}. Run the sweep to its end: finished work is kept.")

    @contextmanager
    def temporary_mirror(self, inside: Path) -> Iterator["RunFolder"]:
        """Yield the folder for reading. What is fetched from an object store lies `inside` until the end."""
        with tempfile.TemporaryDirectory(prefix="fetched-", dir=inside) as scratch:
            remote = isinstance(self.path, Remote) and replace(self.path, mirror=Path(scratch))
            yield RunFolder(remote or self.path)

    def in_use(self) -> bool:
        return lock.in_use(self.path)

    @contextmanager
    def claim(self, warn: Callable[[str], None] = lambda notice: None) -> Iterator[None]:
        """Create or reopen the folder, and keep other runs and other users out of it."""
        with ExitStack() as stack:
            try:
                present = [name for name in storage.names(self.path) if not name.startswith(".")]
                if present and "sweep.json" not in present:
                    raise InputError(
                        f"{self.path} holds other files and is no run folder. Name another with --out."
                    )
                # Raw answers and adapters hold personal data.
                self.local.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.enter_context(lock.acquire(self.path))
                self.update_manifest()
                migrate.upgrade(self)
                # Git and `ray job submit --working-dir` both pass over a folder that has this.
                ignored = self.local / ".gitignore"
                theirs = ignored.read_bytes() if ignored.exists() else b""
                if b"*" not in theirs.splitlines():
                    storage.write(ignored, (theirs and theirs + b"\n") + b"*\n")
            except OSError as error:
                if full_disk(error):
                    raise DiskFullError(self.local) from None
                reason = error.strerror or error
                raise InputError(f"The run folder {self.path} cannot be written: {reason}.") from None
            if not make_private(self.local):
                warn(
                    f"{self.local} stays open to other users, since its mode cannot be changed. "
                    "It will hold personal data, so restrict it in another way."
                )
            if isinstance(self.path, Remote):
                stack.enter_context(self._sync_driver_files())
            yield

    @contextmanager
    def _sync_driver_files(self) -> Iterator[None]:
        for name in _DRIVER_FILES:
            if not (self.local / name).exists():  # a killed run leaves newer ones than the store has
                storage.fetch(self.path / name)
        try:
            yield
        finally:
            for name in _DRIVER_FILES:
                if (self.local / name).exists():
                    storage.upload(self.local / name, self.path / name)
            shutil.rmtree(self.local, ignore_errors=True)
