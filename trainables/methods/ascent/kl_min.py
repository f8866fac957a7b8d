"""KL minimisation: −CE(forget) + λ·KL(retain)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field, NonNegativeFloat

from trainables.methods import PairedPasses

if TYPE_CHECKING:
    from torch import Tensor

    from trainables.training.step import Step


class KLMin(PairedPasses):
    name = "kl-min"
    length_only = ("steps", "epochs")

    lambda_: NonNegativeFloat = Field(default=1.0, alias="lambda")

    def loss(self, step: Step) -> Tensor:
        forget, retain = step.forget.mean(step.forget.ce), step.retain.mean(step.retain.kl())
        step.log(forget_ce=forget, retain_kl=retain)
        return -forget + self.lambda_ * retain
