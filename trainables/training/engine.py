"""Backward passes and the optimiser's step: on DeepSpeed, or on plain PyTorch where it is not installed."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from trainables.distributed.deepspeed_config import deepspeed_config
from trainables.distributed.ranks import Ranks
from trainables.distributed.startup import start_deepspeed
from trainables.distributed.strategy import Strategy
from trainables.methods import GradientMethod
from trainables.models.model import Model
from trainables.training.gradients import flat, shaped

State = dict[str, Any]  # what a checkpoint holds to resume from


class Engine:
    """The plain PyTorch engine. A step is any number of backward passes inside `accumulating`, then `step`."""

    _stage = 0  # of ZeRO. Above 0, each rank has the optimiser state of its own partition.

    def __init__(self, weights: list[nn.Parameter], method: GradientMethod) -> None:
        self._weights = weights
        self._clip = method.clip
        self._gradient: Tensor | None = None  # each weight's `grad` is a view of it
        self._optimiser = torch.optim.AdamW(weights, weight_decay=method.weight_decay, fused=True)

    @property
    def is_partitioned(self) -> bool:
        return self._stage > 0

    @property
    def parts(self) -> list[Tensor]:
        """What this rank has of each weight. Gradients and masks are these, joined."""
        return [weight.data for weight in self._weights]

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Keep gradients on this rank until the block ends, and then average them over the ranks."""
        yield
        ranks = Ranks.current()
        self.set_gradient(ranks.summed(self.take_gradient()).div_(ranks.size))

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        if not loss.requires_grad:  # as when only the vision side trains, and these rows have no image
            loss = loss + 0 * self._weights[0].sum()
        self.expect_gradient()
        self._backward(loss, retain_graph)

    def take_gradient(self) -> Tensor:
        """Return this rank's accumulated gradient as one vector, and remove it from the weights."""
        vector = self.expect_gradient()
        self._gradient = None
        for weight in self._weights:
            weight.grad = None
        return vector

    def set_gradient(self, vector: Tensor) -> None:
        """Give every weight a gradient, so that all ranks reduce the same tensors, whichever their rows reached."""
        self._gradient = vector
        for weight, part in zip(self._weights, shaped(vector, self._weights), strict=True):
            weight.grad = part

    def step(self, lr: float, movable: Tensor | None = None) -> None:
        """Clip the gradient and take an AdamW step.

        Weights outside `movable` keep their values, which momentum and weight decay would otherwise change.
        """
        self._gradient = None
        if movable is None:
            return self._step(lr)
        before = flat(self.parts)
        self._step(lr)
        self._set(shaped(torch.where(movable, flat(self.parts), before), self.parts))

    def state(self) -> State:
        """Return a copy of this rank's part: its optimiser's state, and for the first rank the weights."""
        weights = self._weights if Ranks.current().rank == 0 else []
        return {
            "weights": [weight.detach().to("cpu", copy=True) for weight in weights],
            "moments": self._moments(),
        }

    def restore(self, state: State) -> None:
        """Go on from this rank's part. All ranks must call this together."""
        self._restore_moments(state["moments"])
        values = []
        for weight, saved in zip_longest(self._weights, state["weights"]):
            if saved is not None:
                weight.data.copy_(saved)
            values.append(Ranks.current().from_first(weight.data))
        self._set(values)

    def close(self) -> None:
        """Release what the engine holds, so that the worker can start another."""

    def expect_gradient(self) -> Tensor:
        """Return the vector that backward passes add to. Joining the parts afterwards would double their memory."""
        vector = self._gradient
        if vector is None:
            vector = self._weights[0].new_zeros(sum(weight.numel() for weight in self._weights))
            self.set_gradient(vector)
        return vector

    def _moments(self) -> State:
        with self._inner_optimiser() as optimiser:
            moments = optimiser.state_dict()["state"]
        return {
            index: {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
            for index, tensors in moments.items()
        }

    def _restore_moments(self, moments: State) -> None:
        with self._inner_optimiser() as optimiser:
            optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})

    def _backward(self, loss: Tensor, retain_graph: bool) -> None:
        loss.backward(retain_graph=retain_graph)

    def _step(self, lr: float) -> None:
        if self._clip:
            nn.utils.clip_grad_norm_(self._weights, self._clip)
        self._optimiser.param_groups[0]["lr"] = lr
        self._optimiser.step()
        self._optimiser.zero_grad()

    def _set(self, values: Sequence[Tensor]) -> None:
        for weight, value in zip(self._weights, values, strict=True):
            weight.data.copy_(value)

    def _inner_optimiser(self) -> AbstractContextManager[torch.optim.Optimizer]:
        return nullcontext(self._optimiser)


class DeepSpeedEngine(Engine):
    def __init__(
        self, model: Model, weights: list[nn.Parameter], method: GradientMethod, strategy: Strategy
    ) -> None:
        super().__init__(weights, method)
        self._zero3 = model.zero3
        # Whether the backbone is partitioned was settled when it was loaded.
        self._stage = 3 if self._zero3 else min(strategy.zero_stage, 2)
        size = sum(getattr(weight, "ds_numel", weight.numel()) for weight in weights)
        config = deepspeed_config(replace(strategy, zero_stage=self._stage), method.clip, size)
        # DeepSpeed walks and broadcasts all that it is given. It needs the backbone only to partition it.
        module = self._zero3.module if self._zero3 else nn.ParameterList(weights)
        arguments = {"model": module, "optimizer": self._optimiser, "config": config}
        self._engine, *_ = (self._zero3 or start_deepspeed(model.device)).initialize(**arguments)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        # Reducing once a step lets the ranks differ in their passes, and lets a method edit the gradient.
        with self._engine.coalesce_grad_reduction() if self._stage else self._engine.no_sync():
            try:
                yield
            except BaseException:
                self.take_gradient()  # DeepSpeed would reduce it, with ranks that are elsewhere
                raise
        if not self._stage and self._engine.world_size > 1:
            self._engine.allreduce_gradients()

    def close(self) -> None:
        if not self._zero3:  # ZeRO-3's hooks must keep serving the model until the next engine's replace them
            self._engine.destroy()

    def _backward(self, loss: Tensor, retain_graph: bool) -> None:
        self._engine.backward(loss, retain_graph=retain_graph)

    def _step(self, lr: float) -> None:
        for group in self._engine.optimizer.param_groups:
            group["lr"] = lr
        with self._partitioned():
            self._engine.step()

    def _set(self, values: Sequence[Tensor]) -> None:
        from deepspeed.runtime.zero import GatheredParameters

        with self._partitioned(), GatheredParameters(self._weights, modifier_rank=0):
            super()._set(values)
        if self._stage:  # ZeRO's optimiser updates separate fp32 copies
            self._engine.optimizer.refresh_fp32_params()

    @contextmanager
    def _inner_optimiser(self) -> Iterator[torch.optim.Optimizer]:
        """Yield the AdamW that DeepSpeed wraps. Its state is all tensors, where DeepSpeed's checkpoints are pickles."""
        (group,) = self._optimiser.param_groups
        params = group["params"]
        if self._zero3:  # it empties this list between steps, and a state dict is indexed by it
            group["params"] = list(self._engine.optimizer.fp32_partitioned_groups_flat)
        yield self._optimiser
        self._optimiser.param_groups[0]["params"] = params  # loading replaces the group

    def _partitioned(self) -> AbstractContextManager[None]:
        return self._zero3.partitioned() if self._zero3 else nullcontext()


def engine_name() -> str:
    return "deepspeed" if find_spec("deepspeed") else "pytorch"


def start_engine(
    model: Model, weights: list[nn.Parameter], method: GradientMethod, strategy: Strategy
) -> Engine:
    if engine_name() == "pytorch":
        return Engine(weights, method)
    return DeepSpeedEngine(model, weights, method, strategy)
