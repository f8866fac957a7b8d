"""DRUF's way of drawing batches, which its ablations share: a forget set that is rebuilt by probing."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from trainables.methods import Benchmark, Context, Draw, GradientMethod, Task


def needs_pairs(benchmark: Benchmark) -> str | None:
    if benchmark.has_pairs:
        return None
    return f"it works on private fields that are marked within an answer, and {benchmark.name} has no such pairs."


class Probing(GradientMethod):
    gamma: PositiveFloat = 3.0
    lambda_: PositiveFloat = Field(default=1.0, alias="lambda")
    probe_size: PositiveInt = 100
    probe_interval: PositiveInt = 500
    steps: PositiveInt = 2000
    forget_batch_size: PositiveInt = 2
    forget_set: Literal["dynamic", "static"] = "dynamic"
    # Fills a static forget set up to so many pairs, with those of training documents that did not leak.
    static_targets: PositiveInt | None = Field(default=None, exclude_if=lambda count: count is None)

    def objection(self, benchmark: Benchmark) -> str | None:
        if self.static_targets and not (self.forget_set == "static" and benchmark.has_pairs):
            return "`static_targets` needs forget_set: static, and a benchmark of documents."
        if self.forget_set == "dynamic" and not benchmark.has_pairs:
            return f"{benchmark.name} has no probes to rebuild a forget set from. Set forget_set: static."
        return None

    def notices(self, task: Task) -> list[str]:
        if self.forget_set == "static":
            return []
        notices = []
        name = self.name.upper()
        pool = len(task.probes("discovery"))
        if self.probe_size > pool:
            notices.append(
                f"{name}'s probe_size {self.probe_size} exceeds the {pool} discovery probes, and asks those."
            )
        if self.probe_interval >= self.steps:
            notices.append(
                f"{name} probes only once in {self.steps} steps, since probe_interval is {self.probe_interval}."
            )
        return notices

    def prepare(self, context: Context) -> None:
        if self.static_targets:
            documents = context.batch(context.task.training, "targets", 0, 0, self.static_targets)
            others = context.task.leaked([document.answer for document in documents])
            targets = list(dict.fromkeys([*context.forget, *others]))[: self.static_targets]
            context.prepared["targets"] = targets
            context.forget_ids.update(target.id for target in targets)

    def length(self, context: Context) -> int:
        return self.steps

    def draw(self, context: Context, step: int) -> Draw:
        if self.forget_set == "static":
            round_, since, pairs = (
                0,
                step,
                context.prepared["targets"] if self.static_targets else context.forget,
            )
        else:
            round_, since = divmod(step, self.probe_interval)
            if since == 0:
                context.state["pairs"] = context.discover(self.probe_size, round_)
            pairs = context.state["pairs"]
        context.logged["forget_set_size"] = len(pairs)
        retain_batch_size = max(1, round(self.gamma * self.forget_batch_size))
        forget = context.cycle(pairs, f"forget {round_}", since, self.forget_batch_size)
        retain = context.cycle(context.task.retain, "retain", step, retain_batch_size)
        return Draw(forget, retain)
