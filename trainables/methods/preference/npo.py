"""Negative Preference Optimization: push the forget answers below a reference's likelihood."""

from typing import Literal

from pydantic import PositiveFloat

from trainables.methods import Benchmark, Context, ForgetPasses, Step, Tensor


class NPO(ForgetPasses):
    name = "npo"
    length_only = ("steps", "epochs")

    beta: PositiveFloat = 0.1
    reference: Literal["vanilla", "retrain"] = "vanilla"
    likelihood: Literal["nll", "ce"] = "nll"

    def objection(self, benchmark: Benchmark) -> str | None:
        if self.reference == "retrain" and not benchmark.has_retrain:
            return "this sweep has no Retrain model. Set reference: vanilla."
        return None

    def prepare(self, context: Context) -> None:
        context.prepared["reference_nll"] = context.references[self.reference].nll(context.forget)

    def loss(self, step: Step) -> Tensor:
        from torch.nn.functional import logsigmoid

        rise = step.forget.nll - step.forget.looked_up(step.prepared["reference_nll"])
        if self.likelihood == "ce":
            rise = rise / step.forget.lengths
        step.log(forget_ce=step.forget.mean(step.forget.ce))
        return -2 / self.beta * step.forget.mean(logsigmoid(self.beta * rise))
