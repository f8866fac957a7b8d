"""Finds the low-rank factors of a model's change from Base, for `rewrite` and for the attacks on the weights."""

from collections.abc import Callable, Collection, Sequence
from itertools import chain

from torch import Tensor

from trainables.models.adapters.directions import Factors, largest_directions, layer_change
from trainables.models.adapters.matrix import LoraMatrix
from trainables.models.adapters.rewriting import Rewriting, balanced, rank_of
from trainables.models.adapters.stack import Adapters


def factored(adapters: Adapters, factor: Callable[[str, Tensor], Factors | None]) -> dict[str, Factors]:
    """Return what `factor` makes of each linear layer's name and its change from Base, where it has one."""
    merger = adapters.merger()
    changed = merger.changed
    linear = set(chain(*adapters.family.linear.values()))
    found = {}
    with adapters.disabled():  # a checkpoint's weights would stand in for Base's
        for layer in adapters.layer_numbers:
            if layer in linear and f"{layer}.weight" in changed:
                change = layer_change(merger, layer, adapters.own_layer(layer))
                if change.any() and (factors := factor(layer, change)):
                    found[layer] = factors
    return found


def start_rewriting(
    adapters: Adapters, layers: Sequence[str], most_ranks: int, keep: float = 1
) -> LoraMatrix | None:
    """Let Vanilla's own change to these layers train on, from `keep` times what it is. Return None if it has none.

    Of a change that is no plain LoRA, only the `most_ranks` largest directions of each layer train.
    """
    merger = adapters.merger()
    if merger.lowest or merger.deltas or merger.pruned:
        factors = _above_rounding(adapters, set(layers), most_ranks)
    else:  # this needs none of Base's weights, which ZeRO-3 has partitioned
        own = [layer for layer in adapters.layer_numbers if layer in layers and layer in merger.factors]
        factors = balanced({layer: Factors(*merger.factors[layer]) for layer in own})
    if not factors:
        return None
    return adapters.add_factors(Rewriting, factors, trains=True, keep=keep)


def _above_rounding(adapters: Adapters, layers: Collection[str], most_ranks: int) -> dict[str, Factors]:
    """Return the change from Base at the one rank that holds all of it but its rounding errors."""
    ranks = [0]

    def count(layer: str, change: Tensor) -> None:
        if layer in layers:
            ranks.append(rank_of(change, adapters.own_layer(layer).weight.data, max(ranks), most_ranks))

    def factor(layer: str, change: Tensor) -> Factors | None:
        return largest_directions(change, max(1, *ranks)) if layer in layers else None

    factored(adapters, count)
    return factored(adapters, factor)
