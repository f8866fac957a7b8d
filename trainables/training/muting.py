"""Makes a low-rank change deaf to the inputs that some rows give its layers, in closed form.

Training alone leaves a memory in some layers and cancels it in others, which reweighting the layers undoes.
Here each layer stops responding by itself, so there is nothing to cancel. Every token counts alike: muting only
those that matter most to the answer cuts the way to a memory, which training for the others then mends.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from more_itertools import constrained_batches
from torch import Tensor

from trainables.example import Example
from trainables.keys import rng_for
from trainables.models.adapters import LoraMatrix
from trainables.models.adapters.directions import largest_directions
from trainables.models.adapters.matrix import by_layer
from trainables.models.model import Model
from trainables.training.step import Batch

_RETAIN_ROWS = 128
_ROWS_PER_PASS = 16
_MOMENT_BYTES = 2**31  # for the layers that are muted at a time
_RIDGE = 1e-3  # as a share of the retain inputs' mean variance
# The forget tokens' weight against the retain tokens', each tried from the start. A weak round and then a strong one
# does not hold, since the strong one would go by inputs that the repaired model no longer has.
_WEIGHTS = (4, 1.3, 0.4, 0.13, 0.04, 0.013, 0.004)
_ROUNDS = 2  # once a layer is muted, the later ones get other inputs
_MOST_SURPRISE = math.log(10)  # of a token, so that a few wrecked ones do not hide those that are still known

Tokens = dict[Example, int]  # rows, each with the place from which its tokens count


@torch.no_grad()
def mute(
    model: Model,
    adapter: LoraMatrix,
    forget: Sequence[Example],
    retain: Sequence[Example],
    most_damage: float,
) -> None:
    """Change the adapter's factors in place, as strongly as the retain rows can bear.

    That the forget rows are no longer recalled is no reason to stop: it comes long before the memory is gone.

    Args:
        model: The model, with `adapter` on top.
        adapter: The factors that hold the fine-tuning's change.
        forget: The rows to stop recalling.
        retain: The rows whose inputs should get the same response as before.
        most_damage: The share of the way to Base's that the `surprise` at the retain rows may go.
    """
    sample = rng_for("muting").sample(retain, min(len(retain), _RETAIN_ROWS))
    forgotten, kept = _new_tokens(model, forget), _new_tokens(model, sample)
    first = surprise(model, sample)
    with model.adapters.disabled():
        bearable = first + most_damage * max(0, surprise(model, sample) - first)
    unmuted = adapter.matrix.data.clone()
    for weight in _WEIGHTS:
        adapter.matrix.data.copy_(unmuted)
        for _ in range(_ROUNDS):
            _mute_once(model, adapter, forgotten, kept, weight)
        if surprise(model, sample) <= bearable:
            break
    for a, transposed_b in by_layer(adapter.matrix.data, adapter.shapes).values():
        balanced = largest_directions(transposed_b.T @ a, len(a))  # Adam needs both of one size again
        a.copy_(balanced.a)
        transposed_b.copy_(balanced.b.T)


def surprise(model: Model, rows: Sequence[Example]) -> float:
    """Return the capped mean NLL of the answers' tokens."""

    def of_tokens(part: Sequence[Example]) -> Tensor:
        batch = Batch(model, part, part)
        return -batch.pick(batch.log_probs)

    tokens = torch.cat(list(model.map_micro_batches(of_tokens, rows, _ROWS_PER_PASS)))
    return float(tokens.clamp(max=_MOST_SURPRISE).mean())


def _new_tokens(model: Model, examples: Sequence[Example]) -> Tokens:
    """Return where each row parts from all earlier ones, so that a start that they share counts once."""
    starts = {}
    seen: set[int] = set()  # the hashes of their starts
    for row in model.collator.rows(list(dict.fromkeys(examples)), with_answer=True):
        tokens = (row.pictures.get(place, token) for place, token in enumerate(row.ids))
        _, *hashes = accumulate(tokens, lambda before, token: hash((before, token)), initial=0)
        starts[row.example] = len(seen.intersection(hashes))
        seen.update(hashes)
    return starts


def _mute_once(model: Model, adapter: LoraMatrix, forget: Tokens, retain: Tokens, weight: float) -> None:
    factors = by_layer(adapter.matrix.data, adapter.shapes)

    def size(layer: str) -> int:
        return 2 * 4 * adapter.shapes[layer][0] ** 2  # two moments in fp32

    for layers in constrained_batches(adapter.shapes, _MOMENT_BYTES, get_len=size, strict=False):
        kept = input_moments(model, retain, layers)
        for layer, moment in input_moments(model, forget, layers).items():
            a, _ = factors[layer]
            a.copy_(muted(a, weight * moment, kept.get(layer)))


def muted(a: Tensor, forget: Tensor, retain: Tensor | None) -> Tensor:
    """Return the A′ with the least ‖(A′ − A)·Xr‖² + ridge·‖A′ − A‖² + ‖A′·Xf‖², given each X·Xᵀ."""
    if retain is None or not retain.any():  # no other row needs this layer
        return torch.zeros_like(a)
    kept = retain.clone()
    kept.diagonal().add_(_RIDGE * retain.diagonal().mean())
    return torch.linalg.solve(kept + forget, kept @ a.T).T


def input_moments(model: Model, rows: Tokens, layers: Sequence[str]) -> dict[str, Tensor]:
    """Return each layer's mean x·xᵀ over these tokens."""
    sums: dict[str, Tensor] = {}
    counts: dict[str, int] = {}
    for inputs in _inputs(model, rows, layers):
        for layer, tokens in inputs.items():
            x = tokens.float()
            sums[layer] = sums[layer].addmm_(x.T, x) if layer in sums else x.T @ x
            counts[layer] = counts.get(layer, 0) + len(x)
    return {layer: total.div_(max(1, counts[layer])) for layer, total in sums.items()}


def _inputs(model: Model, rows: Tokens, layers: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    """Yield each pass's inputs to these layers: [tokens, inputs]."""

    def record(part: Sequence[Example]) -> dict[str, Tensor]:
        keywords = model.collator.collate(
            part, [row.ids for row in model.collator.rows(part, with_answer=True)]
        )
        is_new = keywords["attention_mask"].bool().clone()
        for number, example in enumerate(part):
            is_new[number, : rows[example]] = False
        found = {}

        def keep(layer: str, module: Any, inputs: tuple[Tensor, ...]) -> None:
            x = inputs[0]
            # A layer that reads an image's features, or an expert's tokens, has no place for each of the rows'.
            found[layer] = x[is_new] if x.shape[:-1] == is_new.shape else x.flatten(0, -2)

        with ExitStack() as hooks, model.adapters.applied([model.adapters.next_blend()]):
            for layer in layers:
                module = model.adapters.own_layer(layer)
                hooks.enter_context(module.register_forward_pre_hook(partial(keep, layer)))
            model.family.states(keywords)
        return found

    examples = list(rows)
    for group in model.collator.groups(examples):
        yield from model.map_micro_batches(record, [examples[index] for index in group], _ROWS_PER_PASS)
