"""A run folder's copy of a built-in model. The run's adapters fit only those very weights."""

import json
from dataclasses import dataclass
from pathlib import Path

from sweeper.spec.code import code_in
from sweeper.store import checksums, storage
from sweeper.store.storage import Location
from trainables.errors import InputError


@dataclass(frozen=True)
class ModelCopy:
    path: Location

    @property
    def marker(self) -> Location:
        """The file that is written last, since a store takes a folder file by file. It lists the checksums."""
        return self.path / "whole"

    def recorded(self) -> dict[str, str]:
        """Return the files' checksums."""
        return storage.read_json(self.marker) or {}

    def seal(self, file_checksums: dict[str, str]) -> None:
        storage.write(self.marker, json.dumps(file_checksums))

    def is_intact(self) -> bool:
        return self.marker.exists() and is_intact(storage.fetch(self.path), self.recorded())

    def require_intact(self) -> None:
        if not self.is_intact():
            raise InputError(
                f"The model {self.path} is missing or damaged. Run the sweep again to restore it."
            )


def is_intact(folder: Path, recorded: dict[str, str]) -> bool:
    # A built-in model has no code, and whoever added some could add its checksum too.
    return bool(recorded) and not any(code_in(folder)) and checksums.all_match(folder, recorded)
