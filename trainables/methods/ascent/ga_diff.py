"""Gradient difference: −CE(forget) + CE(retain)."""

from pydantic import NonNegativeFloat

from trainables.methods import PairedPasses, Step, Tensor


class GADiff(PairedPasses):
    name = "ga-diff"
    length_only = ("steps", "epochs")

    retain_weight: NonNegativeFloat = 1.0

    def loss(self, step: Step) -> Tensor:
        forget, retain = step.forget.mean(step.forget.ce), step.retain.mean(step.retain.ce)
        step.log(forget_ce=forget, retain_ce=retain)
        return -forget + self.retain_weight * retain
