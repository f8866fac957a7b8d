"""The one training loop, for fine-tuning and for every method."""

import math
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

import torch

from trainables.context import Context
from trainables.engine import Engine, start_engine
from trainables.methods import Draw, Method
from trainables.models.model import Model
from trainables.ranks import Ranks
from trainables.step import Batch, Step


class DivergedError(Exception):
    """The loss or the weights are no longer finite."""


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    values: dict[str, float]


def train(
    model: Model, method: Method, context: Context, zero_stage: int = 0, micro_batch_size: int | None = None
) -> Generator[Progress, None, None]:
    """Train a new adapter on top of those in use, and yield after each step."""
    ranks = Ranks.current()
    weights = model.adapters.start(
        method.lora_rank, method.lora_alpha, method.lora_dropout, method.init_noise, context.seed
    )
    total = method.length(context)
    with closing(start_engine(weights, method.clip, method.weight_decay, zero_stage)) as engine:
        for index in range(total):
            draw = method.draw(context, index)
            torch.manual_seed(hash((context.seed, index, ranks.rank)) % 2**63)  # for dropout
            parts = ranks.gather(_backward(model, method, draw, engine, ranks, micro_batch_size))
            values = {name: sum(part[name] for part in parts) for name in parts[0]}
            if not all(map(math.isfinite, values.values())):
                raise DivergedError(f"the loss is not finite at step {index + 1}")
            engine.step(method.lr_at(index, total))
            if index + 1 == total and not all(weight.isfinite().all() for weight in weights):
                raise DivergedError("the weights are not finite after the last step")
            yield Progress(index + 1, total, values)


def _backward(
    model: Model, method: Method, draw: Draw, engine: Engine, ranks: Ranks, micro_batch_size: int | None
) -> dict[str, float]:
    """Accumulate this worker's part of a step's gradient, and return its part of the logged values."""
    most_rows = math.ceil(max(len(draw.forget), len(draw.retain)) / ranks.size)
    passes = math.ceil(most_rows / (micro_batch_size or most_rows))
    totals: Counter[str] = Counter()
    model.adapters.set_dropout(True)
    try:
        for index in range(passes):
            forget, retain = (
                Batch(model, ranks.share(w)[index::passes], w) for w in (draw.forget, draw.retain)
            )
            step = Step(forget, retain)
            loss = method.loss(step)
            step.log(loss=loss)
            engine.backward(loss)
            totals.update(step.logged)
    finally:
        model.adapters.set_dropout(False)
    return dict(totals)
