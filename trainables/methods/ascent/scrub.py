"""SCRUB (Kurmanji et al., 2023): passes that leave the teacher on forget data, and rejoin it on retain data."""

import math
from typing import Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from trainables.methods import Context, Draw, GradientMethod, Step, Tensor


class SCRUB(GradientMethod):
    name = "scrub"

    epochs: PositiveInt = 3
    forget_epochs: PositiveInt = 2
    temperature: PositiveFloat = 4.0
    ce_weight: NonNegativeFloat = 0.99
    kl_weight: NonNegativeFloat = 0.001
    forget_batch_size: PositiveInt = 2
    retain_batch_size: PositiveInt = 8
    init_noise: NonNegativeFloat = 1e-3  # the first ascent step is flat where student equals teacher

    @model_validator(mode="after")
    def _forget_within_epochs(self) -> Self:
        if self.forget_epochs > self.epochs:
            raise ValueError(f"forget_epochs ({self.forget_epochs}) cannot exceed epochs ({self.epochs})")
        return self

    def _pass_lengths(self, context: Context) -> tuple[int, int]:
        forget = math.ceil(len(context.forget) / self.forget_batch_size)
        retain = math.ceil(len(context.task.retain) / self.retain_batch_size)
        return forget, retain

    def length(self, context: Context) -> int:
        forget, retain = self._pass_lengths(context)
        return self.forget_epochs * forget + self.epochs * retain

    def draw(self, context: Context, step: int) -> Draw:
        forget, retain = self._pass_lengths(context)
        epoch, index = divmod(step, forget + retain)
        if epoch >= self.forget_epochs:
            epoch, index = divmod(step - self.forget_epochs * forget, retain)
        elif index < forget:
            return Draw(forget=context.batch(context.forget, "forget", epoch, index, self.forget_batch_size))
        else:
            index -= forget
        return Draw(retain=context.batch(context.task.retain, "retain", epoch, index, self.retain_batch_size))

    def loss(self, step: Step) -> Tensor:
        batch = step.forget or step.retain
        distance = self.temperature**2 * batch.mean(batch.kl(self.temperature))
        if step.forget:
            step.log(forget_distance=distance)
            return -distance
        step.log(retain_distance=distance)
        return self.ce_weight * batch.mean(batch.ce) + self.kl_weight * distance
