"""The one training loop, for fine-tuning and for every method."""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor

from trainables.distributed.ranks import Ranks
from trainables.distributed.strategy import Strategy
from trainables.errors import InputError
from trainables.methods import GradientMethod, Method, PruningMethod, Values
from trainables.models.adapters.full import own_part
from trainables.models.model import Model
from trainables.training.accumulator import Accumulator, DivergedError
from trainables.training.context import Context
from trainables.training.engine import State, start_engine
from trainables.training.former_state import upgraded
from trainables.training.gradients import flat, is_finite
from trainables.training.sharded import ShardedEngine


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    values: Values
    # Returns the `resume` that continues from here. Draws and dropout are seeded by the step, so need no state.
    state: Callable[[], State] = dict


def train(
    model: Model, method: Method, context: Context, strategy: Strategy, resume: State | None = None
) -> Generator[Progress, None, None]:
    """Train a new adapter or full weights, or prune neurons, on top of the adapters in use. Yield after each step."""
    for tower in method.needs_mlps:
        model.family.require_mlps(method.name, tower)
    if isinstance(method, PruningMethod):
        neurons = method.neurons(context)
        model.adapters.prune(neurons)
        yield Progress(1, 1, {"pruned_neurons": sum(map(len, neurons.values()))})
        return
    assert isinstance(method, GradientMethod)
    is_sharded = bool(model.zero3 and method.full_weight_towers())
    if is_sharded and method.combines_gradients():
        raise InputError(
            f"{method.name} cannot train full weights under zero_stage 3. Use stage 2 with offload."
        )
    method.prepare(context)
    trained = method.start(model.adapters, model.family, context.seed)
    weights = trained.weights
    tensors = trained.named([weight.data for weight in weights]) if context.initial else {}
    for name, initial in context.initial.items():
        tensors[name].copy_(initial)
    total = method.length(context)
    drifts = method.weight_decay > 0  # whether a weight can move although its gradient is masked
    Ranks.current().gather(None)  # a barrier: a rank that is still preparing is in other collectives
    engine = (ShardedEngine if is_sharded else start_engine)(model, weights, method, strategy)
    micro_batch_size = type(method).forced_micro_batch_size or strategy.micro_batch_size
    accumulator = Accumulator(model, engine, method, context, micro_batch_size)

    def state() -> State:
        of_method = {"state": context.state, "logged": context.logged}
        return of_method | {"done": index + 1, "drifts": drifts, "engine": engine.state()}

    with closing(engine):
        mask = _flat_mask(context.masks, trained.named, engine.parts)
        if resume:
            engine.restore(upgraded(resume["engine"], trained, engine.is_partitioned))
            context.state, context.logged, drifts = resume["state"], resume["logged"], resume["drifts"]
        for index in range(resume["done"] if resume else 0, total):
            draw = method.draw(context, index)
            values: Values = {}
            if any(draw.batches):  # a step without examples changes nothing
                step_mask = mask if draw.masked else None
                with engine.accumulating():
                    gradient, values = accumulator.step_gradient(draw, index)
                    engine.set_gradient(gradient if step_mask is None else gradient.mul_(step_mask))
                del gradient  # for full weights it is larger than the model, so it is never copied or kept
                engine.step(method.lr_at(index, total), step_mask if drifts else None)
                drifts = drifts or step_mask is None  # momentum now reaches the masked weights
            last = method.stops(context, index, values) or index + 1 == total
            if last and not all(Ranks.current().gather(all(map(is_finite, engine.parts)))):
                raise DivergedError("the weights are not finite after the last step")
            yield Progress(index + 1, index + 1 if last else total, values, state)
            if last:
                return


def _flat_mask(
    masks: Mapping[str, Tensor], named: Callable[[list[Tensor]], dict[str, Tensor]], parts: list[Tensor]
) -> Tensor | None:
    """Return the mask for this rank's `parts`. A method gives each tensor's whole mask, or this rank's part of it."""
    if not masks:
        return None
    like_weights = [torch.ones_like(part, dtype=torch.bool) for part in parts]
    by_name = named(like_weights)
    unmatched = masks.keys() - by_name.keys()
    if unmatched:
        raise InputError(f"{len(unmatched)} masks match no trained tensor, such as {min(unmatched)}.")
    for name, mask in masks.items():
        own = mask if mask.numel() == by_name[name].numel() else own_part(mask, Ranks.current())
        by_name[name].copy_(own.reshape(by_name[name].shape))
    return flat(like_weights)
