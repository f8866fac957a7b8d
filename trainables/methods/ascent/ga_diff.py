"""Gradient difference: −CE(forget) + CE(retain)."""

from typing import ClassVar, Self

from pydantic import NonNegativeFloat, model_validator

from trainables.methods import Step, Tensor
from trainables.methods.ascent.base import AscentWithRetain
from trainables.methods.base import BalancedPasses


class GADiff(AscentWithRetain, BalancedPasses):
    name = "ga-diff"
    length_only = ("steps", "epochs")
    added_later: ClassVar = {"passes": "joint", "balance": 0}

    retain_weight: NonNegativeFloat = 1.0

    @model_validator(mode="after")
    def _check_balance(self) -> Self:
        if self.balance and self.passes == "separate":
            raise ValueError("`balance` needs joint passes")
        return self

    def retain_loss(self, step: Step) -> Tensor:
        ce = step.retain.mean(step.retain.ce)
        step.log(retain_ce=ce)
        return self.retain_weight * ce
