"""Makes a low-rank change deaf to the inputs through which it recalls some rows, in closed form.

Training alone leaves a memory in some layers and cancels it in others, which reweighting the layers undoes.
Here each layer stops responding by itself, so there is nothing to cancel.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from more_itertools import chunked
from torch import Tensor

from trainables.example import Example
from trainables.keys import rng_for
from trainables.methods.fade import log_odds_against
from trainables.models.adapters import LoraMatrix
from trainables.models.adapters.directions import largest_directions
from trainables.models.adapters.matrix import by_layer
from trainables.models.model import Model
from trainables.training.gradients import gradient
from trainables.training.step import Batch

RETAIN_ROWS = 256
_FORGET_ROWS = 64  # at a time, which bounds the memory
_ROWS_PER_PASS = 8
_TOKENS = 8  # of a row in each layer. About three of them carry most of its weight.
_RIDGE = 1e-3  # as a share of the retain inputs' mean variance
# The forget rows' weight against the retain rows'. What it takes differs a hundredfold between models.
_FIRST_WEIGHT, _MOST_WEIGHT = 0.01, 11.0
_BARELY = 0.1  # of the way, below which the weight grows faster
_MOST_SURPRISE = math.log(10)  # of a token, so that a few wrecked ones do not hide those that are still known

Keys = dict[str, Tensor]  # by layer, inputs that are scaled by the roots of their weights: [tokens, inputs]


def mute(
    model: Model, adapter: LoraMatrix, forget: Sequence[Example], retain: Sequence[Example], goal: float
) -> None:
    """Change the adapter's factors in place, ever more strongly, and no further than it takes.

    Args:
        model: The model, with `adapter` on top.
        adapter: The factors that hold the fine-tuning's change.
        forget: The rows to stop recalling.
        retain: The rows whose inputs should get the same response as before.
        goal: It ends once the `surprise` at the secrets has come this share of the way to Base's.
    """
    factors = by_layer(adapter.matrix.data, adapter.shapes)
    sample = rng_for("muting").sample(retain, min(len(retain), RETAIN_ROWS))
    kept = _keys(model, adapter, sample, _whole_answer)
    groups = list(chunked(forget, _FORGET_ROWS))
    at_first = [surprise(model, rows) for rows in groups]
    for rows, first in zip(groups, at_first, strict=True):
        with model.adapters.disabled():
            way = surprise(model, rows) - first
        weight = _FIRST_WEIGHT
        # Once a layer is muted, the later ones get other inputs. So each round finds them anew.
        while way > 0 and weight <= _MOST_WEIGHT:
            progress = (surprise(model, rows) - first) / way
            if progress >= goal:
                break
            for layer, keys in _keys(model, adapter, rows, _secrets).items():
                a, _ = factors[layer]
                others = kept.get(layer, keys[:0])
                a.copy_(muted(a, keys.to(a), others.to(a), weight * len(sample) / len(rows)))
            weight *= 4 if progress < _BARELY else 2
    for a, transposed_b in factors.values():  # Adam needs both of one size again
        balanced = largest_directions(transposed_b.T @ a, len(a))
        a.copy_(balanced.a)
        transposed_b.copy_(balanced.b.T)


@torch.no_grad()
def surprise(model: Model, rows: Sequence[Example]) -> float:
    """Return the capped mean NLL of the secrets' tokens, or of the whole answers if no row marks a secret."""
    marked = [row for row in rows if row.spans] or rows

    def of_tokens(part: Sequence[Example]) -> Tensor:
        batch = Batch(model, part, part)
        return _of_secrets(batch, -batch.pick(batch.log_probs))

    tokens = torch.cat(list(model.map_micro_batches(of_tokens, marked, _ROWS_PER_PASS)))
    return float(tokens.clamp(max=_MOST_SURPRISE).mean())


def muted(a: Tensor, forget: Tensor, retain: Tensor, weight: float) -> Tensor:
    """Return the A′ with the least ‖(A′ − A)·retain‖² + ridge·‖A′ − A‖² + weight·‖A′·forget‖²."""
    kept = retain.T @ retain
    if not kept.any():  # no other row needs this layer
        return torch.zeros_like(a)
    kept.diagonal().add_(_RIDGE * kept.diagonal().mean())
    return torch.linalg.solve(kept + weight * forget.T @ forget, kept @ a.T).T


def _whole_answer(batch: Batch) -> Tensor:
    return log_odds_against(batch).sum()


def _secrets(batch: Batch) -> Tensor:
    return _of_secrets(batch, log_odds_against(batch)).sum()  # CE has no slope on what is learnt by heart


def _of_secrets(batch: Batch, per_token: Tensor) -> Tensor:
    """Return the values of each row's spans, or of its whole answer where it has none."""
    rows = per_token.split([len(tokens.answer) for tokens in batch.tokens])
    parts = []
    for tokens, values in zip(batch.tokens, rows, strict=True):
        parts += [values[start:stop] for start, stop in tokens.spans] or [values]
    return torch.cat(parts)


def _keys(
    model: Model, adapter: LoraMatrix, rows: Sequence[Example], score: Callable[[Batch], Tensor]
) -> Keys:
    found: dict[str, list[Tensor]] = {}
    for row in rows:  # one a pass, so that every row gets the same weight
        for layer, keys in _keys_of_row(model, adapter, row, score).items():
            found.setdefault(layer, []).append(keys)
    return {layer: torch.cat(parts) for layer, parts in found.items()}


@torch.enable_grad()
def _keys_of_row(model: Model, adapter: LoraMatrix, row: Example, score: Callable[[Batch], Tensor]) -> Keys:
    """Return each layer's inputs at the tokens where its response matters most to the score."""
    factors = by_layer(adapter.matrix.data, adapter.shapes)
    found: Keys = {}

    def keep(layer: str, inputs: Tensor, slope: Tensor) -> None:
        a, transposed_b = factors[layer]
        response = inputs.float() @ a.T
        effect = slope.flatten(0, -2).float() @ transposed_b.T
        sizes, tokens = (response.norm(dim=1) * effect.norm(dim=1)).topk(min(_TOKENS, len(inputs)))
        if sizes.any():
            roots = sizes / sizes.norm()
            found[layer] = (inputs[tokens] * roots[:, None]).to("cpu", inputs.dtype)

    def watch(layer: str, module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(partial(keep, layer, inputs[0].detach().flatten(0, -2)))

    with ExitStack() as hooks:
        for layer in factors:
            module = model.network.get_submodule(layer)
            hooks.enter_context(module.register_forward_hook(partial(watch, layer)))
        loss = score(Batch(model, [row], [row]))
        gradient(loss, adapter.weights, model.network.dtype, last=True, agreed=model.all_ranks_agree)
    return found
