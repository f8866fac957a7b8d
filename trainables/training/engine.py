"""Backward passes and the optimiser's step: on DeepSpeed, or on plain PyTorch where it is not installed."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trainables.distributed.deepspeed_config import deepspeed_config
from trainables.distributed.ranks import Ranks
from trainables.distributed.startup import start_deepspeed
from trainables.distributed.strategy import Strategy
from trainables.training.gradients import flat, shaped

if TYPE_CHECKING:
    from trainables.models.model import Model


class Engine:
    """A step is any number of backward passes inside `accumulating`, and then `step`."""

    def __init__(self, weights: list[nn.Parameter], clip: float, weight_decay: float) -> None:
        self._weights, self._clip = weights, clip
        self._optimiser = torch.optim.AdamW(weights, weight_decay=weight_decay, fused=True)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Gradients stay on this rank until the block ends, when they are averaged over the ranks."""
        yield
        ranks = Ranks.current()
        self.set_gradient(ranks.summed(self.take_gradient()) / ranks.size)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        if not loss.requires_grad:  # as when only the vision side trains, and these rows have no image
            loss = loss + 0 * self._weights[0].sum()
        self._backward(loss, retain_graph)

    def take_gradient(self) -> Tensor:
        """What this rank has accumulated, as one vector. The weights are left without a gradient."""
        vector = flat(torch.zeros_like(w) if w.grad is None else w.grad for w in self._weights)
        for weight in self._weights:
            weight.grad = None
        return vector

    def set_gradient(self, vector: Tensor) -> None:
        """Every weight gets one, so that all ranks reduce the same tensors, whichever their rows reached."""
        for weight, part in zip(self._weights, shaped(vector, self._weights), strict=True):
            weight.grad = part

    def step(self, lr: float, movable: Tensor | None = None) -> None:
        """Clip the gradient and take an AdamW step.

        Weights outside `movable` keep their values, which momentum and weight decay would otherwise change.
        """
        before = None if movable is None else flat(self._weights).detach()
        self._step(lr)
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

    def _backward(self, loss: Tensor, retain_graph: bool) -> None:
        loss.backward(retain_graph=retain_graph)

    def _step(self, lr: float) -> None:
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


class DeepSpeedEngine(Engine):
    def __init__(
        self, model: Model, weights: list[nn.Parameter], clip: float, weight_decay: float, strategy: Strategy
    ) -> None:
        super().__init__(weights, clip, weight_decay)
        self._zero3 = model.zero3
        # Whether the backbone is partitioned was settled when it was loaded.
        self._stage = 3 if self._zero3 else min(strategy.zero_stage, 2)
        size = sum(weight.numel() for weight in weights)
        config = deepspeed_config(replace(strategy, zero_stage=self._stage), clip, size)
        initialize = self._zero3.initialize if self._zero3 else start_deepspeed(model.device).initialize
        self._engine, *_ = initialize(
            model=model.adapters.peft_model, optimizer=self._optimiser, config=config
        )

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        # Reducing once a step lets the ranks differ in their passes, and lets a method edit the gradient.
        with self._engine.coalesce_grad_reduction() if self._stage else self._engine.no_sync():
            try:
                yield
            except BaseException:
                self.take_gradient()  # DeepSpeed would reduce it, with ranks that are elsewhere
                raise
        if not self._stage:
            self._engine.allreduce_gradients()

    def close(self) -> None:
        if not self._zero3:  # there its hooks go on serving the model, until the next engine's do
            self._engine.destroy()

    def _backward(self, loss: Tensor, retain_graph: bool) -> None:
        self._engine.backward(loss, retain_graph=retain_graph)

    def _step(self, lr: float) -> None:
        for group in self._engine.optimizer.param_groups:
            group["lr"] = lr
        with self._partitioned():
            self._engine.step()

    def _set(self, vector: Tensor) -> None:
        from deepspeed.runtime.zero import GatheredParameters

        with self._partitioned(), GatheredParameters(self._weights, modifier_rank=0):
            super()._set(vector)
        if self._stage:  # the optimiser has copies of its own
            self._engine.optimizer.refresh_fp32_params()

    def _optimiser_state(self) -> dict[str, bytes]:
        """DeepSpeed's checkpoint files. They pass through memory, since ranks may share no disk."""
        with tempfile.TemporaryDirectory() as scratch, self._partitioned():
            (folder := Path(scratch) / "state").mkdir()
            self._engine.save_checkpoint(
                scratch, folder.name, save_latest=False, exclude_frozen_parameters=True
            )
            own = {file.name: file.read_bytes() for file in folder.glob("*.pt")}
        return {name: data for files in Ranks.current().gather(own) for name, data in files.items()}

    def _restore_optimiser(self, state: dict[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as scratch, self._partitioned():
            (folder := Path(scratch) / "state").mkdir()
            for name, data in state.items():
                (folder / name).write_bytes(data)
            self._engine.load_checkpoint(scratch, folder.name, load_module_strict=False)

    def _partitioned(self) -> AbstractContextManager[None]:
        return self._zero3.partitioned() if self._zero3 else nullcontext()


def engine_name() -> str:
    return "deepspeed" if find_spec("deepspeed") else "pytorch"


def start_engine(
    model: Model, weights: list[nn.Parameter], clip: float, weight_decay: float, strategy: Strategy
) -> Engine:
    if engine_name() == "pytorch":
        return Engine(weights, clip, weight_decay)
    return DeepSpeedEngine(model, weights, clip, weight_decay, strategy)
