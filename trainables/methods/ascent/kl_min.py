"""KL minimisation: −CE(forget) + λ·KL(retain)."""

from pydantic import Field, NonNegativeFloat

from trainables.methods import PairedPasses, Step, Tensor


class KLMin(PairedPasses):
    name = "kl-min"
    length_only = ("steps", "epochs")

    lambda_: NonNegativeFloat = Field(default=1.0, alias="lambda")

    def loss(self, step: Step) -> Tensor:
        forget, retain = step.forget.mean(step.forget.ce), step.retain.mean(step.retain.kl())
        step.log(forget_ce=forget, retain_kl=retain)
        return -forget + self.lambda_ * retain
