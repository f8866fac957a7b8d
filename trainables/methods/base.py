"""A method is one file here: typed parameters, the examples of each step, and a loss.

Importing a method must not import torch, so that a spec can be checked in a moment.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from trainables.benchmarks import Benchmark, Task
from trainables.errors import InputError
from trainables.example import Example
from trainables.keys import file_key, key_of
from trainables.methods.types import Context, Gradients, Step, Tensor, Values
from trainables.models.families import Family, Tower
from trainables.models.lora import Lora
from trainables.registry import named
from trainables.settings import Settings, Share

if TYPE_CHECKING:
    from trainables.models.adapters import Adapters, Trained

Schedule = Literal["constant", "linear", "cosine"]


@dataclass(frozen=True)
class Draw:
    """The global batches of one step."""

    forget: Sequence[Example] = ()
    retain: Sequence[Example] = ()
    others: Mapping[str, Sequence[Example]] = field(default_factory=dict)
    masked: bool = True  # whether `context.masks` hold for this step

    @property
    def batches(self) -> list[Sequence[Example]]:
        return [self.forget, self.retain, *self.others.values()]


class Method(Settings):
    name: ClassVar[str]
    # Part of every trial's id. Raise it when the same parameters would give another result.
    version: ClassVar[int] = 1
    # Parameters that it gained later, each with the value that it had in effect before. That value stays out of ids.
    added_later: ClassVar[Mapping[str, object]] = {}
    files: ClassVar[tuple[str, ...]] = ()  # the parameters that name a file
    starts_from: ClassVar[Literal["vanilla", "base"]] = "vanilla"
    needs_base: ClassVar[bool] = False  # whether it reads Base, the model under Vanilla's adapter
    needs_mlps: ClassVar[tuple[Tower, ...]] = ()  # the towers whose `Family.mlp_outputs` it reads

    def __hash__(self) -> int:
        return hash(self.model_dump_json())  # pydantic's own fails on a parameter that holds a list

    def objection(self, benchmark: Benchmark) -> str | None:
        """Return the reason why these settings cannot run on this benchmark, or None if they can."""
        return None

    def notices(self, task: Task) -> list[str]:
        """Return warnings for the user to read before these settings run on this data."""
        return []

    def full_weight_towers(self) -> tuple[Tower, ...]:
        """Return the towers in which it trains full weights and no adapter."""
        return ()

    def needs_vision(self) -> bool:
        """Say whether it changes the vision side, which a language model lacks."""
        return "vision" in self.needs_mlps

    def vanilla_scale(self) -> float:
        """Return the factor on Vanilla's change to Base beneath the new adapter. Any but 1 needs Base."""
        return 1

    def rewrites_factors(self) -> bool:
        """Say whether it trains the factors of Vanilla's own change from Base, and so needs Base."""
        return False

    def parameters(self) -> dict[str, Any]:
        """Return the values to show: those of `resolved`, and any that it leaves out although a spec gives them."""
        given = (name for name in self.model_fields_set if type(self).model_fields[name].exclude_if)
        return self.resolved() | {name: getattr(self, name) for name in sorted(given)}

    def identity(self) -> dict[str, Any]:
        """Return the parameters for the trial's id, with a hash of each file in place of its path."""
        as_before = self.added_later.items()
        params = {name: value for name, value in self.resolved().items() if (name, value) not in as_before}
        return params | {name: file_key(Path(params[name])) for name in self.files if params[name]}

    def extra_inputs(self, task: Task) -> list[object]:
        """Return JSON values for what the method reads of the task besides its training, retain and forget sets.

        They go into the trial's id, so that a finished trial is not reused once they have changed.
        """
        return []


class PruningMethod(Method):
    def neurons(self, context: Context) -> dict[str, list[int]]:
        """Return the neurons to hold at 0, under the names in `Family.mlp_outputs`, whose inputs they are.

        For a linear layer's outputs, add `families.OUTPUTS` to its name.
        """
        raise NotImplementedError


class GradientMethod(Method):
    """Trains a new LoRA adapter, or the full weights of the same layers."""

    forced_micro_batch_size: ClassVar[int | None] = None  # overrides the spec's micro_batch_size
    # The parameters that set only the number of steps; the first that is not None counts. It is not inherited.
    length_only: ClassVar[tuple[str, ...]] = ()

    lr: PositiveFloat = 1e-4
    schedule: Schedule = "constant"
    clip: NonNegativeFloat = 1.0
    weight_decay: NonNegativeFloat = 0.0
    lora_rank: PositiveInt = 16
    lora_alpha: PositiveFloat = 16.0
    lora_dropout: float = Field(default=0.0, ge=0, lt=1)
    init_noise: NonNegativeFloat = 0.0
    # At their defaults these are no part of the resolved parameters, and so of no id.
    weights: Literal["adapter", "full"] = Field(default="adapter", exclude_if=lambda kind: kind == "adapter")
    warmup_ratio: float = Field(default=0.0, ge=0, lt=1, exclude_if=lambda ratio: not ratio)
    train_projector: bool = Field(default=False, exclude_if=lambda trains: not trains)

    def full_weight_towers(self) -> tuple[Tower, ...]:
        return ("language",) if self.weights == "full" else ()

    def needs_vision(self) -> bool:
        return self.train_projector or super().needs_vision()

    def prepare(self, context: Context) -> None:
        """Measure the references, and fill `context.prepared`, `context.masks` and `context.initial`."""

    def layers(self, family: Family) -> list[str]:
        """Return the linear layers that get the adapter."""
        return family.linear["language"]

    def start(self, adapters: "Adapters", family: Family, seed: int) -> "Trained":
        """Put the change that trains on the model, and return it."""
        lora = None if self.full_weight_towers() else self.lora(seed)
        projector = family.projector_layers if self.train_projector else []
        if self.train_projector and not projector:
            raise InputError("train_projector: this model has no linear layer after its vision tower.")
        return adapters.start(self.layers(family), lora, self.vanilla_scale(), projector)

    def adds_an_adapter(self) -> bool:
        """Say whether it puts a new adapter on Vanilla, whose start an attacker can draw again from the seed."""
        is_usual = type(self).start is GradientMethod.start
        return is_usual and self.starts_from == "vanilla" and not self.full_weight_towers()

    def length(self, context: Context) -> int:
        """Return the number of steps."""
        raise NotImplementedError

    def draw(self, context: Context, step: int) -> Draw:
        """Return the examples of a step. What must last between steps goes into `context.state`."""
        raise NotImplementedError

    def loss(self, step: Step) -> Tensor | Mapping[str, Tensor]:
        """Return the loss, or named terms whose gradients `combine` gets."""
        raise NotImplementedError

    def combine(self, gradients: Gradients, values: Values, context: Context, step: int) -> Tensor:
        """Return the step's gradient, given each term's flat gradient and value over the global batch."""
        raise NotImplementedError

    def combines_gradients(self) -> bool:
        return type(self).combine is not GradientMethod.combine

    def stops(self, context: Context, step: int, values: Values) -> bool:
        """Return whether to end early, after a step with these logged values."""
        return False

    def run_key_and_length(self) -> tuple[str, int] | None:
        """Return a key shared by the settings that are one run stopped at different steps, and this one's length."""
        names = (
            vars(type(self)).get("length_only", ())
            if self.schedule == "constant" and not self.warmup_ratio
            else ()
        )
        used = next((name for name in names if getattr(self, name) is not None), None)
        if used is None:
            return None
        return key_of(self.name, used, self.identity() | dict.fromkeys(names)), getattr(self, used)

    def lora(self, seed: int) -> Lora:
        return Lora(self.lora_rank, self.lora_alpha, self.lora_dropout, self.init_noise, seed)

    def lr_at(self, step: int, length: int) -> float:
        warmup = math.ceil(self.warmup_ratio * length)
        if step < warmup:  # from 0, as in transformers
            return self.lr * step / warmup
        done = (step - warmup) / (length - warmup)
        shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.lr * shares[self.schedule]


class ForgetPasses(GradientMethod):
    """Walks the forget set, with IDUnlearn-Bench's defaults."""

    lr: PositiveFloat = 2e-5
    schedule: Schedule = "linear"
    batch_size: PositiveInt = 1
    epochs: PositiveInt = 1
    steps: PositiveInt | None = None  # takes the place of `epochs`

    def length(self, context: Context) -> int:
        per_epoch = math.ceil(len(context.forget) / self.batch_size)
        return self.steps or self.epochs * per_epoch

    def draw(self, context: Context, step: int) -> Draw:
        return Draw(forget=context.passes(context.forget, "forget", step, self.batch_size))


class PairedPasses(ForgetPasses):
    """Walks the forget set, with a batch of the retain set beside each of its batches."""

    retain_batch_size: PositiveInt | None = None  # by default `batch_size`

    def draw(self, context: Context, step: int) -> Draw:
        retain = context.cycle(context.task.retain, "retain", step, self.retain_batch_size or self.batch_size)
        return Draw(super().draw(context, step).forget, retain)


class BalancedPasses(PairedPasses):
    """With a `balance` above 0, draws the rows that share an answer less often: see `Context.balanced`."""

    added_later: ClassVar[Mapping[str, object]] = {"balance": 0}

    balance: Share = 0.0

    def draw(self, context: Context, step: int) -> Draw:
        if not self.balance:
            return super().draw(context, step)
        retain_size = self.retain_batch_size or self.batch_size
        return Draw(
            context.balanced(context.forget, "forget", step, self.batch_size, self.balance),
            context.balanced(context.task.retain, "retain", step, retain_size, self.balance),
        )


def methods() -> dict[str, type[Method]]:
    return named(Method, __package__)
