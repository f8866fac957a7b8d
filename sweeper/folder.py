"""The run folder: the record of a sweep, of which MLflow and the tables are views."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from trainables.benchmarks import Metrics, Split, Task
from trainables.errors import InputError
from trainables.files import write_json, write_text

FORMAT = 1

Status = Literal["running", "finished", "pruned", "diverged", "failed"]


class Record(BaseModel):
    """How one training run went. It holds no personal value."""

    status: Status = "running"
    reason: str | None = None
    # What it was, so that a folder can be read, and a search resumed, without the spec.
    method: str
    params: dict[str, Any]
    seed: int
    started: float
    seconds: float = 0
    done: int = 0
    total: int | None = None
    engine: str | None = None
    forget_set_size: int | None = None
    curves: list[dict[str, float]] = Field(default_factory=list)


@dataclass(frozen=True)
class Slot:
    """The files of one reference or trial."""

    path: Path

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def error_log(self) -> Path:
        return self.path / "error.txt"

    @property
    def prune_order(self) -> Path:
        return self.path / "prune"

    @property
    def shared(self) -> Path:
        """What trials have measured on this reference."""
        return self.path / "shared"

    def record(self) -> Record | None:
        try:
            return Record.model_validate_json((self.path / "record.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def save(self, record: Record) -> None:
        write_text(self.path / "record.json", record.model_dump_json() + "\n")

    def clear(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.path)

    def save_answers(self, task: Task, split: Split, outputs: Sequence[str], metrics: Metrics) -> None:
        rows = (
            {"id": probe.id, "output": text} for probe, text in zip(task.probes(split), outputs, strict=True)
        )
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        write_text(self._answers(task, split, "jsonl"), lines)
        write_json(self._answers(task, split, "scores.json"), metrics)

    def metrics(self, task: Task, split: Split) -> Metrics | None:
        """The scores on exactly these probes, decoding and rules, if they were taken."""
        try:
            return dict(json.loads(self._answers(task, split, "scores.json").read_bytes()))
        except (FileNotFoundError, ValueError):
            return None

    def outputs(self, task: Task, split: Split) -> list[str] | None:
        try:
            outputs = [
                json.loads(line)["output"]
                for line in self._answers(task, split, "jsonl").read_bytes().splitlines()
            ]
        except (FileNotFoundError, ValueError):
            return None
        return outputs if len(outputs) == len(task.probes(split)) else None

    def _answers(self, task: Task, split: Split, suffix: str) -> Path:
        return self.path / "answers" / f"{split}-{task.key(split)}.{suffix}"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def features(self) -> Path:
        return self.path / "cache" / "features"

    @property
    def scratch(self) -> Path:
        return self.path / "cache" / "ray"

    @property
    def models(self) -> Path:
        return self.path / "models"

    @property
    def data(self) -> Path:
        return self.path / "data"

    @property
    def log(self) -> Path:
        return self.path / "sweeper.log"

    def reference(self, key: str) -> Slot:
        return Slot(self.path / "references" / key)

    def trial(self, key: str) -> Slot:
        return Slot(self.path / "trials" / key)

    def trial_records(self) -> dict[str, Record]:
        paths = sorted((self.path / "trials").glob("[!.]*"))
        return {path.name: record for path in paths if (record := Slot(path).record())}

    def manifest(self) -> dict[str, Any]:
        try:
            manifest = dict(json.loads((self.path / "sweep.json").read_bytes()))
            version = int(manifest["format"])
        except (OSError, ValueError, TypeError, KeyError):
            raise InputError(f"{self.path} is not a run folder: it has no readable sweep.json.") from None
        if version > FORMAT:
            raise InputError(
                f"{self.path} was written by a newer Sweeper (format {version}). Upgrade to open it."
            )
        return manifest

    def update_manifest(self, **entries: Any) -> None:
        known = self.manifest() if (self.path / "sweep.json").exists() else {}
        write_json(self.path / "sweep.json", known | entries | {"format": FORMAT})

    def in_use(self) -> bool:
        try:
            with FileLock(self.path / ".lock", timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # a folder that is read-only here
            return False

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create or reopen the folder, and keep other runs out of it."""
        try:
            if self.path.is_dir() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                if not (self.path / "sweep.json").exists():
                    raise InputError(
                        f"{self.path} holds other files and is no run folder. Name another with --out."
                    )
                self.manifest()
            # Raw answers and adapters hold personal data.
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock", timeout=1).acquire()
        except Timeout:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, or name another with --out."
            ) from None
        except OSError as error:
            raise InputError(f"The run folder {self.path} cannot be written: {error.strerror}.") from None
        with lock:
            self.update_manifest()
            yield
