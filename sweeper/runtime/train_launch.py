"""Runs a job on Ray Train, which keeps its checkpoints and restarts its workers."""

import os
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import ray.train
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.train.torch.config import _TorchBackend

from sweeper.runtime.faults import Fault, Kind, death, true_cause
from sweeper.runtime.job import Job, attempt, see_through
from sweeper.runtime.worker_logs import last_words, note_own_log
from sweeper.store import storage
from sweeper.store.checkpoints import Checkpoints, Snapshot
from sweeper.store.storage import Location

_WAIT_FOR_CAUSE_S = 10


def _meet(path: str, backend: str, rank: int, size: int, timeout_s: int) -> None:
    dist.init_process_group(
        backend,
        store=dist.FileStore(path, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout_s),
    )


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: "_OneMachine") -> None:
        size, config = len(worker_group), backend_config
        path = f"{config.path}-{uuid.uuid4().hex[:6]}"  # a restarted group must not read the last one's file
        meetings = [(path, config.backend, rank, size, config.timeout_s) for rank in range(size)]
        ray.get([worker_group.execute_single_async(rank, _meet, *args) for rank, args in enumerate(meetings)])


@dataclass
class _OneMachine(TorchConfig):
    """Workers meet through a file, because torch's TCP store listens on every interface."""

    path: str = ""

    @property
    def backend_cls(self) -> type:
        return _FileBackend


def _run_folder(job: Job) -> Location:
    """Ray Train's own. Its name is the run's, and is always the same, so that a rerun finds the checkpoints."""
    return job.folder.checkpoints / f"{job.name}-{job.folder.path.name}"


def _log_note(job: Job, rank: int) -> Location:
    return _run_folder(job) / f"log-of-rank-{rank}.json"


class _TrainCheckpoints(Checkpoints):
    """Reported to Ray Train, which gives the latest to a restarted group and deletes the others."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.folder)
        self._run_folder = _run_folder(job)

    def save(self, snapshot: Snapshot) -> None:
        step, checkpoint = snapshot.record.done, None
        if ray.train.get_context().get_world_rank() == 0:
            # A step may be reached twice, and Ray deletes the older checkpoint by its name.
            folder = self._run_folder / f"step-{step}-{uuid.uuid4().hex[:6]}"
            # Written in place, since a killed worker would leave a local copy's personal data behind.
            snapshot.write(folder / "state")
            files, path = storage.file_system_and_path(folder)
            checkpoint = ray.train.Checkpoint(path, files)
        in_place = ray.train.CheckpointUploadMode.NO_UPLOAD
        ray.train.report({"step": step}, checkpoint, checkpoint_upload_mode=in_place)

    def _files(self) -> Iterator[Location]:
        if checkpoint := ray.train.get_checkpoint():
            yield self._run_folder / Path(checkpoint.path).name / "state"
        yield from super()._files()


def _on_each_worker(config: dict[str, Any]) -> None:
    job: Job = ray.get(config["job"])
    if job.setup.placement.on_gpu:
        torch.cuda.set_device(get_device())
    note_own_log(_log_note(job, ray.train.get_context().get_world_rank()))
    try:
        attempt(job, ray.train.report, _TrainCheckpoints(job))
    except Fault as fault:
        if fault.kind == Kind.LOST_PEER:
            time.sleep(_WAIT_FOR_CAUSE_S)  # Ray Train acts on the first error, which should be the peer's
        raise


class _NoUselessRetry(ray.train.UserCallback):
    """Ray Train retries every error of a worker, but none of a callback."""

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        faults = {rank: error for rank, error in worker_exceptions.items() if isinstance(error, Fault)}
        if faults and (cause := true_cause(faults)).kind == Kind.JOB:
            raise cause


def _cause_among(errors: dict[int, Exception], job: Job) -> Fault:
    def as_fault(rank: int, error: Exception) -> Fault:
        return error if isinstance(error, Fault) else death(error, last_words(_log_note(job, rank)))

    return true_cause({rank: as_fault(rank, error) for rank, error in errors.items()})


def _trainer(job: Job, scratch: Path, one_machine: bool, retries: int, callbacks: list[Any]) -> TorchTrainer:
    placement, name = job.setup.placement, _run_folder(job).name
    backend = "nccl" if placement.on_gpu else "gloo"
    meeting = str(scratch / f"{name}.store")
    files, path = storage.file_system_and_path(job.folder.checkpoints)
    return TorchTrainer(
        _on_each_worker,
        train_loop_config={"job": ray.put(job)},
        torch_config=_OneMachine(backend, path=meeting) if one_machine else TorchConfig(backend),
        scaling_config=ray.train.ScalingConfig(
            num_workers=placement.workers,
            use_gpu=placement.gpus > 0,
            resources_per_worker={"CPU": placement.cpus}
            | ({"GPU": placement.gpus} if placement.gpus else {}),
            placement_strategy="STRICT_PACK" if placement.fits_one_node else "PACK",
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


def _fit_once(job: Job, scratch: Path, one_machine: bool, retries: int, callbacks: list[Any]) -> None:
    """Raises a `Fault` once Ray Train has given up."""
    trainer = partial(_trainer, job, scratch, one_machine, retries, callbacks)
    try:
        try:
            trainer().fit()
        except ray.exceptions.ActorDiedError as error:
            if "CheckpointManagerInitializationError" not in str(error):
                raise
            # Ray's list of the checkpoints is torn, or names one that is gone.
            storage.remove(_run_folder(job))
            trainer().fit()
    except ray.train.WorkerGroupError as error:
        raise _cause_among(error.worker_failures, job) from None
    except ray.train.ControllerError as error:
        if isinstance(error.controller_failure, Fault):
            raise error.controller_failure from None
        raise Fault(f"Ray Train failed ({type(error.controller_failure).__name__})", str(error)) from None


def fit(job: Job, scratch: Path, one_machine: bool, retries: int, callbacks: list[Any]) -> None:
    """Train, from the job's checkpoint if it has one, and leave the outcome in its slot, whatever it is."""
    scratch.mkdir(parents=True, exist_ok=True)
    if not one_machine:  # a private Ray has no dashboard to list the run in
        os.environ.setdefault("RAY_TRAIN_ENABLE_STATE_TRACKING", "1")
    see_through(job, lambda job: _fit_once(job, scratch, one_machine, retries, callbacks))
