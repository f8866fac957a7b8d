"""The one training loop, for fine-tuning and for every method."""

import math
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainables.context import Context
from trainables.engine import start_engine
from trainables.errors import InputError
from trainables.gradients import flat, gradient
from trainables.methods import Draw, GradientMethod, Method, PruningMethod
from trainables.models.memory import backing_off
from trainables.models.model import Model
from trainables.ranks import Ranks
from trainables.step import Batch, Step
from trainables.strategy import Strategy

_WHOLE = ""  # the name of a loss that has no terms


class DivergedError(Exception):
    """The loss or the weights are no longer finite."""


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    values: dict[str, float]
    # What `resume` takes to go on from here. Draws and dropout depend on the step alone, so they need no state.
    state: Callable[[], dict[str, Any]] = dict


def train(
    model: Model,
    method: Method,
    context: Context,
    strategy: Strategy,
    resume: Mapping[str, Any] | None = None,
) -> Generator[Progress, None, None]:
    """Make a new change on top of those in use, and yield after each step."""
    if isinstance(method, PruningMethod):
        model.adapters.prune(neurons := method.neurons(context))
        yield Progress(1, 1, {"pruned_neurons": sum(map(len, neurons.values()))})
        return
    assert isinstance(method, GradientMethod)
    ranks = Ranks.current()
    method.prepare(context)
    named = model.adapters.start(method.layers(model.family), method.lora(context.seed))
    weights, mask = list(named.values()), _flat_mask(context.masks, named)
    total, drifts = method.length(context), method.weight_decay > 0
    rows_a_pass = method.rows_a_pass or strategy.micro_batch_size
    ranks.gather(None)  # the engine's collectives must not meet those of a rank that is still preparing
    engine = start_engine(weights, method.clip, method.weight_decay, strategy.zero_stage, strategy.offload)

    def state() -> dict[str, Any]:
        own = {"state": context.state, "logged": context.logged}
        return own | {"done": index + 1, "drifts": drifts, "engine": engine.state()}

    with closing(engine):
        if resume:
            engine.restore(resume["engine"])
            context.state, context.logged, drifts = resume["state"], resume["logged"], resume["drifts"]
        for index in range(resume["done"] if resume else 0, total):
            draw = method.draw(context, index)
            rows = math.ceil(max(map(len, draw.batches)) / ranks.size)
            size = max(1, min(rows, rows_a_pass or model.rows_a_pass(list(map(ranks.share, draw.batches)))))
            work = partial(_backward, model, weights, method, draw, context, index)
            (gradients, own), fitted = backing_off(work, size)
            rows_a_pass = fitted if fitted < size else rows_a_pass
            parts = ranks.gather((own, all(bool(vector.isfinite().all()) for vector in gradients.values())))
            values = {name: sum(part[name] for part, _ in parts) for name in own}
            if not all(map(math.isfinite, values.values())) or not all(finite for _, finite in parts):
                raise DivergedError(f"the loss or its gradient is not finite at step {index + 1}")
            if not gradients:  # a step without examples changes nothing
                vector = None
            elif _WHOLE in gradients:
                vector = gradients[_WHOLE]
            else:
                totals = {name: ranks.summed(part) for name, part in gradients.items()}
                vector = method.combine(totals, values, context, index) / ranks.size
            if vector is not None and mask is not None and draw.masked:
                engine.step(vector * mask, method.lr_at(index, total), mask if drifts else None)
            elif vector is not None:
                engine.step(vector, method.lr_at(index, total))
                drifts = True  # momentum now reaches the masked weights
            last = method.stops(context, index, values) or index + 1 == total
            if last and not flat(weights).isfinite().all():
                raise DivergedError("the weights are not finite after the last step")
            yield Progress(index + 1, index + 1 if last else total, values, state)
            if last:
                return


def _flat_mask(masks: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> Tensor | None:
    if not masks:
        return None
    if unmatched := masks.keys() - weights.keys():
        raise InputError(f"{len(unmatched)} masks match no trained tensor, such as {min(unmatched)}.")
    return flat(
        masks[name].to(weight.device) if name in masks else torch.ones_like(weight, dtype=torch.bool)
        for name, weight in weights.items()
    )


def _backward(
    model: Model,
    weights: list[torch.nn.Parameter],
    method: GradientMethod,
    draw: Draw,
    context: Context,
    step_index: int,
    rows_a_pass: int,
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """This worker's part of each term's gradient, and of the logged values."""
    ranks, wholes = Ranks.current(), draw.batches
    passes = math.ceil(math.ceil(max(map(len, wholes)) / ranks.size) / rows_a_pass)
    torch.manual_seed(hash((context.seed, step_index, ranks.rank)) % 2**63)  # for dropout
    gradients: dict[str, Tensor] = {}
    totals: Counter[str] = Counter()
    model.adapters.set_dropout(True)
    try:
        for index in range(passes):
            dealt = slice(index * rows_a_pass, (index + 1) * rows_a_pass)
            forget, retain, *others = (Batch(model, ranks.share(w)[dealt], w) for w in wholes)
            step = Step(forget, retain, dict(zip(draw.others, others, strict=True)), context.prepared)
            loss = method.loss(step)
            for name, term in (loss if isinstance(loss, Mapping) else {_WHOLE: loss}).items():
                step.log(**{name or "loss": term})
                part = gradient(term, weights, model.network.dtype, last=name == _WHOLE)
                gradients[name] = gradients[name] + part if name in gradients else part
            totals.update(step.logged)
            del step, loss, term, forget, retain, others  # they hold this pass's graph
    finally:
        model.adapters.set_dropout(False)
    return gradients, dict(totals)
