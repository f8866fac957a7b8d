"""Gradient ascent: −CE on the forget set."""

from trainables.methods import ForgetPasses, Step, Tensor


class GA(ForgetPasses):
    name = "ga"
    length_only = ("steps", "epochs")

    def loss(self, step: Step) -> Tensor:
        return -step.forget.mean(step.forget.ce)
