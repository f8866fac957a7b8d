"""Runs a job on Ray Train."""

import uuid
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray.train
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.train.torch.config import _TorchBackend

from sweeper.job import Job, run_job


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


def _on_each_worker(config: dict[str, Any]) -> None:
    job: Job = ray.get(config["job"])
    if job.setup.placement.on_gpu:
        torch.cuda.set_device(get_device())
    run_job(job, ray.train.report)


def fit(job: Job, scratch: Path, one_machine: bool, retries: int, callbacks: list[Any]) -> None:
    placement, name = job.setup.placement, f"train-{job.slot.path.name}-{uuid.uuid4().hex[:6]}"
    backend = "nccl" if placement.on_gpu else "gloo"
    scratch.mkdir(parents=True, exist_ok=True)
    meeting = str(scratch / f"{name}.store")
    TorchTrainer(
        _on_each_worker,
        train_loop_config={"job": ray.put(job)},
        torch_config=_OneMachine(backend, path=meeting) if one_machine else TorchConfig(backend),
        scaling_config=ray.train.ScalingConfig(
            num_workers=placement.workers,
            use_gpu=placement.gpus > 0,
            resources_per_worker={"CPU": placement.cpus}
            | ({"GPU": placement.gpus} if placement.gpus else {}),
        ),
        run_config=ray.train.RunConfig(
            name=name,
            storage_path=str(scratch),
            callbacks=callbacks,
            failure_config=ray.train.FailureConfig(retries),
        ),
    ).fit()
