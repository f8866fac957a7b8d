"""What a run of the `front` search found by scaling its change and stopping early."""

import json
from dataclasses import dataclass

from sweeper.store import checksums
from sweeper.store.trial_folder import TrialFolder
from trainables.scaling.points import ScaleAndStop, Scores

_FILE = "trace.json"


@dataclass(frozen=True)
class Trace:
    scores: dict[ScaleAndStop, Scores]  # on validation, in the order in which they were taken
    kept: list[ScaleAndStop]  # each has a trial's folder of its own
    aim: str

    def write(self, folder: TrialFolder) -> None:
        checksums.write(
            folder.path / _FILE,
            json.dumps({"scores": [*self.scores.items()], "kept": self.kept, "aim": self.aim}),
        )

    @classmethod
    def read(cls, folder: TrialFolder) -> "Trace | None":
        stored = checksums.read_json(folder.path / _FILE)
        if stored is None:
            return None
        scores = {ScaleAndStop(*place): Scores(*values) for place, values in stored["scores"]}
        return cls(scores, [ScaleAndStop(*place) for place in stored["kept"]], stored["aim"])
