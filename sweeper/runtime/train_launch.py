"""Runs a job on Ray Train, which keeps its checkpoints and restarts its workers."""

import os
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray.train
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.train.torch.config import _TorchBackend

from sweeper.runtime.failures import JobError, Kind, root_cause, worker_death
from sweeper.runtime.job import attempt, run_with_retries
from sweeper.runtime.request import Job
from sweeper.runtime.worker import warm_up
from sweeper.runtime.worker_logs import note_log_location, read_log_tail
from sweeper.store import storage
from sweeper.store.checkpoints import Checkpoints, Snapshot
from sweeper.store.storage import Location
from trainables.distributed.ranks import Ranks

_WAIT_FOR_CAUSE_S = 10
_POLL_INTERVAL_S = 0.5


def _join_group(path: str, backend: str, rank: int, size: int, timeout: timedelta) -> None:
    store = dist.FileStore(path, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, config: "_FileStoreConfig") -> None:
        size = len(worker_group)
        path = f"{config.path}-{uuid.uuid4().hex[:6]}"  # a restarted group must not read the last one's file
        timeout = timedelta(seconds=config.timeout_s)
        calls = [
            worker_group.execute_single_async(rank, _join_group, path, config.backend, rank, size, timeout)
            for rank in range(size)
        ]
        ray.get(calls)


@dataclass
class _FileStoreConfig(TorchConfig):
    """Has workers on one machine meet through a file, since torch's TCP store listens on every interface."""

    path: str = ""

    @property
    def backend_cls(self) -> type:
        return _FileBackend


def _train_folder(job: Job) -> Location:
    """Return Ray Train's folder for the job. Its name never changes, so that a rerun finds the checkpoints."""
    return job.folder.checkpoints / f"{job.name}-{job.folder.path.name}"


def _log_note(job: Job, rank: int) -> Location:
    return _train_folder(job) / f"log-of-rank-{rank}.json"


class _TrainCheckpoints(Checkpoints):
    """Reports checkpoints to Ray Train, which gives the latest to a restarted group and deletes the others."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.folder)
        self._train_folder = _train_folder(job)

    def save(self, snapshot: Snapshot) -> None:
        step = snapshot.record.done
        ranks = Ranks.current()
        # A step may be reached twice, and Ray deletes the older checkpoint by its name.
        folder = self._train_folder / ranks.gather(f"step-{step}-{uuid.uuid4().hex[:6]}")[0]
        # Written in place, since a killed worker would leave a local copy's personal data behind.
        self._write(snapshot, folder / "state")
        files, path = storage.file_system_and_path(folder)
        checkpoint = ray.train.Checkpoint(path, files) if ranks.rank == 0 else None
        in_place = ray.train.CheckpointUploadMode.NO_UPLOAD
        ray.train.report({"step": step}, checkpoint, checkpoint_upload_mode=in_place)

    def _files(self) -> Iterator[Location]:
        checkpoint = ray.train.get_checkpoint()
        if checkpoint:
            yield self._train_folder / Path(checkpoint.path).name / "state"
        yield from super()._files()


def _on_each_worker(config: dict[str, Any]) -> None:
    job: Job = ray.get(config["job"])
    if job.setup.placement.on_gpu:
        torch.cuda.set_device(get_device())
    note_log_location(_log_note(job, ray.train.get_context().get_world_rank()))
    warm_up()
    while config["wait_for"] and not config["wait_for"].exists():
        time.sleep(_POLL_INTERVAL_S)
    try:
        attempt(job, ray.train.report, _TrainCheckpoints(job))
    except JobError as error:
        if error.kind == Kind.LOST_PEER:
            time.sleep(_WAIT_FOR_CAUSE_S)  # Ray Train acts on the first error, which should be the peer's
        raise


class _NoUselessRetry(ray.train.UserCallback):
    """Stops Ray Train from retrying a hopeless job. It retries every error of a worker, but none of a callback."""

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        errors = {rank: error for rank, error in worker_exceptions.items() if isinstance(error, JobError)}
        if any(error.kind == Kind.JOB for error in errors.values()):
            raise root_cause(errors)


def _worker_error(job: Job, rank: int, error: Exception) -> JobError:
    return error if isinstance(error, JobError) else worker_death(error, read_log_tail(_log_note(job, rank)))


def _trainer(
    job: Job,
    scratch: Path,
    one_machine: bool,
    retries: int,
    callbacks: list[Any],
    wait_for: Location | None = None,
) -> TorchTrainer:
    placement = job.setup.placement
    name = _train_folder(job).name
    backend = "nccl" if placement.on_gpu else "gloo"
    store_file = str(scratch / f"{name}.store")
    files, path = storage.file_system_and_path(job.folder.checkpoints)
    return TorchTrainer(
        _on_each_worker,
        train_loop_config={"job": ray.put(job), "wait_for": wait_for},
        torch_config=_FileStoreConfig(backend, path=store_file) if one_machine else TorchConfig(backend),
        scaling_config=ray.train.ScalingConfig(
            num_workers=placement.workers,
            use_gpu=placement.gpus > 0,
            resources_per_worker=placement.bundle,
            placement_strategy=placement.packing,
        ),
        run_config=ray.train.RunConfig(
            name=name,
            storage_path=path,
            storage_filesystem=files,
            callbacks=[*callbacks, _NoUselessRetry()],
            failure_config=ray.train.FailureConfig(max_failures=retries),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
        ),
    )


def _fit_once(job: Job, callbacks: list[Any], wait_for: Location | None) -> None:
    """Run the job on Ray Train, and raise a `JobError` once Ray Train has given up."""
    arguments = job, job.setup.folder.scratch, job.one_machine, job.retries, callbacks, wait_for
    try:
        try:
            _trainer(*arguments).fit()
        except ray.exceptions.ActorDiedError as error:
            if "CheckpointManagerInitializationError" not in str(error):
                raise
            # Ray's list of the checkpoints is corrupt, or names one that is gone.
            storage.remove(_train_folder(job))
            _trainer(*arguments).fit()
    except ray.train.WorkerGroupError as group:
        errors = {rank: _worker_error(job, rank, error) for rank, error in group.worker_failures.items()}
        raise root_cause(errors) from None
    except ray.train.ControllerError as error:
        if isinstance(error.controller_failure, JobError):
            raise error.controller_failure from None
        raise JobError(f"Ray Train failed ({type(error.controller_failure).__name__})", str(error)) from None


def fit(job: Job, callbacks: list[Any], wait_for: Location | None = None) -> None:
    """Train on Ray Train, and record the outcome, good or bad, in the job's folder.

    The workers start at once, and load their model when the file `wait_for` exists.
    """
    job.setup.folder.scratch.mkdir(parents=True, exist_ok=True)
    if not job.one_machine:  # a private Ray has no dashboard to list the run in
        os.environ.setdefault("RAY_TRAIN_ENABLE_STATE_TRACKING", "1")
    run_with_retries(job, lambda job: _fit_once(job, callbacks, wait_for), clean_up=lambda: None)
