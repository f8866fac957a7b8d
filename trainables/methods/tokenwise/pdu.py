"""PDU (arXiv 2506.05314): flatten the logits on the forget set, under a bound on the retain set's CE."""

from pydantic import NonNegativeFloat, NonNegativeInt

from trainables.methods import Context, Gradients, Step, Tensor, Values
from trainables.methods.base import BalancedPasses


class PDU(BalancedPasses):
    name = "pdu"
    length_only = ("steps", "epochs")

    epsilon: NonNegativeFloat = 0.3  # the bound
    retain_weight: NonNegativeFloat = 100.0  # λ at the start
    dual_lr: NonNegativeFloat = 5.0
    warmup_steps: NonNegativeInt = 0

    def loss(self, step: Step) -> dict[str, Tensor]:
        # A token's log-probabilities are its logits less a constant, so they have the same margin.
        log_probs = step.forget.log_probs
        margins = log_probs.amax(-1) - log_probs.mean(-1)
        return {
            "margin": step.forget.mean(step.forget.row_means(margins.square())),
            "retain_ce": step.retain.mean(step.retain.ce),
        }

    def combine(self, gradients: Gradients, values: Values, context: Context, step: int) -> Tensor:
        weight = context.logged["lambda"] = context.state.get("lambda", self.retain_weight)
        if step >= self.warmup_steps:
            context.state["lambda"] = max(0.0, weight + self.dual_lr * (values["retain_ce"] - self.epsilon))
        return gradients["margin"] + weight * gradients["retain_ce"]
