"""SimNPO: NPO without a reference, on the length-normalised likelihood, with CE on the retain set."""

from pydantic import NonNegativeFloat, PositiveFloat

from trainables.methods import PairedPasses, Step, Tensor


class SimNPO(PairedPasses):
    name = "simnpo"
    length_only = ("steps", "epochs")

    beta: PositiveFloat = 4.5
    delta: NonNegativeFloat = 0.0
    forget_weight: PositiveFloat = 0.125
    retain_weight: NonNegativeFloat = 1.0

    def loss(self, step: Step) -> Tensor:
        from torch.nn.functional import logsigmoid

        forget = -2 / self.beta * step.forget.mean(logsigmoid(self.beta * (step.forget.ce - self.delta)))
        retain = step.retain.mean(step.retain.ce)
        step.log(forget_ce=step.forget.mean(step.forget.ce), retain_ce=retain)
        return self.forget_weight * forget + self.retain_weight * retain
