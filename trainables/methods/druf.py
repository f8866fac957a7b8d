"""DRUF (arXiv 2608.12911): L = KL(retain) − λ·mean(Ka·Kb) over the pairs that the student leaks now."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from trainables.methods import Draw, GradientMethod

if TYPE_CHECKING:
    from torch import Tensor

    from trainables.benchmarks import Benchmark, Task
    from trainables.context import Context
    from trainables.step import Step


class DRUF(GradientMethod):
    name = "druf"

    gamma: PositiveFloat = 3.0
    lambda_: PositiveFloat = Field(default=1.0, alias="lambda")
    probe_size: PositiveInt = 100
    probe_interval: PositiveInt = 500
    steps: PositiveInt = 2000
    forget_batch_size: PositiveInt = 2
    kl_cap: PositiveFloat | None = None  # the loss is unbounded below without it
    init_noise: NonNegativeFloat = 1e-3  # K and its gradient are both 0 where student equals teacher

    def objection(self, benchmark: Benchmark) -> str | None:
        if benchmark.has_pairs:
            return None
        return f"it forgets pairs of fields that leak in one answer, and {benchmark.name} has no such pairs."

    def notices(self, task: Task) -> list[str]:
        notices = []
        if self.probe_size > (pool := len(task.probes("discovery"))):
            notices.append(
                f"DRUF's probe_size {self.probe_size} exceeds the {pool} discovery probes, and asks those."
            )
        if self.probe_interval >= self.steps:
            notices.append(
                f"DRUF probes only once in {self.steps} steps, since probe_interval is {self.probe_interval}."
            )
        return notices

    def length(self, context: Context) -> int:
        return self.steps

    def draw(self, context: Context, step: int) -> Draw:
        round_, since = divmod(step, self.probe_interval)
        if since == 0:
            context.state["pairs"] = context.discover(self.probe_size, round_)
        pairs = context.state["pairs"]
        context.logged["forget_set_size"] = len(pairs)
        retain_batch_size = max(1, round(self.gamma * self.forget_batch_size))
        return Draw(
            forget=context.cycle(pairs, f"forget {round_}", since, self.forget_batch_size),
            retain=context.cycle(context.task.retain, "retain", step, retain_batch_size),
        )

    def loss(self, step: Step) -> Tensor:
        retain = step.retain.mean(step.retain.kl())
        step.log(retain_kl=retain)
        if not step.forget:
            return retain
        shifts = step.forget.span_kl()
        step.log(ka=step.forget.mean(shifts[:, 0]), kb=step.forget.mean(shifts[:, 1]))
        ka, kb = (shifts if self.kl_cap is None else shifts.clamp(max=self.kl_cap)).unbind(1)
        return retain - self.lambda_ * step.forget.mean(ka * kb)
