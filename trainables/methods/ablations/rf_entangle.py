"""Our reading of DRUF's RF-Entangle ablation, after arXiv 2603.26569.

First forget, with the CE on retain samples unlike the forget set held still by an augmented Lagrangian. Then
repair the retain samples like it, along directions that change neither of the other two losses.
"""

from pydantic import Field, PositiveFloat, PositiveInt

from trainables.errors import InputError
from trainables.methods import Context, Draw, Gradients, PairedPasses, Step, Tensor, Values


class RFEntangle(PairedPasses):
    name = "rf-entangle"

    mu: PositiveFloat = 10.0
    ce_cap: PositiveFloat = 10.0
    similar_share: float = Field(default=0.1, gt=0, lt=1)
    mending_steps: PositiveInt | None = None  # by default as many as the first stage has

    def prepare(self, context: Context) -> None:
        vanilla, retain = context.references["vanilla"], context.task.retain
        if len(retain) < 2:
            raise InputError("RF-Entangle splits the retain set in two, and it has only one record.")
        likeness = vanilla.pooled(retain) @ vanilla.pooled(context.forget).mean(0)
        ranked = [retain[index] for index in likeness.argsort(descending=True, stable=True).tolist()]
        count = min(max(1, round(self.similar_share * len(retain))), len(retain) - 1)
        context.prepared.update(similar=ranked[:count], unlike=ranked[count:])
        context.prepared["vanilla_nll"] = vanilla.nll(retain)

    def length(self, context: Context) -> int:
        first = super().length(context)
        return first + (self.mending_steps or first)

    def draw(self, context: Context, step: int) -> Draw:
        size = self.retain_batch_size or self.batch_size
        since = step - super().length(context)  # the second stage's step
        similar = context.cycle(context.prepared["similar"], "similar", since, size) if since >= 0 else []
        forget = context.passes(context.forget, "forget", step, self.batch_size)
        unlike = context.cycle(context.prepared["unlike"], "retain", step, size)
        return Draw(forget, unlike, {"similar": similar})

    def loss(self, step: Step) -> dict[str, Tensor]:
        unlike, similar = step.retain, step.others["similar"]
        terms = {
            "forget_ce": step.forget.mean(step.forget.ce.clamp(max=self.ce_cap)),
            "rise": unlike.mean(unlike.ce - unlike.looked_up(step.prepared["vanilla_nll"]) / unlike.lengths),
        }
        return terms | ({"similar_ce": similar.mean(similar.ce)} if similar else {})

    def combine(self, gradients: Gradients, values: Values, context: Context, step: int) -> Tensor:
        if "similar_ce" not in gradients:
            # The gradient of ν·g + (μ/2)·g² is (ν + μ·g)·∇g, and ν + μ·g is also the next ν.
            context.logged["nu"] = context.state["nu"] = context.state.get("nu", 0) + self.mu * values["rise"]
            return -gradients["forget_ce"] + context.state["nu"] * gradients["rise"]
        first = gradients["forget_ce"]
        return _without(_without(gradients["similar_ce"], first), _without(gradients["rise"], first))


def _without(vector: Tensor, direction: Tensor) -> Tensor:
    length = direction.dot(direction)
    return vector - vector.dot(direction) / length * direction if length > 0 else vector
