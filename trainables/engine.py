"""The optimiser's step: on DeepSpeed, or on plain PyTorch where DeepSpeed is not installed."""

import os
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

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
            self._set(torch.where(movable, flat(self._weights).detach(), before))

    def state(self) -> dict[str, Any]:
        """The weights and every rank's optimiser state. All ranks must call this together."""
        return {"weights": flat(self._weights).detach().cpu(), "optimiser": self._optimiser_state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._restore_optimiser(state["optimiser"])
        self._set(state["weights"].to(self._weights[0].device))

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

    def _set(self, vector: Tensor) -> None:
        for weight, value in zip(self._weights, shaped(vector, self._weights), strict=True):
            weight.data.copy_(value)

    def _optimiser_state(self) -> Any:
        return self._optimiser.state_dict()

    def _restore_optimiser(self, state: Any) -> None:
        self._optimiser.load_state_dict(state)


class _WithGradient(nn.ParameterList):
    """ZeRO ignores `grad`, so it gets a loss that has the wanted gradient."""

    def __call__(self, gradient: Tensor) -> Tensor:
        return nn.Module.__call__(self, gradient)

    def forward(self, gradient: Tensor) -> Tensor:
        return flat(self).dot(gradient)


class DeepSpeedEngine(Engine):
    def __init__(
        self, weights: list[nn.Parameter], clip: float, weight_decay: float, zero_stage: int, offload: bool
    ) -> None:
        deepspeed = start_deepspeed(weights[0].device)
        # DeepSpeed gets the trained weights alone. Given the network, it would cast the adapter to the
        # backbone's precision, and broadcast the frozen weights at the start of every trial.
        # Stage 3 empties the weights that it is given between steps, so there it gets a copy.
        self._held = [nn.Parameter(flat(weights).detach())] if zero_stage == 3 else weights
        super().__init__(self._held, clip, weight_decay)
        self._weights, self._zero_stage, self._size = weights, zero_stage, dist.get_world_size()
        bucket = min(sum(weight.numel() for weight in weights), 200_000_000)
        zero: dict[str, Any] = {
            "stage": zero_stage,
            "reduce_bucket_size": bucket,
            "memory_efficient_linear": False,
        }
        if offload:
            zero["offload_optimizer"] = {"device": "cpu"}
        self._engine, *_ = deepspeed.initialize(
            model=_WithGradient(self._held),
            optimizer=self._optimiser,
            config={
                "train_micro_batch_size_per_gpu": 1,
                "gradient_clipping": clip,
                "zero_optimization": zero,
                "zero_force_ds_cpu_optimizer": False,  # its own Adam needs a compiler on every node
                "steps_per_print": 2**62,
            },
        )

    def close(self) -> None:
        self._engine.destroy()

    def _step(self, gradient: Tensor, lr: float) -> None:
        from deepspeed.utils import safe_get_full_fp32_param

        self._engine.backward(self._engine(gradient * self._size))  # it averages over the ranks
        for group in self._engine.optimizer.param_groups:
            group["lr"] = lr
        self._engine.step()
        if self._zero_stage == 3:
            super()._set(safe_get_full_fp32_param(self._held[0]))

    def _set(self, vector: Tensor) -> None:
        from deepspeed.utils import safe_set_full_fp32_param

        super()._set(vector)
        if self._zero_stage:  # the optimiser has copies of its own
            values = [vector] if self._zero_stage == 3 else shaped(vector, self._weights)
            for weight, value in zip(self._held, values, strict=True):
                safe_set_full_fp32_param(weight, value)

    def _optimiser_state(self) -> dict[str, bytes]:
        """DeepSpeed's checkpoint files. They pass through memory, since ranks may share no disk."""
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch) / "state").mkdir()
            self._engine.save_checkpoint(scratch, folder.name, save_latest=False)
            own = {file.name: file.read_bytes() for file in folder.glob("*.pt")}
        return {name: data for files in Ranks.current().gather(own) for name, data in files.items()}

    def _restore_optimiser(self, state: dict[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch) / "state").mkdir()
            for name, data in state.items():
                (folder / name).write_bytes(data)
            self._engine.load_checkpoint(scratch, folder.name)


def start_deepspeed(device: torch.device) -> Any:
    """Import DeepSpeed, with a process group for it."""
    if device.type == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # Otherwise the first start on a CPU compiles a shared-memory op, for minutes.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    if not dist.is_initialized():
        # A store in memory opens no port, so any number of one-worker trials can share a host.
        backend = "gloo" if device.type == "cpu" else "nccl"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    os.environ.update(
        RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()), LOCAL_RANK=str(device.index or 0)
    )
    return deepspeed


def engine_name() -> str:
    return "deepspeed" if find_spec("deepspeed") else "pytorch"


def start_engine(
    weights: list[nn.Parameter], clip: float, weight_decay: float, zero_stage: int, offload: bool
) -> Engine:
    if engine_name() == "pytorch":
        return Engine(weights, clip, weight_decay)
    return DeepSpeedEngine(weights, clip, weight_decay, zero_stage, offload)
