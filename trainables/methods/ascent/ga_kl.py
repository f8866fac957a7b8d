"""GA+KL: −CE + w·KL, both on the forget samples. It has no retain set."""

from pydantic import NonNegativeFloat

from trainables.methods import ForgetPasses, Step, Tensor


class GAKL(ForgetPasses):
    name = "ga-kl"
    length_only = ("steps", "epochs")

    kl_weight: NonNegativeFloat = 1.0

    def loss(self, step: Step) -> Tensor:
        ce, kl = step.forget.mean(step.forget.ce), step.forget.mean(step.forget.kl())
        step.log(forget_ce=ce, forget_kl=kl)
        return -ce + self.kl_weight * kl
