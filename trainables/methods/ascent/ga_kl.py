"""GA+KL: −CE + w·KL, both on the forget samples. It has no retain set."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import NonNegativeFloat

from trainables.methods import ForgetPasses

if TYPE_CHECKING:
    from torch import Tensor

    from trainables.training.step import Step


class GAKL(ForgetPasses):
    name = "ga-kl"
    length_only = ("steps", "epochs")

    kl_weight: NonNegativeFloat = 1.0

    def loss(self, step: Step) -> Tensor:
        ce, kl = step.forget.mean(step.forget.ce), step.forget.mean(step.forget.kl())
        step.log(forget_ce=ce, forget_kl=kl)
        return -ce + self.kl_weight * kl
