"""DRUF (arXiv 2608.12911): L = KL(retain) − λ·mean(Ka·Kb) over the pairs that the student leaks now."""

from pydantic import NonNegativeFloat, PositiveFloat

from trainables.methods import Benchmark, Context, Draw, Step, Tensor
from trainables.methods.probing import Probing, needs_pairs


class DRUF(Probing):
    name = "druf"
    length_only = ("steps",)

    retain_branch: bool = True
    kl_cap: PositiveFloat | None = None  # the loss is unbounded below without it
    init_noise: NonNegativeFloat = 1e-3  # K and its gradient are both 0 where student equals teacher

    def objection(self, benchmark: Benchmark) -> str | None:
        return needs_pairs(benchmark)

    def draw(self, context: Context, step: int) -> Draw:
        draw = super().draw(context, step)
        return draw if self.retain_branch else Draw(draw.forget)

    def couple(self, ka: Tensor, kb: Tensor) -> Tensor:
        return ka * kb

    def loss(self, step: Step) -> Tensor:
        terms = []
        if step.retain:
            terms.append(step.retain.mean(step.retain.kl()))
            step.log(retain_kl=terms[0])
        if step.forget:
            shifts = step.forget.span_kl()
            step.log(ka=step.forget.mean(shifts[:, 0]), kb=step.forget.mean(shifts[:, 1]))
            ka, kb = (shifts if self.kl_cap is None else shifts.clamp(max=self.kl_cap)).unbind(1)
            terms.append(-self.lambda_ * step.forget.mean(self.couple(ka, kb)))
        return sum(terms[1:], terms[0])


class LEGO(DRUF):
    """Our reading of the paper's LEGO ablation: each value is suppressed separately."""

    name = "lego"
    length_only = ("steps",)

    def couple(self, ka: Tensor, kb: Tensor) -> Tensor:
        return ka + kb
