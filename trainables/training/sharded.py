"""The engine for full weights under ZeRO-3, where a rank never holds more than its part of a gradient."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trainables.training.engine import DeepSpeedEngine, State
from trainables.training.gradients import shaped


class _Reach(torch.autograd.Function):
    """A 0 that depends on these weights, and can be gone back through any number of times."""

    @staticmethod
    def forward(context: Any, *weights: Tensor) -> Tensor:
        context.shapes = [weight.shape for weight in weights]
        return weights[0].new_zeros(())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient.new_zeros(shape) for shape in context.shapes)


class ShardedEngine(DeepSpeedEngine):
    """DeepSpeed reduces each layer's gradient during the backward pass. Every vector here is this rank's part."""

    _zero: Tensor | float = 0.0
    _has_gradient = False

    @property
    def parts(self) -> list[Tensor]:
        return [weight.ds_tensor for weight in self._weights]  # type: ignore[attr-defined]

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        # All ranks must reduce the same layers in the same order, though only some may have images. Autograd goes
        # back last through what was made first, so the vision side's gradients all end here, in one order.
        on_vision = [weight for weight in self._weights if weight.numel()]  # only those stay gathered
        self._zero = _Reach.apply(*on_vision) if on_vision else 0.0
        yield

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        self._backward(loss + self._zero, retain_graph)
        self._has_gradient = True

    def take_gradient(self) -> Tensor:
        from deepspeed.utils import safe_get_local_grad

        vector = self.parts[0].new_zeros(sum(part.numel() for part in self.parts))
        if self._has_gradient:
            for weight, part in zip(self._weights, shaped(vector, self.parts), strict=True):
                part.copy_(safe_get_local_grad(weight))
        self._engine.optimizer.zero_grad()
        self._has_gradient = False
        return vector

    def set_gradient(self, vector: Tensor) -> None:
        from deepspeed.utils import safe_set_local_grad

        for weight, part in zip(self._weights, shaped(vector, self.parts), strict=True):
            safe_set_local_grad(weight, part)

    def state(self) -> State:
        return {"weights": [part.to("cpu", copy=True) for part in self.parts], "moments": self._moments()}

    def restore(self, state: State) -> None:
        self._restore_moments(state["moments"])
        self._set(state["weights"])

    def _set(self, values: Sequence[Tensor]) -> None:
        with self._partitioned():
            for part, value in zip(self.parts, values, strict=True):
                part.copy_(value)
        self._engine.optimizer.refresh_fp32_params()
