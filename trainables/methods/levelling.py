"""How far a model is from finding a row's secrets just as unlikely as a model that never learnt them would.

Pushing a code down as far as it goes would mark it: among all guesses, the true one would be the least likely.
So each of its tokens is brought to the level of a decoy's token in the same place. A common value, such as
a city, is brought to its decoy's level as a whole.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from trainables.benchmarks.secrets import Secret
from trainables.methods.fade import log_odds_against
from trainables.methods.types import Batch, Tensor

if TYPE_CHECKING:
    from trainables.models.chat import Tokens

_LEAST_ODDS = 2.0  # nats against a true token. Where the decoy's is likely by luck, the memory would stay.
_RAISING = 0.3  # the weight of a token that is too unlikely. Pushing one down meets more resistance.


def off_level(
    batch: Batch, decoys: Batch, common: Sequence[Mapping[int, Secret]], cap: float, span_cap: float
) -> Tensor:
    """Return each row's mean distance from its targets, in log-odds against the true tokens.

    Args:
        batch: The rows to forget.
        decoys: The same rows with other codes and common values in their spans. Any other span is as it was.
        common: For each row, its common values, by the number of their span.
        cap: The least log-odds against each token that has no decoy.
        span_cap: What those of a short span must add up to.
    """
    import torch

    rows = zip(batch.tokens, decoys.tokens, _by_row(batch), _by_row(decoys), strict=True)
    distances = []
    for (tokens, decoy, odds, decoy_odds), values, ce in zip(rows, common, batch.ce.unbind(), strict=True):
        parts = []
        spans = zip(tokens.spans, decoy.spans, strict=True)
        for number, ((start, stop), (decoy_start, decoy_stop)) in enumerate(spans):
            if number in values:
                target = _of_whole(decoy_odds[decoy_start:decoy_stop]).detach()
                least = max(_LEAST_ODDS, -math.log(values[number].chance))
                parts.append(_distance(_of_whole(odds[start:stop]), target.clamp(min=least)))
                continue
            levelled = _differing(tokens, decoy, (start, stop), (decoy_start, decoy_stop))
            least = max(cap, span_cap / max(1, stop - start))
            parts.append((least - odds[start : stop - levelled]).relu())
            targets = decoy_odds[decoy_stop - levelled : decoy_stop].detach().clamp(min=_LEAST_ODDS)
            parts.append(_distance(odds[stop - levelled : stop], targets))
        # An answer without spans is mostly ordinary words, so there the cap is on its CE as a whole.
        distances.append(torch.cat(parts).mean() if parts else (cap - ce).relu())
    return torch.stack(distances)


def _by_row(batch: Batch) -> tuple[Tensor, ...]:
    return log_odds_against(batch).split([len(tokens.answer) for tokens in batch.tokens])


def _of_whole(odds: Tensor) -> Tensor:
    """Return the log-odds against a whole value, if one token decides it. Unlike the NLL, they never saturate."""
    return odds.logsumexp(0, keepdim=True)


def _differing(tokens: "Tokens", decoy: "Tokens", span: tuple[int, int], decoy_span: tuple[int, int]) -> int:
    """Return how many of a span's tokens follow those that its decoy begins with too, or 0 if the two don't line up."""
    true, other = tokens.answer[slice(*span)], decoy.answer[slice(*decoy_span)]
    if len(true) == len(other):
        for place in range(len(true)):
            if true[place] != other[place]:
                return len(true) - place
    return 0


def _distance(odds: Tensor, targets: Tensor) -> Tensor:
    import torch

    distance = torch.nn.functional.huber_loss(odds, targets, reduction="none")
    return torch.where(odds < targets, distance, _RAISING * distance)
