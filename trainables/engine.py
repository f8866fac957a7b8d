"""The optimiser's step: on DeepSpeed, or on plain PyTorch where DeepSpeed is not installed."""

import os
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainables.gradients import flat, shaped
from trainables.ranks import Ranks


class Engine:
    def __init__(self, weights: list[nn.Parameter], clip: float, weight_decay: float) -> None:
        self._weights, self._clip = weights, clip
        self._optimiser = torch.optim.AdamW(weights, weight_decay=weight_decay, fused=True)

    def step(self, gradient: Tensor, lr: float, movable: Tensor | None = None) -> None:
        """Sum the ranks' gradients, clip the sum and take an AdamW step.

        Weights outside `movable` keep their values, which momentum and weight decay would otherwise change.
        """
        before = None if movable is None else flat(self._weights).detach()
        self._step(gradient, lr)
        if movable is not None and before is not None:
            self._set(shaped(torch.where(movable, flat(self._weights).detach(), before), self._weights))

    def close(self) -> None:
        """Release what the engine holds, so that the worker can start another."""

    def _step(self, gradient: Tensor, lr: float) -> None:
        Ranks.current().summed(gradient)
        for weight, own in zip(self._weights, shaped(gradient, self._weights), strict=True):
            weight.grad = own
        if self._clip:
            nn.utils.clip_grad_norm_(self._weights, self._clip)
        self._optimiser.param_groups[0]["lr"] = lr
        self._optimiser.step()
        self._optimiser.zero_grad()

    def _set(self, values: list[Tensor]) -> None:
        for weight, value in zip(self._weights, values, strict=True):
            weight.data.copy_(value)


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
        self._size, self._zero_stage = dist.get_world_size(), zero_stage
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

    def close(self) -> None:
        self._engine.destroy()

    def _step(self, gradient: Tensor, lr: float) -> None:
        # ZeRO ignores `grad`, so it gets a loss with this very gradient. It averages over the ranks.
        self._engine.backward(flat(self._weights).dot(gradient * self._size))
        for group in self._engine.optimizer.param_groups:
            group["lr"] = lr
        self._engine.step()

    def _set(self, values: list[Tensor]) -> None:
        from deepspeed.utils import safe_set_full_fp32_param

        super()._set(values)
        if self._zero_stage:  # the optimiser has copies of its own
            for weight, value in zip(self._weights, values, strict=True):
                safe_set_full_fp32_param(weight, value)


def engine_name() -> str:
    return "deepspeed" if find_spec("deepspeed") else "pytorch"


def start_engine(weights: list[nn.Parameter], clip: float, weight_decay: float, zero_stage: int) -> Engine:
    if engine_name() == "pytorch":
        return Engine(weights, clip, weight_decay)
    return DeepSpeedEngine(weights, clip, weight_decay, zero_stage)
