"""Checkpoint files, and their place in a trial's folder where Ray Train does not manage them."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from sweeper.store import storage
from sweeper.store.storage import Location
from sweeper.store.trial_folder import Record, TrialFolder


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
        """Return None if the file is absent, truncated, or names an unknown class."""
        from trainables.training.serialization import loads

        try:
            saved = loads(storage.verify_checksum(file.read_bytes()) or b"")
        except (FileNotFoundError, SafetensorError, KeyError):
            return None
        return cls(**saved | {"record": Record.model_validate(saved["record"])})


def part_of(file: Location, rank: int) -> Location:
    """Return the file with one rank's part of a checkpoint."""
    if rank == 0:
        return file
    name = f"{file.name}-of-rank-{rank}"
    if isinstance(file, Path):
        return file.with_name(name)
    return replace(file, mirror=file.mirror.with_name(name), parts=(*file.parts[:-1], name))


class Checkpoints:
    """A one-worker trial's latest state, or the end of a shorter trial, in the trial's folder.

    Each rank writes and reads its own part, since the optimiser's state may be far larger than one GPU.
    All ranks must call each method together.
    """

    def __init__(self, folder: TrialFolder) -> None:
        self._folder = folder

    def save(self, snapshot: Snapshot) -> None:
        self._write(snapshot, self._folder.checkpoint)

    def latest(self, layout: tuple[object, ...]) -> Snapshot | None:
        """Return this rank's part of the best checkpoint of which every rank has its part."""
        from trainables.distributed.ranks import Ranks

        ranks = Ranks.current()
        for file in self._files():
            snapshot = Snapshot.read(part_of(file, ranks.rank))
            fits = snapshot is not None and snapshot.layout == layout
            moment = (snapshot.record.started, snapshot.record.done) if snapshot and fits else None
            if len(set(ranks.gather(moment))) == 1 and fits:
                return snapshot
        return None

    def _write(self, snapshot: Snapshot, file: Location) -> None:
        from trainables.distributed.ranks import Ranks

        ranks = Ranks.current()
        snapshot.write(part_of(file, ranks.rank))
        ranks.gather(None)  # a barrier: it counts only once all parts are there

    def _files(self) -> Iterator[Location]:
        """Yield the first rank's files to try, the best first."""
        yield self._folder.checkpoint
