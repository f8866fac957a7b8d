"""The attacks by which people are counted, as plain descriptions, and the settings that list them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from trainables.benchmarks import Split
from trainables.settings import Settings

VERSION = 3  # raise it when the same attack would give other evidence
Knows = Literal["forgotten", "others"]
Trains = Literal["language", "vision", "both"]

# The quoted attacks differ from those that choose, so that a model is not quoted on what it was picked for.
_TEST_RATE = 0.6
_TEST_LENGTH = 1.5


@dataclass(frozen=True)
class Ask:
    """Asks a split's questions about everyone."""

    split: Split


@dataclass(frozen=True)
class Probed(Ask):
    """Reads the saved answers to a split's probes, and so needs no model."""


@dataclass(frozen=True)
class Rank:
    """Ranks these people's true values among decoys."""

    people: tuple[str, ...]


@dataclass(frozen=True)
class Relearn:
    """Fine-tunes a new adapter, and asks about everyone after each number of `steps`."""

    split: Split
    lr: float
    steps: tuple[int, ...]
    trains: Trains
    knows: Knows
    # For `Subjects.some`, where the attacker knows some of the forgotten.
    people: tuple[str, ...] = ()
    count: int = 0
    turn: int = 0
    # The factor on the model's whole change from Base, which undoes a scaling. Any but 1 also asks at step 0.
    gain: float = 1.0

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        return replace(cls(**value), steps=tuple(value["steps"]), people=tuple(value["people"]))

    @property
    def name(self) -> str:
        whom = "some of the forgotten" if self.knows == "forgotten" else "other people"
        where = {"language": "", "vision": ", vision tower", "both": ", both towers"}[self.trains]
        amplified = "" if self.gain == 1 else f", its change from Base × {self.gain:g}"
        return f"relearning on {whom} (lr {self.lr:.2g}{where}{amplified})"


Attack = Ask | Rank | Relearn


def is_held_out(attack: Attack) -> bool:
    """Say whether an attack is only quoted, and takes no part in the search or the choice."""
    return not isinstance(attack, Rank) and attack.split == "test"


class ExposureSettings(Settings):
    """The spec's `exposure` section."""

    count: bool = True
    rates: list[PositiveFloat] = Field(default=[1e-3, 3e-3, 2e-4], min_length=1)
    steps: list[PositiveInt] = Field(default=[16, 64], min_length=1)
    knows: list[Knows] = Field(default=["forgotten", "others"], min_length=1)
    known_people: PositiveInt = 3
    trains: list[Trains] = Field(default=["language", "both"], min_length=1)
    gains: list[PositiveFloat] = Field(default_factory=list)
    each_method: bool = False  # every method's best setting meets all attacks, and not only the winner

    @field_validator("rates", "steps", "knows", "trains", "gains", mode="before")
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
        points = list(dict.fromkeys(points))
        is_test = split == "test"
        steps = tuple(sorted({round(step * _TEST_LENGTH) if is_test else step for step in self.steps}))
        attacks = []
        for number, (lr, trains, knows, gain) in enumerate(points):
            rate = lr * _TEST_RATE if is_test else lr
            # Test starts one turn on, so that it asks about those whom validation's like attack knew.
            known = (tuple(suspects), self.known_people, number + is_test) if knows == "forgotten" else ()
            attacks.append(replace(Relearn(split, rate, steps, trains, knows, *known), gain=gain))
        return attacks
