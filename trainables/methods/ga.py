"""Gradient ascent: −CE on the forget set."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveFloat, PositiveInt

from trainables.methods import Draw, Method

if TYPE_CHECKING:
    from torch import Tensor

    from trainables.context import Context
    from trainables.step import Step


class GA(Method):
    name = "ga"

    lr: PositiveFloat = 2e-5
    schedule: Literal["constant", "linear"] = "linear"
    batch_size: PositiveInt = 1
    epochs: PositiveInt = 1
    steps: PositiveInt | None = None  # takes the place of `epochs`

    def length(self, context: Context) -> int:
        per_epoch = math.ceil(len(context.forget) / self.batch_size)
        return self.steps or self.epochs * per_epoch

    def draw(self, context: Context, step: int) -> Draw:
        return Draw(forget=context.passes(context.forget, "forget", step, self.batch_size))

    def loss(self, step: Step) -> Tensor:
        return -step.forget.mean(step.forget.ce)
