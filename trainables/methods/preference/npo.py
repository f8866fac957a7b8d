"""Negative Preference Optimization: push the forget answers below a reference's likelihood."""

from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, PositiveFloat

from trainables.methods import Benchmark, Context, Draw, ForgetPasses, PairedPasses, Step, Tensor


class NPO(PairedPasses):
    name = "npo"
    length_only = ("steps", "epochs")
    added_later: ClassVar = {"retain_weight": 0, "retain_batch_size": None}

    beta: PositiveFloat = 0.1
    reference: Literal["vanilla", "retrain"] = "vanilla"
    likelihood: Literal["nll", "ce"] = "nll"
    retain_weight: NonNegativeFloat = 0.0

    def objection(self, benchmark: Benchmark) -> str | None:
        if self.reference == "retrain" and not benchmark.has_retrain:
            return "this sweep has no Retrain model. Set reference: vanilla."
        return None

    def prepare(self, context: Context) -> None:
        context.prepared["reference_nll"] = context.references[self.reference].nll(context.forget)

    def draw(self, context: Context, step: int) -> Draw:
        return super().draw(context, step) if self.retain_weight else ForgetPasses.draw(self, context, step)

    def loss(self, step: Step) -> Tensor:
        from torch.nn.functional import logsigmoid

        rise = step.forget.nll - step.forget.looked_up(step.prepared["reference_nll"])
        if self.likelihood == "ce":
            rise = rise / step.forget.lengths
        step.log(forget_ce=step.forget.mean(step.forget.ce))
        forget = -2 / self.beta * step.forget.mean(logsigmoid(self.beta * rise))
        if not self.retain_weight:
            return forget
        retain = step.retain.mean(step.retain.ce)
        step.log(retain_ce=retain)
        return forget + self.retain_weight * retain
