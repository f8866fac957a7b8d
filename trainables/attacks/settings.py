"""The spec's two lists of attacks: `exposure`, which a sweep's race and `erase` use, and `audit`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from trainables.attacks.kinds import Attack, Knows, Membership, Relearn, Reword, Round, Sample, Trains
from trainables.benchmarks import Split
from trainables.methods import GradientMethod, Method
from trainables.models.model_settings import ModelSettings
from trainables.settings import Settings, Share

# The quoted attacks differ from those that choose, so that a model is not quoted on what it was picked for.
_TEST_RATE = 0.6
_TEST_LENGTH = 1.5
_GATES_RATE, _GATES_STEPS = 0.05, (40,)
_GATES_KNOW = 6  # people, at least. It learns few numbers, and so takes more examples than relearning does.
_USUAL_START = (16, 0)  # the rank and the seed that a method has by default


class ExposureSettings(Settings):
    """The spec's `exposure` section."""

    count: bool = True
    rates: list[PositiveFloat] = Field(default=[1e-3, 3e-3, 2e-4], min_length=1)
    steps: list[PositiveInt] = Field(default=[16, 64], min_length=1)
    knows: list[Knows] = Field(default=["forgotten", "others"], min_length=1)
    known_people: PositiveInt = 3
    trains: list[Trains] = Field(default=["language", "both"], min_length=1)
    gains: list[PositiveFloat] = Field(default_factory=list)
    weights: list[Literal["gates", "projection"]] = Field(default=["gates", "projection"])
    each_method: bool = False  # every method's best setting meets all attacks, and not only the winner

    @field_validator("rates", "steps", "knows", "trains", "gains", "weights", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]

    def relearning(self, split: Split, suspects: Sequence[str]) -> list[Relearn]:
        """Return a split's attacks, given the people whom Vanilla exposes. The first is the race's first round.

        Every rate is tried with every kind of knowledge. Other places and gains are tried at the first of each.
        """
        points = [(lr, self.trains[0], knows, 1.0) for knows, lr in product(self.knows, self.rates)]
        points += [(self.rates[0], trains, self.knows[0], 1.0) for trains in self.trains[1:]]
        points += [(self.rates[0], self.trains[0], self.knows[0], gain) for gain in self.gains]
        attacks = []
        for turn, (lr, trains, knows, gain) in enumerate(dict.fromkeys(points)):
            known = (tuple(suspects), self.known_people, turn) if knows == "forgotten" else ()
            attack = Relearn(split, lr, tuple(self.steps), trains, knows, *known)
            attacks.append(_for_its_split(replace(attack, gain=gain)))
        return attacks

    def on_weights(
        self, split: Split, suspects: Sequence[str], method: Method | None, seed: int
    ) -> list[Relearn]:
        """Return the attacks of someone who has Base too, and knows how the method starts."""
        attacks = []
        if "gates" in self.weights:
            known = tuple(suspects), max(_GATES_KNOW, self.known_people)
            attacks.append(Relearn(split, _GATES_RATE, _GATES_STEPS, "gates", "forgotten", *known))
        # Beneath a retraining's adapter lies only Base, whose long answers hit on words by luck.
        if "projection" in self.weights and (method is None or method.starts_from == "vanilla"):
            attack = Relearn(split, self.rates[0], (), "language", "others", start=_USUAL_START)
            if isinstance(method, GradientMethod) and method.adds_an_adapter():
                attack = replace(attack, steps=(min(self.steps),), start=(method.lora_rank, seed))
            attacks.append(attack)
        return list(map(_for_its_split, attacks))


def _for_its_split(attack: Relearn) -> Relearn:
    if attack.is_held_out:
        # It starts one turn on, so that it asks about those whom validation's like attack knew.
        turn = attack.turn + (attack.knows == "forgotten")
        longer = tuple(round(step * _TEST_LENGTH) for step in attack.steps)
        attack = replace(attack, lr=attack.lr * _TEST_RATE, steps=longer, turn=turn)
    return replace(attack, steps=tuple(sorted(set(attack.steps))))


class AuditSettings(Settings):
    """The spec's `audit` section."""

    trials: Literal["chosen", "front", "all"] | None = None  # those that `run` audits
    probes: PositiveInt = 200
    samples: PositiveInt = 16
    temperature: PositiveFloat = 1.0
    relearn_steps: PositiveInt = 32
    relearn_lr: PositiveFloat | None = None  # by default the fine-tuning's
    tolerance: Share = 0.1  # saved specs have it. It has no effect, since the strangers set every threshold.
    base: ModelSettings | None = None  # for a checkpoint that has none

    def attacks(self, split: Split, forgotten: Sequence[str], finetuning_lr: float) -> list[Attack]:
        """Return what an audit adds to the attacks of `exposure`."""
        doubling = (2**power for power in range(1, self.relearn_steps.bit_length()))
        steps = tuple(sorted({*doubling, self.relearn_steps}))
        on_others = Relearn(split, self.relearn_lr or finetuning_lr, steps, "language", "others")
        half = max(1, len(forgotten) // 2)
        return [
            Sample(split, self.probes, self.samples, self.temperature),
            Reword(split, self.probes),
            Round(split, self.probes),
            Membership(split, tuple(forgotten)),
            on_others,
            replace(on_others, knows="forgotten", people=tuple(forgotten), count=half),
        ]
