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

from trainables.distributed.ranks import Ranks
from trainables.distributed.strategy import Strategy
from trainables.errors import InputError
from trainables.methods import Draw, GradientMethod, Method, PruningMethod
from trainables.models.model import Model
from trainables.training.context import Context
from trainables.training.engine import Engine, start_engine
from trainables.training.gradients import flat, loss_scales
from trainables.training.step import Batch, Step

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
    engine = start_engine(model, weights, method.clip, method.weight_decay, strategy)

    def state() -> dict[str, Any]:
        own = {"state": context.state, "logged": context.logged}
        return own | {"done": index + 1, "drifts": drifts, "engine": engine.state()}

    with closing(engine):
        if resume:
            engine.restore(resume["engine"])
            context.state, context.logged, drifts = resume["state"], resume["logged"], resume["drifts"]
        for index in range(resume["done"] if resume else 0, total):
            draw = method.draw(context, index)
            values: dict[str, float] = {}
            if any(draw.batches):  # a step without examples changes nothing
                masked = mask if draw.masked else None
                with engine.accumulating():
                    work = partial(_backward, model, engine, method, draw, context, index)
                    gradients, values, rows_a_pass = _gradients(model, work, draw, rows_a_pass, index)
                    vector = _combined(method, gradients, values, context, index)
                    engine.set_gradient(vector if masked is None else vector * masked)
                engine.step(method.lr_at(index, total), masked if drifts else None)
                drifts = drifts or masked is None  # momentum now reaches the masked weights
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


def _gradients(
    model: Model,
    backward: Callable[[float, int], tuple[dict[str, Tensor], dict[str, float]]],
    draw: Draw,
    rows_a_pass: int | None,
    step_index: int,
) -> tuple[dict[str, Tensor], dict[str, float], int | None]:
    """This worker's part of each term's gradient, the whole batch's values, and the next step's `rows_a_pass`."""
    ranks = Ranks.current()
    rows = math.ceil(max(map(len, draw.batches)) / ranks.size)
    size = min(rows, rows_a_pass or model.default_micro_batch_size(list(map(ranks.share, draw.batches))))
    size = min(model.of_ranks_in_lockstep(size))
    for scale in loss_scales(model.network.dtype):
        (gradients, own), fitted = model.backing_off(partial(backward, scale), size)
        if fitted < size:
            rows_a_pass = size = fitted
        parts = ranks.gather((own, all(bool(vector.isfinite().all()) for vector in gradients.values())))
        values = {name: sum(part[name] for part, _ in parts) for name in own}
        if all(map(math.isfinite, values.values())) and all(finite for _, finite in parts):
            return gradients, values, rows_a_pass
    raise DivergedError(f"the loss or its gradient is not finite at step {step_index + 1}")


def _combined(
    method: GradientMethod,
    gradients: Mapping[str, Tensor],
    values: Mapping[str, float],
    context: Context,
    step_index: int,
) -> Tensor:
    """A gradient whose mean over the ranks, which the engine takes, is the step's."""
    ranks = Ranks.current()
    if _WHOLE in gradients:
        return gradients[_WHOLE] * ranks.size
    # The engine reduces one gradient a step, and `combine` needs that of each term over the whole batch.
    totals = {name: ranks.summed(part) for name, part in gradients.items()}
    return method.combine(totals, values, context, step_index)


def _backward(
    model: Model,
    engine: Engine,
    method: GradientMethod,
    draw: Draw,
    context: Context,
    step_index: int,
    scale: float,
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
                engine.backward(term * scale, retain_graph=name != _WHOLE)
                part = engine.take_gradient() / scale
                gradients[name] = gradients[name] + part if name in gradients else part
            totals.update(step.logged)
            del step, loss, term, forget, retain, others  # they hold this pass's graph
    except Exception:
        engine.take_gradient()  # of the failed pass, which a try with fewer rows must not add to
        raise
    finally:
        model.adapters.set_dropout(False)
    return gradients, dict(totals)
