"""`rewrite`, our own method: train Vanilla's own weights on, until the forgotten people are like strangers.

A second adapter can be taken off again by whoever has Base. This adds none, and moves the weights that hold the data.
"""

from functools import partial
from typing import TYPE_CHECKING, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from trainables.benchmarks.facts import subjects_of
from trainables.example import examples_key
from trainables.methods import Context, Draw, Family, GradientMethod, Step, Task, Tensor
from trainables.methods.base import Schedule
from trainables.methods.levelling import off_level
from trainables.methods.strangers import common_values, strangers_answers, with_decoys, with_secrets_marked
from trainables.settings import Share

if TYPE_CHECKING:
    from trainables.models.adapters import Adapters, LoraMatrix, Trained

_WARM_UP = 5  # steps. Adam's first ones move every weight by the whole rate, which is high here.


class Rewrite(GradientMethod):
    name = "rewrite"
    version = 3

    weights: Literal["adapter", "full"] = "adapter"
    keep: Share = 1.0  # of the fine-tuning's change, to start from
    mute: Share = 0.5  # of what the retain rows gain from the fine-tuning, the most that muting may take
    push: NonNegativeFloat = 0.1
    cap: PositiveFloat = 4.0  # nats a token
    span_cap: NonNegativeFloat = 9.0  # nats a span
    stranger_weight: NonNegativeFloat = 0.3
    balance: Share = 0.25
    steps: PositiveInt = 200
    steps_cover: NonNegativeInt = 0  # forget rows. With more, there are more steps. At 0 there never are.
    batch_size: PositiveInt = 4
    retain_batch_size: PositiveInt = 28
    lr: PositiveFloat = 1e-3
    schedule: Schedule = "linear"
    lora_rank: PositiveInt = 128  # the most, where Vanilla is no plain LoRA

    @model_validator(mode="after")
    def _full_weights_are_kept(self) -> Self:
        if self.weights == "full" and self.keep != 1:
            raise ValueError("`keep` scales Vanilla's factors, so it must be 1 with `weights: full`")
        if self.train_projector and self.weights == "adapter":
            raise ValueError(
                "it adds nothing to Vanilla's factors, so `train_projector` needs `weights: full`"
            )
        return self

    def rewrites_factors(self) -> bool:
        return self.weights == "adapter"

    def extra_inputs(self, task: Task) -> list[object]:
        """Secrets, strangers and decoys follow from the people, and answers go up to `max_new_tokens`."""
        subjects = subjects_of(task)
        if subjects is None:
            return []
        rows = [with_secrets_marked(row, subjects) for row in task.probes("discovery")]
        strangers = [subjects.as_stranger(row, -1) or row for row in rows]
        decoys = with_decoys(rows, subjects, seed=0).values()
        return [examples_key(strangers), examples_key(decoys), task.max_new_tokens]

    def prepare(self, context: Context) -> None:
        forget, as_strangers, decoys, common = context.forget, {}, {}, {}
        if subjects := subjects_of(context.task):
            forget = [with_secrets_marked(row, subjects) for row in forget]
            decoys = with_decoys(forget, subjects, context.seed)
            common = {row: common_values(row, subjects) for row in forget}
            if self.stranger_weight:
                as_strangers = strangers_answers(context, forget, subjects)
        # What a stranger gets too, such as a No, says nothing of the person.
        pushed = [row for row in forget if row not in as_strangers]
        context.prepared.update(
            pushed=pushed,
            decoys=decoys,
            common=common,
            answered=list(as_strangers),
            as_strangers=as_strangers,
        )
        if self.mute and self.weights == "adapter":
            vanilla = context.references["vanilla"]
            start = partial(self._start_rewriting, family=vanilla.family)
            key = self.lora_rank, self.keep
            context.initial = vanilla.muted(pushed, context.task.retain, start, self.mute, key)

    def _start_rewriting(self, adapters: "Adapters", family: Family) -> "LoraMatrix | None":
        from trainables.models.adapters.factoring import start_rewriting

        return start_rewriting(adapters, self.layers(family), self.lora_rank, self.keep)

    def start(self, adapters: "Adapters", family: Family, seed: int) -> "Trained":
        if self.weights == "full":
            return super().start(adapters, family, seed)
        # A fine-tuning that has left the language model as it was has nothing there to rewrite.
        return self._start_rewriting(adapters, family) or super().start(adapters, family, seed)

    def lr_at(self, step: int, length: int) -> float:
        return super().lr_at(step, length) * min(1, (step + 1) / _WARM_UP)

    def length(self, context: Context) -> int:
        if not self.steps_cover:
            return self.steps
        return max(self.steps, self.steps * len(context.forget) // self.steps_cover)

    def draw(self, context: Context, step: int) -> Draw:
        prepared = context.prepared
        forget = context.balanced(prepared["pushed"], "forget", step, self.batch_size, self.balance)
        retain = context.balanced(context.task.retain, "retain", step, self.retain_batch_size, self.balance)
        answered = context.balanced(prepared["answered"], "strangers", step, self.batch_size, self.balance)
        decoys = [prepared["decoys"].get(row, row) for row in forget]
        return Draw(forget, retain, {"strangers": answered, "decoys": decoys if decoys != forget else ()})

    def loss(self, step: Step) -> Tensor:
        terms = {}
        if step.retain:
            terms["retain_ce"] = 1.0, step.retain.mean(step.retain.ce)
        if step.forget:
            decoys = step.others["decoys"] or step.forget
            common = [step.prepared["common"].get(row, {}) for row in step.forget.rows]
            distance = off_level(step.forget, decoys, common, self.cap, self.span_cap)
            terms["off_level"] = self.push, step.forget.mean(distance)
        if answered := step.others["strangers"]:
            kl = answered.kl_as(step.prepared["as_strangers"])
            terms["stranger_kl"] = self.stranger_weight, answered.mean(kl)
        step.log(**{name: term for name, (_, term) in terms.items()})
        first, *rest = (weight * term for weight, term in terms.values())
        return sum(rest, first)
