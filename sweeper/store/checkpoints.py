"""Checkpoint files, and their place in a trial's folder where Ray Train does not manage them."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from safetensors import SafetensorError

from sweeper.store import storage
from sweeper.store.folder import Record, TrialFolder
from sweeper.store.storage import Location


@dataclass(frozen=True)
class Snapshot:
    layout: tuple[object, ...]  # only a job with the same layout can resume from it
    record: Record
    state: dict[str, Any]
    inherited: bool = False  # whether it is the end of a shorter trial

    def write(self, file: Location) -> None:
        """Write the checkpoint. If a plugin's state cannot be stored, write one that `read` ignores."""
        from trainables.training.serialization import dumps

        try:
            data = dumps(vars(self) | {"record": self.record.model_dump()})
        except (TypeError, KeyError, NotImplementedError) as error:  # the last two from unusual tensors
            warnings.warn(f"{self.record.method} cannot resume from checkpoints: {error}.", stacklevel=1)
            data = b""  # Ray Train expects a file for each checkpoint that is reported
        storage.write(file, storage.add_checksum(data))

    @classmethod
    def read(cls, file: Location) -> "Snapshot | None":
        """Return None if the file is absent, truncated, an earlier release's pickle, or names an unknown class."""
        from trainables.training.serialization import loads

        try:
            saved = loads(storage.verify_checksum(file.read_bytes()) or b"")
        except (FileNotFoundError, SafetensorError, KeyError):
            return None
        return cls(**saved | {"record": Record.model_validate(saved["record"])})


class Checkpoints:
    """One file in the trial's folder: a one-worker trial's latest state, or the end of a shorter trial."""

    def __init__(self, folder: TrialFolder) -> None:
        self._folder = folder

    def save(self, snapshot: Snapshot) -> None:
        """Write the checkpoint. All ranks must call this together."""
        snapshot.write(self._folder.checkpoint)

    def latest(self, layout: tuple[object, ...]) -> Snapshot | None:
        snapshots = map(Snapshot.read, self._files())
        return next((snapshot for snapshot in snapshots if snapshot and snapshot.layout == layout), None)

    def _files(self) -> Iterator[Location]:
        """Yield the files to try, the best first."""
        yield self._folder.checkpoint
