"""What the driver sends to a worker: a job, and the setup of the model that the job runs on."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sweeper.runtime.cluster.placement import Placement
from sweeper.store import storage
from sweeper.store.folder import RunFolder
from sweeper.store.storage import Location
from sweeper.store.trial_folder import Record, TrialFolder
from trainables.attacks import Attack
from trainables.disk import full_disk, told_in
from trainables.methods import Method
from trainables.models.source import Source
from trainables.scaling.tracing import Tracing
from trainables.training.reference import Reference


@dataclass(frozen=True)
class Setup:
    """Everything that a worker needs to load a case's model and task."""

    key: str
    source: Source
    task: Any  # a Ray object reference, since Ray logs a job's arguments
    folder: RunFolder
    needs: tuple[Location, ...]  # the data and the model's files
    placement: Placement


@dataclass(frozen=True, kw_only=True)
class Job:
    """A request to train one reference or trial."""

    setup: Setup
    folder: TrialFolder
    name: str
    method: Method
    seed: int
    frozen_adapters: list[Path]
    references: dict[str, Reference]
    needs: tuple[Location, ...]  # the files of the frozen adapters and of the references
    evaluations: int
    basis: str | None  # the hash of the Vanilla that the job starts from
    successor: TrialFolder | None  # a longer trial that continues from this one's end
    left_out: list[str]  # the people whose records leave the retain set
    attacks: list[Attack]  # for the finished model, while it is loaded
    one_machine: bool
    retries: int
    answers_test: bool = False  # in place of the pool
    repeated: Record | None = None  # its findings stand if the weights come out the same
    tracing: Tracing | None = None  # for a run whose models at other scales and stops are wanted too

    def new_record(self) -> Record:
        params = self.method.resolved()
        started = self.repeated.started if self.repeated else time.time()  # it keeps its place in the search
        return Record(method=self.name, params=params, seed=self.seed, started=started, basis=self.basis)

    def mark_failed(self, reason: str, details: str) -> None:
        """Record the job as failed, unless it has an outcome already. A full disk ends the command instead."""
        if full := told_in(reason) or full_disk(RuntimeError(details), self.setup.folder.local):
            raise full
        record = self.folder.record() or self.new_record()
        if record.status == "running":
            storage.write(self.folder.error_log, details)
            self.folder.save(record.model_copy(update={"status": "failed", "reason": reason}))

    def with_halved_batch(self, rows: int) -> "Job | None":
        """Return the job with micro-batches of half of `rows`, or None if that makes them no smaller."""
        placement = self.setup.placement
        half = (rows + 1) // 2
        if half >= (placement.strategy.max_micro_batch_size or rows):
            return None
        placement = replace(placement, strategy=replace(placement.strategy, max_micro_batch_size=half))
        return replace(self, setup=replace(self.setup, placement=placement))
