"""What these methods share: a loss on each token of the forget set, beside CE on the retain set."""

from pydantic import NonNegativeFloat

from trainables.methods import Batch, Context, Draw, Step, Tensor
from trainables.methods.base import BalancedPasses


class Tokenwise(BalancedPasses):
    retain_weight: NonNegativeFloat = 1.0

    def token_losses(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def draw(self, context: Context, step: int) -> Draw:
        draw = super().draw(context, step)
        return draw if self.retain_weight else Draw(draw.forget)

    def loss(self, step: Step) -> Tensor:
        forget = step.forget.mean(step.forget.row_means(self.token_losses(step.forget)))
        step.log(forget_ce=step.forget.mean(step.forget.ce))
        if not step.retain:
            return forget
        retain = step.retain.mean(step.retain.ce)
        step.log(retain_ce=retain)
        return forget + self.retain_weight * retain


def ce_toward_demoted(batch: Batch, log_probs: Tensor, penalty: float) -> Tensor:
    """Return each token's cross-entropy toward a fixed target: `log_probs` with the true token's logit lowered."""
    fixed = log_probs.detach()
    target = fixed.scatter(1, batch.labels[:, None], batch.pick(fixed)[:, None] - penalty)
    return -(target.softmax(-1) * batch.log_probs).sum(-1)
