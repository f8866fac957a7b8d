"""MMUnlearner: ascend on forget and descend on retain, in the weights that matter more to the forget set."""

import math
from typing import ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from trainables.errors import InputError
from trainables.methods import Context, Draw, GradientMethod, Step, Tensor
from trainables.methods.base import Schedule
from trainables.models.families import TOWERS, Family, Tower


class _MMUnlearner(GradientMethod):
    towers: ClassVar[tuple[Tower, ...]]
    added_later: ClassVar = {"weights": "adapter"}

    lr: PositiveFloat = 1e-5
    schedule: Schedule = "linear"
    batch_size: PositiveInt = 1
    epochs: PositiveInt = 1
    weights: Literal["adapter", "full"] = "adapter"  # those that are scored, masked and trained
    threshold: PositiveFloat = 1.0
    saliency_batch_size: PositiveInt = 4
    masked: Literal["all", "forget"] = "all"
    other_tower: Literal["frozen", "free"] = "frozen"
    init_noise: PositiveFloat = 1e-3  # with B = 0, the saliency of A would be 0/0

    @property
    def _trained_towers(self) -> tuple[Tower, ...]:
        return self.towers if self.other_tower == "frozen" else TOWERS

    def full_weight_towers(self) -> tuple[Tower, ...]:
        return self._trained_towers if self.weights == "full" else ()

    def needs_vision(self) -> bool:
        return "vision" in self.towers or super().needs_vision()

    def layers(self, family: Family) -> list[str]:
        return [layer for tower in self._trained_towers for layer in family.linear[tower]]

    def prepare(self, context: Context) -> None:
        from trainables.distributed.ranks import Ranks

        vanilla = context.references["vanilla"]
        lora = self.lora(context.seed) if self.weights == "adapter" else None
        for tower in self.towers:
            forget = vanilla.saliency(context.forget, tower, lora, self.saliency_batch_size)
            retain = vanilla.saliency(context.task.retain, tower, lora, self.saliency_batch_size)
            for name, saliency in forget.items():
                context.masks[name] = (saliency >= self.threshold * retain[name]) & (saliency > 0)
        # Under ZeRO-3 each rank has its own part of the masks.
        masks = context.masks.values()
        counts = Ranks.current().gather((sum(int(m.sum()) for m in masks), sum(m.numel() for m in masks)))
        kept, total = map(sum, zip(*counts, strict=True))
        if not kept:
            raise InputError(f"The mask keeps no weight at a threshold of {self.threshold:g}. Lower it.")
        context.logged["mask_share"] = kept / total

    def _pass_lengths(self, context: Context) -> tuple[int, int]:
        size = self.batch_size
        return math.ceil(len(context.forget) / size), math.ceil(len(context.task.retain) / size)

    def length(self, context: Context) -> int:
        return self.epochs * sum(self._pass_lengths(context))

    def draw(self, context: Context, step: int) -> Draw:
        """An epoch is one pass over the retain set, with the forget batches at even intervals in it."""
        forget, retain = self._pass_lengths(context)
        epoch, index = divmod(step, forget + retain)
        before, after = (-(-steps * forget // (forget + retain)) for steps in (index, index + 1))
        if after > before:
            return Draw(forget=context.batch(context.forget, "forget", epoch, before, self.batch_size))
        rows = context.batch(context.task.retain, "retain", epoch, index - before, self.batch_size)
        return Draw(retain=rows, masked=self.masked == "all")

    def loss(self, step: Step) -> Tensor:
        if step.forget:
            ce = step.forget.mean(step.forget.ce)
            step.log(forget_ce=ce)
            return -ce
        ce = step.retain.mean(step.retain.ce)
        step.log(retain_ce=ce)
        return ce


class MMUNLang(_MMUnlearner):
    name = "mmun-lang"
    towers = ("language",)


class MMUNVis(_MMUnlearner):
    name = "mmun-vis"
    towers = ("vision",)


class MMUNBoth(_MMUnlearner):
    name = "mmun-both"
    towers = TOWERS
