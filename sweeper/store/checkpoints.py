"""What a checkpoint holds, and where one lies when Ray Train does not keep it."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sweeper.store import storage
from sweeper.store.folder import Record, TrialFolder
from sweeper.store.storage import Location


@dataclass(frozen=True)
class Snapshot:
    layout: tuple[object, ...]  # the state serves only a job with the same
    record: Record
    state: dict[str, Any]
    inherited: bool = False  # it is the end of a shorter trial

    def write(self, file: Location) -> None:
        import torch

        torch.save(vars(self) | {"record": self.record.model_dump()}, data := io.BytesIO())
        storage.write(file, storage.sealed(data.getvalue()))

    @classmethod
    def read(cls, file: Location) -> "Snapshot | None":
        """None if the file is absent or torn."""
        import torch

        try:
            data = storage.unsealed(file.read_bytes())
        except FileNotFoundError:
            return None
        if data is None:
            return None
        saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
        return cls(**saved | {"record": Record.model_validate(saved["record"])})


class Checkpoints:
    """One file in the job's slot. A one-worker trial keeps its state there, and a successor finds its start."""

    def __init__(self, slot: TrialFolder) -> None:
        self._folder = slot

    def save(self, snapshot: Snapshot) -> None:
        """All ranks call this together."""
        snapshot.write(self._folder.checkpoint)

    def latest(self, layout: tuple[object, ...]) -> Snapshot | None:
        snapshots = map(Snapshot.read, self._files())
        return next((snapshot for snapshot in snapshots if snapshot and snapshot.layout == layout), None)

    def _files(self) -> Iterator[Location]:
        """The places to look in, the best first."""
        yield self._folder.checkpoint
