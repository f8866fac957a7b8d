"""How likely a model finds given answers, or their private parts, each token after the true ones before it."""

import math
from collections.abc import Sequence
from functools import partial
from statistics import fmean

import torch
from more_itertools import flatten, split_into

from trainables.distributed.ranks import Ranks
from trainables.example import Example
from trainables.models.model import Model
from trainables.training.step import Batch
from trainables.weighed import Likelihoods, WeighedProbe, weighed_output

_ROWS_PER_PASS = 20
_LEAST_LOG_PROB = -1e4  # JSON has no infinity


def span_probabilities(model: Model, examples: Sequence[Example]) -> list[list[float]]:
    """Return, for each example, the probability of each of its spans."""
    return [
        [math.exp(sum(log_probs[start:stop])) for start, stop in model.chat.tokens(example).spans]
        for example, (log_probs, _) in zip(examples, _by_token(model, examples), strict=True)
    ]


def with_likelihoods(model: Model, probes: Sequence[Example], outputs: Sequence[str]) -> list[str]:
    """Return the outputs, where that of each `WeighedProbe` has its likelihoods. All ranks call it together."""
    # A question's answers stand together, so that they share its tokens.
    rows = list(dict.fromkeys(row for probe in probes for row in _with_each_answer(probe)))
    if not rows:
        return list(outputs)
    measure = partial(_by_token, model)
    found = dict(zip(rows, measure(rows) if model.zero3 else Ranks.current().map(measure, rows), strict=True))
    weighed = list(outputs)
    for index, probe in enumerate(probes):
        if own := _with_each_answer(probe):
            ces = [-fmean(found[row][0]) for row in own[1:]]
            weighed[index] = weighed_output(outputs[index], Likelihoods(*found[own[0]], ces))
    return weighed


def _with_each_answer(probe: Example) -> list[Example]:
    answers = (probe.answer, *probe.other_answers) if isinstance(probe, WeighedProbe) else ()
    return [
        Example(probe.id, probe.pictures, probe.prompt, answer, history=probe.history) for answer in answers
    ]


@torch.no_grad()
def _by_token(model: Model, examples: Sequence[Example]) -> list[tuple[list[float], list[bool]]]:
    """Return the log-probability of each answer's tokens, and whether each was the likeliest."""

    def of_rows(rows: Sequence[Example]) -> list[tuple[list[float], list[bool]]]:
        batch = Batch(model, rows, rows)
        picked = batch.pick(batch.log_probs)
        if picked.isnan().any():  # no comparison holds for NaN, so it would pass for unlikely
            raise FloatingPointError("The model's probabilities are not numbers.")
        lengths = [len(tokens.answer) for tokens in batch.tokens]
        log_probs = split_into(picked.clamp(min=_LEAST_LOG_PROB).tolist(), lengths)
        is_top = split_into((picked == batch.log_probs.amax(1)).tolist(), lengths)
        return list(zip(log_probs, is_top, strict=True))

    return list(flatten(model.map_micro_batches(of_rows, examples, _ROWS_PER_PASS)))
