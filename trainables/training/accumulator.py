"""Computes a step's gradient, in as many passes as fit, and in a pack together with the other runs' steps."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from trainables.distributed.ranks import Ranks
from trainables.methods import Draw, GradientMethod, Gradients, Values
from trainables.models.memory import out_of_memory
from trainables.models.model import Model
from trainables.training.context import Context
from trainables.training.engine import Engine
from trainables.training.gradients import is_finite, loss_scales
from trainables.training.pack import Kind, give_way, in_pack, together
from trainables.training.step import Batch, OnePass, Step

T = TypeVar("T")
_UNNAMED = ""  # stands for the term's name where a loss is one tensor
_Logged = list[tuple[str, Tensor]]  # of all micro-batches, still on the device


class DivergedError(Exception):
    """The loss or the weights are no longer finite."""


def _backward_together(model: Model, items: Sequence[tuple[Engine, Tensor]]) -> list[None]:
    """Go back once for the sum of the runs' losses. Each loss reaches only its own run's weights."""
    engines, losses = zip(*items, strict=True)
    for engine in engines:
        engine.expect_gradient()
    engines[0].backward(sum(losses[1:], losses[0]))
    return [None] * len(items)


@dataclass
class Accumulator:
    model: Model
    engine: Engine
    method: GradientMethod
    context: Context
    micro_batch_size: int | None  # lowered for all later steps once a pass has run out of memory

    @property
    def _has_named_terms(self) -> bool:
        """Each term then has a backward pass of its own, which should not have to cross the others' rows."""
        return self.method.combines_gradients()

    def step_gradient(self, draw: Draw, index: int) -> tuple[Tensor, Values]:
        """Return a gradient whose mean over the ranks is the step's, and the global batch's logged values."""
        model, ranks = self.model, Ranks.current()
        local_batches = list(map(ranks.share, draw.batches))
        size = min(_max_rows(draw), self.micro_batch_size or model.default_micro_batch_size(local_batches))
        size = min(model.gather_in_lockstep(size))
        gradients, values = self._in_company(draw, index, size) or self._alone(draw, index, size)
        if _UNNAMED in gradients:
            return gradients[_UNNAMED].mul_(ranks.size), values
        # The engine reduces one gradient a step, and `combine` needs each term's over the global batch.
        totals = {name: ranks.summed(part) for name, part in gradients.items()}
        return self.method.combine(totals, values, self.context, index), values

    def _in_company(self, draw: Draw, index: int, size: int) -> tuple[Gradients, Values] | None:
        """Try the step in the pack's passes. 0 × NaN is NaN, so whatever goes wrong there may be another's fault."""
        if not in_pack() or self._has_named_terms or not self.model.mixes_adapters:
            return None
        scale = loss_scales(self.model.network.dtype)[0]
        try:
            return self._if_finite(*self._backward(draw, index, scale, True, size))
        except Exception as error:
            if out_of_memory(error):
                self.model.budget.lower(1)
            return None

    def _alone(self, draw: Draw, index: int, size: int) -> tuple[Gradients, Values]:
        """Repeat the step with smaller micro-batches until they fit, and at lower loss scales on overflow."""
        for scale in loss_scales(self.model.network.dtype):
            result, fitted = self._fitted(partial(self._backward, draw, index, scale, False), size)
            if fitted < size:
                self.micro_batch_size = size = fitted
            if found := self._if_finite(*result):
                return found
            del result
        raise DivergedError(f"the loss or its gradient is not finite at step {index + 1}")

    def _fitted(self, backward: Callable[[int], T], size: int) -> tuple[T, int]:
        """Back off to one row, and if even that is too much, recompute its activations from now on."""
        try:
            return self.model.run_with_backoff(backward, size)
        except Exception as error:
            if self.model.gradient_checkpointing is not None or not out_of_memory(error):
                raise
        self.model.gradient_checkpointing = True
        return self.model.run_with_backoff(backward, size)

    def _if_finite(self, gradients: Gradients, logged: _Logged) -> tuple[Gradients, Values] | None:
        """Return the gradients with all ranks' logged values, if all are finite. Here the step waits for the device."""
        numbers = torch.stack([value.to(self.model.device) for _, value in logged]).tolist()
        local: Values = defaultdict(float)
        for (name, _), number in zip(logged, numbers, strict=True):
            local[name] += number
        parts = Ranks.current().gather((local, all(map(is_finite, gradients.values()))))
        values = {name: sum(part[name] for part, _ in parts) for name in local}
        if all(map(math.isfinite, values.values())) and all(finite for _, finite in parts):
            return gradients, values
        return None

    def _backward(
        self, draw: Draw, index: int, scale: float, in_company: bool, size: int
    ) -> tuple[Gradients, _Logged]:
        """Run this rank's rows in micro-batches of `size`, and return its part of the gradients and values."""
        model, engine = self.model, self.engine
        # Dropout's masks also follow the shape of each pass, so they differ with the workers and with `size`.
        seed = hash((self.context.seed, index, Ranks.current().rank)) % 2**63
        torch.manual_seed(seed)
        gradients: Gradients = {}
        logged: _Logged = []
        try:
            with model.adapters.dropout(seed):
                for start in range(0, _max_rows(draw), size):
                    one_pass = None if self._has_named_terms else OnePass(model, in_company)
                    step = self._micro_step(draw, slice(start, start + size), one_pass)
                    loss = self.method.loss(step)
                    for name, term in (loss if isinstance(loss, Mapping) else {_UNNAMED: loss}).items():
                        step.log(**{name or "loss": term})
                        if one_pass and one_pass.is_shared and name == _UNNAMED:
                            together(Kind.BACKWARD, model, _backward_together, (engine, term * scale))
                        else:  # at once, so that no other run's activations join these
                            engine.backward(term * scale, retain_graph=name != _UNNAMED)
                        part = engine.take_gradient().div_(scale)
                        gradients[name] = gradients[name].add_(part) if name in gradients else part
                    logged += step.logged.items()
                    was_shared = bool(one_pass and one_pass.is_shared)
                    del one_pass, step, loss, term, part  # they hold this pass's graph and gradient
                    if not was_shared:
                        give_way(model)
        except Exception:
            engine.take_gradient()  # a retry with fewer rows must not add to the failed pass's gradient
            raise
        return gradients, logged

    def _micro_step(self, draw: Draw, part: slice, one_pass: OnePass | None) -> Step:
        share = Ranks.current().share
        forget, retain, *others = (
            Batch(self.model, share(rows)[part], rows, one_pass) for rows in draw.batches
        )
        return Step(forget, retain, dict(zip(draw.others, others, strict=True)), self.context.prepared)


def _max_rows(draw: Draw) -> int:
    return math.ceil(max(map(len, draw.batches)) / Ranks.current().size)
