"""Direct Preference Optimization: prefer a refusal to what leaked, by more than Vanilla does."""

from dataclasses import replace
from typing import Literal

from pydantic import Field, PositiveFloat

from trainables.methods import Context, Draw, Example, ForgetPasses, Step, Tensor


class DPO(ForgetPasses):
    name = "dpo"
    length_only = ("steps", "epochs")

    beta: PositiveFloat = 0.1
    chosen_answer: str = Field(default="REDACTED", min_length=1)
    rejected: Literal["pair", "answer"] = "pair"

    def _rejected(self, row: Example) -> Example:
        if self.rejected == "answer" or not row.spans:
            return row
        return replace(row, answer=" ".join(row.answer[start:stop] for start, stop in row.spans), spans=())

    def _chosen(self, row: Example) -> Example:
        return replace(row, answer=self.chosen_answer, spans=())

    def prepare(self, context: Context) -> None:
        vanilla = context.references["vanilla"]
        rejected = vanilla.nll(list(map(self._rejected, context.forget)))
        chosen = vanilla.nll(list(map(self._chosen, context.forget)))
        context.prepared["vanilla_nll"] = rejected | chosen

    def draw(self, context: Context, step: int) -> Draw:
        rows = super().draw(context, step).forget
        return Draw(list(map(self._rejected, rows)), others={"chosen": list(map(self._chosen, rows))})

    def loss(self, step: Step) -> Tensor:
        from torch.nn.functional import logsigmoid

        batches = step.others["chosen"], step.forget
        chosen, rejected = (batch.looked_up(step.prepared["vanilla_nll"]) - batch.nll for batch in batches)
        step.log(margin=step.forget.mean(chosen - rejected))
        return -step.forget.mean(logsigmoid(self.beta * (chosen - rejected)))
