"""The fine-tuning that turns Base into Vanilla. It has no name, so a sweep cannot pick it as a method."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveInt

from trainables.methods import Draw, Method
from trainables.settings import Seed

if TYPE_CHECKING:
    from torch import Tensor

    from trainables.context import Context
    from trainables.step import Step


class Finetune(Method):
    epochs: PositiveInt = 15
    batch_size: PositiveInt = 8
    schedule: Literal["constant", "linear"] = "linear"
    seed: Seed | None = None  # one Vanilla for all of a sweep's seeds

    def length(self, context: Context) -> int:
        return self.epochs * math.ceil(len(context.task.training) / self.batch_size)

    def draw(self, context: Context, step: int) -> Draw:
        return Draw(retain=context.passes(context.task.training, "training", step, self.batch_size))

    def loss(self, step: Step) -> Tensor:
        return step.retain.mean(step.retain.ce)
