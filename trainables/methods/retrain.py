"""Retrain as a trial: in full for a benchmark that has no such reference, and cut short."""

from typing import ClassVar

from pydantic import PositiveInt

from trainables.methods import Benchmark, Context, Draw, Example, Family, Task
from trainables.methods.finetune import Supervised
from trainables.settings import Share


class RetrainTrial(Supervised):
    """Fine-tunes Base on the retain set, with the settings that made Vanilla."""

    name = "retrain"
    starts_from = "base"
    added_later: ClassVar = {"targets": "", "vision_targets": ""}

    # The last parts of the adapted layers' names, as in "q_proj v_proj". A list would be swept.
    targets: str = ""
    vision_targets: str = ""

    def layers(self, family: Family) -> list[str]:
        """Where no layer has any of the names, it is all of the language model's, as for other methods."""
        wanted = {"language": self.targets.split(), "vision": self.vision_targets.split()}
        named = [
            layer
            for tower, layers in family.linear.items()
            for layer in layers
            if layer.rpartition(".")[2] in wanted[tower]
        ]
        return named or super().layers(family)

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
