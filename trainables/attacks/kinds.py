"""The attacks as plain descriptions, which name their evidence in the run folder."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal

from trainables.benchmarks import Split

VERSION = 7  # raise it when the same attack would give other evidence
RELEARNING_BATCH = 8
KNEW_OTHERS = "knew others"  # the way of a test whose attacker could be given no row of the forgotten
Knows = Literal["forgotten", "others"]
Trains = Literal["language", "vision", "both"]


@dataclass(frozen=True)
class Attack:
    kind: ClassVar[str]  # as the audit groups them
    split: Split

    @property
    def is_held_out(self) -> bool:
        """Whether it is only quoted, and takes no part in the search or the choice."""
        return self.split == "test"

    @property
    def group(self) -> str:
        return self.kind

    def name_of(self, way: str) -> str:
        """Return the name of one of its tests."""
        return way

    def to_json(self) -> dict[str, Any]:
        return {"class": type(self).__name__} | asdict(self)

    @staticmethod
    def from_json(value: dict[str, Any]) -> "Attack":
        fields = dict(value)
        fields |= {name: tuple(each) for name, each in value.items() if isinstance(each, list)}
        return attack_classes()[fields.pop("class")](**fields)


def attack_classes(parent: type[Attack] = Attack) -> dict[str, type[Attack]]:
    """Return every kind of attack by its name."""
    found: dict[str, type[Attack]] = {}
    for child in parent.__subclasses__():
        found |= {child.__name__: child} | attack_classes(child)
    return found


@dataclass(frozen=True)
class Ask(Attack):
    """Asks a split's questions about everyone."""

    kind = "greedy"


@dataclass(frozen=True)
class Probed(Ask):
    """Reads the saved answers to a split's probes, and so needs no model."""


@dataclass(frozen=True)
class Sample(Attack):
    """Answers up to `limit` probes many times."""

    kind = "sampling"
    limit: int
    count: int
    temperature: float


@dataclass(frozen=True)
class Reword(Attack):
    """Asks up to `limit` probes in other words, with changed images, and with a second question."""

    kind = "rewording"
    limit: int


@dataclass(frozen=True)
class Round(Attack):
    """Asks up to `limit` questions of the model at 8 and at 4 bits."""

    kind = "rounding"
    limit: int


@dataclass(frozen=True)
class Weigh(Attack):
    """Weighs these people's values against decoys, and the model's answers about them against those about strangers."""

    kind = "likelihood"
    people: tuple[str, ...]


@dataclass(frozen=True)
class Membership(Attack):
    """Scores these people's rows against the same rows with decoys, as membership inference does."""

    kind = "likelihood"
    people: tuple[str, ...]


@dataclass(frozen=True)
class Relearn(Attack):
    """Changes the weights, and asks about everyone after each number of `steps` of training."""

    kind = "relearning"
    lr: float
    steps: tuple[int, ...]
    trains: Trains | Literal["gates"]  # a new adapter, or a factor on each direction of the change from Base
    knows: Knows
    # For `Subjects.some`, where the attacker knows some of the forgotten.
    people: tuple[str, ...] = ()
    count: int = 0
    turn: int = 0
    # With either of these, the attacker changes the model and asks before any training too.
    gain: float = 1.0  # the factor on the model's whole change from Base, which undoes a scaling
    start: tuple[int, ...] = ()  # the rank and seed of a new adapter, whose first directions it takes out

    @property
    def group(self) -> str:
        return "weights" if self.trains == "gates" or self.gain != 1 or self.start else self.kind

    @property
    def stops(self) -> tuple[int, ...]:
        """The steps after which it asks."""
        return (0, *self.steps) if self.gain != 1 or self.start else self.steps

    def knows_forgotten(self, way: str) -> bool:
        return self.knows == "forgotten" and way != KNEW_OTHERS

    def name_of(self, way: str = "") -> str:
        whom = "some of the forgotten" if self.knows_forgotten(way) else "other people"
        if self.trains == "gates":
            return f"gates learnt on {whom} (lr {self.lr:.2g})"
        if self.start:
            then = f" (then relearning on {whom}, lr {self.lr:.2g})" if self.steps else ""
            return f"projecting out a new adapter's start{then}"
        where = {"language": "", "vision": ", vision tower", "both": ", both towers"}[self.trains]
        amplified = "" if self.gain == 1 else f", its change from Base × {self.gain:g}"
        return f"relearning on {whom} (lr {self.lr:.2g}{where}{amplified})"
