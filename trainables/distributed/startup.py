"""Starts DeepSpeed in a worker."""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist


def start_deepspeed(device: torch.device) -> Any:
    """Import DeepSpeed, with a process group for it."""
    if device.type == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
    # DeepSpeed's autotuner, which is not used, would spend most of this import on MLflow.
    sys.modules.setdefault("mlflow", None)  # type: ignore[arg-type]
    try:
        import deepspeed
    finally:
        if sys.modules["mlflow"] is None:
            del sys.modules["mlflow"]

    # Otherwise the first start on a CPU compiles a shared-memory op, for minutes.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    if not dist.is_initialized():
        # A store in memory opens no port, so any number of one-worker trials can share a host.
        backend = "gloo" if device.type == "cpu" else "nccl"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    return deepspeed
