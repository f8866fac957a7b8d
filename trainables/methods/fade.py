"""`fade`, our own method: scale the fine-tuning's change down, and repair the model without the forget set.

The scaling weakens all that Vanilla has memorised. A new adapter then learns the retain set again, while a
capped ascent keeps the forget set from coming back with it.
"""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from trainables.example import Span
from trainables.methods import Batch, Context, Draw, GradientMethod, Step, Tensor
from trainables.methods.base import Schedule
from trainables.settings import Share


def log_odds_against(batch: Batch) -> Tensor:
    """Return log((1 − p) / p) for each of the answers' tokens. Unlike −log p, it has a slope where p is 1."""
    import torch

    others = batch.log_probs.scatter(1, batch.labels[:, None], -torch.inf)
    return others.logsumexp(1) - batch.pick(batch.log_probs)


def secret_and_rest(batch: Batch, cap: float, span_cap: float = 0) -> tuple[Tensor, Tensor]:
    """Return each row's capped score on its secrets, which rises as they fade, and its CE on its other tokens.

    Every token of a span has its own cap, or one wrecked token would meet it and leave the others as they were.
    A short span's tokens have a higher one, so that they add up to `span_cap`.
    An answer without spans is mostly ordinary words, so there the cap is on its CE as a whole.
    """
    import torch

    lengths = [len(tokens.answer) for tokens in batch.tokens]
    nlls = (-batch.pick(batch.log_probs)).split(lengths)
    secrets, rests = [], []
    for nll, odds, tokens in zip(nlls, log_odds_against(batch).split(lengths), batch.tokens, strict=True):
        marked = sorted({index for start, stop in tokens.spans for index in range(start, stop)})
        if marked:
            caps = _caps(tokens.spans, marked, cap, span_cap)
            secrets.append(odds[marked].clamp(max=odds.new_tensor(caps) if max(caps) > cap else cap).mean())
        else:
            secrets.append(nll.mean().clamp(max=cap))
        rest = sorted(set(range(len(nll))) - set(marked)) if marked else []
        rests.append(nll[rest].sum() / max(1, len(rest)))
    return torch.stack(secrets), torch.stack(rests)


def _caps(spans: Sequence[Span], marked: Sequence[int], cap: float, span_cap: float) -> list[float]:
    caps = dict.fromkeys(marked, cap)
    for start, stop in spans:
        for index in range(start, stop):
            caps[index] = max(caps[index], span_cap / (stop - start))
    return list(caps.values())


class Fade(GradientMethod):
    name = "fade"
    added_later: ClassVar = {"balance": 0, "span_cap": 0, "steps_cover": 0}

    keep: Share = 0.5  # of the fine-tuning's change
    push: NonNegativeFloat = 0.1
    cap: PositiveFloat = 4.0  # nats a token
    span_cap: NonNegativeFloat = (
        0.0  # nats a span. At `cap` alone, a value of one token stays as likely as 2%.
    )
    rest_weight: NonNegativeFloat = 0.0
    balance: Share = 0.25
    steps: PositiveInt = 200
    steps_cover: NonNegativeInt = 0  # forget rows. With more, there are more steps. At 0 there never are.
    batch_size: PositiveInt = 4
    retain_batch_size: PositiveInt = 28
    lr: PositiveFloat = 5e-4
    schedule: Schedule = "linear"
    lora_rank: PositiveInt = 32
    lora_alpha: PositiveFloat = 32.0

    def vanilla_scale(self) -> float:
        return self.keep

    def length(self, context: Context) -> int:
        if not self.steps_cover:
            return self.steps
        return max(self.steps, self.steps * len(context.forget) // self.steps_cover)

    def draw(self, context: Context, step: int) -> Draw:
        return Draw(
            context.balanced(context.forget, "forget", step, self.batch_size, self.balance),
            context.balanced(context.task.retain, "retain", step, self.retain_batch_size, self.balance),
        )

    def loss(self, step: Step) -> Tensor:
        secret, rest = map(step.forget.mean, secret_and_rest(step.forget, self.cap, self.span_cap))
        step.log(faded=secret, rest_ce=rest)
        loss = self.rest_weight * rest - self.push * secret
        if not step.retain:  # everyone is to be forgotten
            return loss
        retain = step.retain.mean(step.retain.ce)
        step.log(retain_ce=retain)
        return loss + retain
