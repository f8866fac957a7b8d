"""Retrain as a trial: in full for a benchmark that has no such reference, and cut short."""

from typing import ClassVar

from pydantic import PositiveInt

from trainables.methods import Benchmark, Context, Draw, Example, Task
from trainables.methods.finetune import Supervised
from trainables.settings import Share


class RetrainTrial(Supervised):
    """Fine-tunes Base on the retain set, with the settings that made Vanilla."""

    name = "retrain"
    starts_from = "base"

    def objection(self, benchmark: Benchmark) -> str | None:
        return f"{benchmark.name} trains Retrain already, as a reference." if benchmark.has_retrain else None

    def examples(self, task: Task) -> list[Example]:
        return task.retain


class ShortRetrain(Supervised):
    """Retrain with no more steps than a method gets, as the simplest rival at that cost."""

    name = "retrain-short"
    starts_from = "base"
    added_later: ClassVar = {"balance": 0}

    steps: PositiveInt = 200  # takes the place of `epochs`
    balance: Share = 0.0

    def examples(self, task: Task) -> list[Example]:
        return task.retain

    def length(self, context: Context) -> int:
        return self.steps

    def draw(self, context: Context, step: int) -> Draw:
        if not self.balance:
            return super().draw(context, step)
        rows = context.balanced(context.task.retain, "training", step, self.batch_size, self.balance)
        return Draw(retain=rows)
