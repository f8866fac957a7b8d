"""A method is one file here: typed parameters, the examples of each step, and a loss.

Importing a method must not import torch, so that a spec can be checked in a moment.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from trainables.registry import named
from trainables.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from trainables.benchmarks import Task
    from trainables.context import Context
    from trainables.example import Example
    from trainables.step import Step


@dataclass(frozen=True)
class Draw:
    """The global batches of one step."""

    forget: Sequence[Example] = ()
    retain: Sequence[Example] = ()


class Method(Settings):
    name: ClassVar[str]
    # Part of every trial's id. Raise it when the same parameters would give another result.
    version: ClassVar[int] = 1

    lr: PositiveFloat = 1e-4
    schedule: Literal["constant", "linear"] = "constant"
    clip: NonNegativeFloat = 1.0
    weight_decay: NonNegativeFloat = 0.0
    lora_rank: PositiveInt = 16
    lora_alpha: PositiveFloat = 16.0
    lora_dropout: float = Field(default=0.0, ge=0, lt=1)
    init_noise: NonNegativeFloat = 0.0

    def notices(self, task: Task) -> list[str]:
        """What the user should know before these settings run on this data."""
        return []

    def length(self, context: Context) -> int:
        """The number of steps."""
        raise NotImplementedError

    def draw(self, context: Context, step: int) -> Draw:
        """The examples of a step. What must last between steps goes into `context.state`."""
        raise NotImplementedError

    def loss(self, step: Step) -> Tensor:
        raise NotImplementedError

    def lr_at(self, step: int, length: int) -> float:
        return self.lr * (1 - step / length if self.schedule == "linear" else 1)


def methods() -> dict[str, type[Method]]:
    return named(Method, __name__)
