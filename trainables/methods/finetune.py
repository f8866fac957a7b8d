"""The fine-tunings that turn Base into Vanilla and Retrain. They have no name, so a sweep cannot pick them."""

import math
from statistics import fmean

from pydantic import NonNegativeFloat, PositiveInt

from trainables.methods import Context, Draw, Example, GradientMethod, Step, Task, Tensor, Values
from trainables.methods.base import Schedule
from trainables.settings import Seed


class Supervised(GradientMethod):
    epochs: PositiveInt = 15
    batch_size: PositiveInt = 8
    schedule: Schedule = "linear"
    patience: PositiveInt | None = None  # epochs without a fall in the training loss; none never stops early
    min_delta: NonNegativeFloat = 1e-4
    min_epochs: PositiveInt = 3

    def examples(self, task: Task) -> list[Example]:
        return task.training

    def _epoch_length(self, context: Context) -> int:
        return math.ceil(len(self.examples(context.task)) / self.batch_size)

    def length(self, context: Context) -> int:
        return self.epochs * self._epoch_length(context)

    def draw(self, context: Context, step: int) -> Draw:
        return Draw(retain=context.passes(self.examples(context.task), "training", step, self.batch_size))

    def loss(self, step: Step) -> Tensor | dict[str, Tensor]:
        return step.retain.mean(step.retain.ce)

    def stops(self, context: Context, step: int, values: Values) -> bool:
        if self.patience is None:
            return False
        state = context.state
        state.setdefault("losses", []).append(values["loss"])
        epochs, within = divmod(step + 1, self._epoch_length(context))
        if within:
            return False
        loss = fmean(state.pop("losses"))
        if loss < state.get("best", math.inf) - self.min_delta:
            state.update(best=loss, best_epoch=epochs)
        return epochs >= self.min_epochs and epochs - state["best_epoch"] >= self.patience


class Finetune(Supervised):
    seed: Seed | None = None  # one Vanilla for all of a sweep's seeds


class Retrain(Finetune):
    def examples(self, task: Task) -> list[Example]:
        return task.retain
