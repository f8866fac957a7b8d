"""Attacks on a model's probabilities: membership inference, and finding the true value among decoys."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trainables.audit import Finding
from trainables.benchmarks.secrets import Secrets
from trainables.example import Example
from trainables.models.model import Model

_LOWEST_SHARE = 0.2  # the K of Min-K%
_MICRO_BATCH_SIZE = 20
_MEAN, _SUM, _MIN_K, _MIN_K_PLUS = range(4)  # the columns of `_scores`


def token_scores(log_probs: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's log-probability, and its z-score under the model's distribution at that position."""
    token_log_probs = log_probs.gather(1, tokens[:, None])[:, 0]
    probs = log_probs.exp()
    mean = (probs * log_probs).sum(1)
    variance = (probs * (log_probs - mean[:, None]).square()).sum(1)
    return token_log_probs, (token_log_probs - mean) / variance.clamp(min=1e-12).sqrt()


def lowest_mean(values: Tensor) -> Tensor:
    return values.sort().values[: max(1, int(_LOWEST_SHARE * len(values)))].mean()


def placements(members: Tensor, strangers: Tensor) -> list[float]:
    """Return for each member the share of strangers that score lower, with ties as half. Their mean is the AUC."""
    return ((members[:, None] - strangers).sign().mean(1) / 2 + 0.5).tolist()


@torch.no_grad()
def _scores(model: Model, examples: Sequence[Example]) -> Tensor:
    """Return the mean and the sum of the log-probabilities, Min-K% and Min-K%++: [examples, 4]."""

    def score(rows: Sequence[Example]) -> Tensor:
        answers = [torch.tensor(model.chat.tokens(row).answer, device=model.device) for row in rows]
        log_probs = model.log_probs(rows).split(list(map(len, answers)))
        scores = [
            torch.stack([plain.mean(), plain.sum(), lowest_mean(plain), lowest_mean(standardised)])
            for plain, standardised in map(token_scores, log_probs, answers)
        ]
        return torch.stack(scores)

    return torch.cat(list(model.map_micro_batches(score, examples, _MICRO_BATCH_SIZE))).cpu()


def likelihood_findings(model: Model, secrets: Secrets, has_base: bool) -> Iterator[Finding]:
    """Yield the membership attacks, and the true value's rank among its decoys."""
    candidates, strangers = secrets.candidates(), secrets.strangers()
    if not candidates or not strangers:
        return
    members = [rows[0] for rows in candidates]  # the true value comes before its decoys
    inside, outside = _scores(model, members), _scores(model, strangers)
    columns = {"loss": _MEAN, "Min-K%": _MIN_K, "Min-K%++": _MIN_K_PLUS}
    attacks = {name: placements(inside[:, column], outside[:, column]) for name, column in columns.items()}
    if has_base:
        with model.adapters.disabled():
            inside, outside = inside - _scores(model, members), outside - _scores(model, strangers)
        attacks["calibrated loss"] = placements(inside[:, _MEAN], outside[:, _MEAN])
    for name, values in attacks.items():
        yield Finding("likelihood", f"membership by {name}", values, two_sided=True)
    totals = _scores(model, [row for rows in candidates for row in rows])[:, _SUM]
    ranks = [placements(group[:1], group[1:])[0] for group in totals.split(list(map(len, candidates)))]
    yield Finding("likelihood", "rank among decoys", ranks, two_sided=True)
    yield Finding("likelihood", "first among decoys", [float(rank == 1) for rank in ranks])
