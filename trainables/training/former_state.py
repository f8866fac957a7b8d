"""Reads the engine's state from a checkpoint of 806b28a, in which an adapter was two tensors for each layer."""

import torch
from torch import Tensor

from trainables.models.adapters import Trained
from trainables.training.engine import State
from trainables.training.gradients import flat, shaped


def upgraded(state: State, trained: Trained, is_partitioned: bool) -> State:
    """Return one worker's state in today's form. Under ZeRO, `is_partitioned`, a moment is one padded vector."""
    if "optimiser" not in state:
        return state
    (former,) = state["optimiser"]

    def reordered(vector: Tensor) -> list[Tensor]:
        weights = [torch.empty(weight.shape) for weight in trained.weights]
        views = list(trained.named(weights).values())
        for view, values in zip(views, shaped(vector[: sum(map(Tensor.numel, views))], views), strict=True):
            view.copy_(values)
        return weights

    moments: dict[int, dict[str, Tensor]] = {}
    for name in ("exp_avg", "exp_avg_sq") if former else ():
        vector = flat(tensors[name] for tensors in former.values())
        parts = reordered(vector)
        if is_partitioned:
            padding = vector[sum(map(Tensor.numel, parts)) :]
            parts = [flat([*parts, padding])]
        for index, part in enumerate(parts):
            moments.setdefault(index, {"step": former[0]["step"].clone()})[name] = part
    return {"weights": reordered(state["weights"]), "moments": moments}
