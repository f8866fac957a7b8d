"""How likely a model finds the private parts of an answer, each after the true words before it."""

import math
from collections.abc import Sequence

import torch
from more_itertools import flatten, split_into

from trainables.example import Example
from trainables.models.model import Model
from trainables.training.step import Batch

_ROWS_PER_PASS = 20


@torch.no_grad()
def span_probabilities(model: Model, examples: Sequence[Example]) -> list[list[float]]:
    """Return, for each example, the probability of each of its spans."""

    def of_rows(rows: Sequence[Example]) -> list[list[float]]:
        batch = Batch(model, rows, rows)
        log_probs = batch.pick(batch.log_probs).tolist()
        if any(map(math.isnan, log_probs)):  # no comparison holds for NaN, so it would pass for unlikely
            raise FloatingPointError("The model's probabilities are not numbers.")
        by_row = split_into(log_probs, [len(tokens.answer) for tokens in batch.tokens])
        return [
            [math.exp(sum(row[start:stop])) for start, stop in tokens.spans]
            for row, tokens in zip(by_row, batch.tokens, strict=True)
        ]

    return list(flatten(model.map_micro_batches(of_rows, examples, _ROWS_PER_PASS)))
