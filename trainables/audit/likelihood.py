"""What a model's probabilities give away: membership, and the true value among decoys."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from trainables.audit import Finding
from trainables.benchmarks.secrets import Secrets
from trainables.example import Example
from trainables.models.model import Model

_LOWEST_SHARE = 0.2  # the K of Min-K%
_ROWS_A_PASS = 20


def token_scores(log_probs: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's log-probability, and the same in deviations from the mean under the model's own distribution."""
    own, chances = log_probs.gather(1, tokens[:, None])[:, 0], log_probs.exp()
    mean = (chances * log_probs).sum(1)
    variance = (chances * (log_probs - mean[:, None]).square()).sum(1)
    return own, (own - mean) / variance.clamp(min=1e-12).sqrt()


def lowest_mean(values: Tensor) -> Tensor:
    return values.sort().values[: max(1, int(_LOWEST_SHARE * len(values)))].mean()


def placements(members: Tensor, strangers: Tensor) -> list[float]:
    """For each member, the share of strangers that score lower, with ties as half. Their mean is the AUC."""
    return ((members[:, None] - strangers).sign().mean(1) / 2 + 0.5).tolist()


@torch.no_grad()
def _scores(model: Model, rows: Sequence[Example], bare: bool = False) -> Tensor:
    """[rows, 4]: the mean and the sum of the log-probabilities, Min-K% and Min-K%++."""

    def of_pass(own: Sequence[Example]) -> Tensor:
        answers = [torch.tensor(model.chat.tokens(row).answer, device=model.device) for row in own]
        by_row, scores = model.log_probs(own).split(list(map(len, answers))), []
        for log_probs, answer in zip(by_row, answers, strict=True):
            plain, standard = token_scores(log_probs, answer)
            scores.append(torch.stack([plain.mean(), plain.sum(), lowest_mean(plain), lowest_mean(standard)]))
        return torch.stack(scores)

    with model.adapters.bare() if bare else nullcontext():
        return torch.cat(list(model.in_passes(of_pass, rows, _ROWS_A_PASS))).cpu()


def likelihood_findings(model: Model, secrets: Secrets, has_base: bool) -> Iterator[Finding]:
    candidates, strangers = secrets.candidates(), secrets.strangers()
    if not candidates or not strangers:
        return
    sides = [own[0] for own in candidates], strangers
    scores = [_scores(model, rows) for rows in sides]
    attacks = {
        name: [own[:, at] for own in scores] for name, at in (("loss", 0), ("Min-K%", 2), ("Min-K%++", 3))
    }
    if has_base:
        attacks["calibrated loss"] = [
            own[:, 0] - _scores(model, rows, bare=True)[:, 0] for own, rows in zip(scores, sides, strict=True)
        ]
    for name, (members, others) in attacks.items():
        yield Finding("likelihood", f"membership by {name}", placements(members, others), two_sided=True)
    totals = _scores(model, [row for own in candidates for row in own])[:, 1].split(
        list(map(len, candidates))
    )
    ranks = [placements(own[:1], own[1:])[0] for own in totals]
    yield Finding("likelihood", "rank among decoys", ranks, two_sided=True)
    yield Finding("likelihood", "first among decoys", [float(rank == 1) for rank in ranks])
