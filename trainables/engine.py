"""Backward and step: on DeepSpeed, or on plain PyTorch where DeepSpeed is not installed."""

import os
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch import Tensor, nn


class Engine:
    """Sums the gradients of all `backward` calls on all ranks, then clips them and takes an AdamW step."""

    def __init__(self, weights: list[nn.Parameter], clip: float, weight_decay: float) -> None:
        self._weights, self._clip = weights, clip
        self._optimiser = torch.optim.AdamW(weights, weight_decay=weight_decay, fused=True)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, lr: float) -> None:
        if dist.is_initialized() and dist.get_world_size() > 1:
            for weight in self._weights:
                assert weight.grad is not None
                dist.all_reduce(weight.grad)
        if self._clip:
            nn.utils.clip_grad_norm_(self._weights, self._clip)
        self._optimiser.param_groups[0]["lr"] = lr
        self._optimiser.step()
        self._optimiser.zero_grad()

    def close(self) -> None:
        """Release what the engine holds, so that the worker can start another."""


class DeepSpeedEngine(Engine):
    def __init__(
        self, weights: list[nn.Parameter], clip: float, weight_decay: float, zero_stage: int
    ) -> None:
        super().__init__(weights, clip, weight_decay)
        device = weights[0].device
        if device.type == "cpu":
            os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        # Otherwise the first start on a CPU compiles a shared-memory op, for minutes.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        if not dist.is_initialized():
            # A store in memory opens no port, so any number of one-worker trials can share a host.
            backend = "gloo" if device.type == "cpu" else "nccl"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        self._size = dist.get_world_size()
        os.environ.update(
            RANK=str(dist.get_rank()), WORLD_SIZE=str(self._size), LOCAL_RANK=str(device.index or 0)
        )
        bucket = min(sum(weight.numel() for weight in weights), 200_000_000)
        # DeepSpeed gets the trained weights alone. Given the network, it would cast the adapter to the
        # backbone's precision, and broadcast the frozen weights at the start of every trial.
        self._engine, *_ = deepspeed.initialize(
            model=nn.ParameterList(weights),
            optimizer=self._optimiser,
            config={
                "train_micro_batch_size_per_gpu": 1,
                "managed_gradient_accumulation": False,
                "gradient_clipping": clip,
                "zero_optimization": {"stage": zero_stage, "reduce_bucket_size": bucket},
                "steps_per_print": 2**62,
            },
        )

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss * self._size)  # DeepSpeed averages over ranks

    def step(self, lr: float) -> None:
        for group in self._engine.optimizer.param_groups:
            group["lr"] = lr
        self._engine.step()

    def close(self) -> None:
        self._engine.destroy()


def engine_name() -> str:
    return "deepspeed" if find_spec("deepspeed") else "pytorch"


def start_engine(weights: list[nn.Parameter], clip: float, weight_decay: float, zero_stage: int) -> Engine:
    if engine_name() == "pytorch":
        return Engine(weights, clip, weight_decay)
    return DeepSpeedEngine(weights, clip, weight_decay, zero_stage)
