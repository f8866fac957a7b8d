"""Gradient ascent: −CE on the forget set."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainables.methods import ForgetPasses

if TYPE_CHECKING:
    from torch import Tensor

    from trainables.training.step import Step


class GA(ForgetPasses):
    name = "ga"
    length_only = ("steps", "epochs")

    def loss(self, step: Step) -> Tensor:
        return -step.forget.mean(step.forget.ce)
