"""A benchmark turns a data set into training examples, probes and scores. It needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from trainables.benchmarks.secrets import Secrets
from trainables.errors import InputError
from trainables.example import Example
from trainables.registry import named
from trainables.settings import Seed, Settings

Split = Literal["discovery", "validation", "test"]
Metrics = dict[str, float | None]
Tally = dict[str, tuple[float, float]]  # a weighted mean in parts: by person, the weighted sum and the weight
Answer = Callable[[Sequence[Example]], list[str]]
Outputs = Callable[[Split], list[str] | None]  # a model's saved answers to a split, if it has given them


def tally(values: Iterable[tuple[str, float, float]]) -> Tally:
    """From each probe's person, value and weight. People become numbers, in the order of their labels."""
    parts: Tally = {}
    for person, value, weight in values:
        total, whole = parts.get(person, (0.0, 0.0))
        parts[person] = total + weight * value, whole + weight
    return {f"{number:06}": parts[person] for number, person in enumerate(sorted(parts))}


def _excess(own: float, floor: float) -> float:
    """Equal scores from different counts can round apart, which must not decide a tie at no leak."""
    return own - floor if own - floor > 1e-12 else 0.0


def against_references(
    metrics: Metrics,
    floor: Mapping[str, float | None],
    vanilla: Metrics,
    leaks: Iterable[str],
    utilities: Iterable[str],
) -> tuple[float | None, float | None]:
    """The largest excess of the `leaks` over the floor, and the lowest of the `utilities` as a share of Vanilla's."""
    pairs = [(metrics.get(name), floor.get(name)) for name in leaks]
    excesses = [_excess(own, other) for own, other in pairs if own is not None and other is not None]
    pairs = [(metrics.get(name), vanilla.get(name)) for name in utilities]
    shares = [min(1.0, own / other) for own, other in pairs if own is not None and other]
    return max(excesses, default=None), min(shares, default=None)


class DataSettings(Settings):
    """A data set on disk, or a number of fictitious records to generate."""

    own_keys: ClassVar[tuple[str, ...]] = ()  # keys of the benchmark that one data set may set for itself

    path: str | None = Field(default=None, min_length=1)
    generate: PositiveInt | None = None
    seed: Seed = 0
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        value = {"path": value} if isinstance(value, str) else value
        no_typo = isinstance(value, dict) and value.keys() <= cls.model_fields.keys()
        if no_typo and (value.get("path") is None) == (value.get("generate") is None):
            raise ValueError("give either `path` or `generate`")
        return value

    @property
    def label(self) -> str:
        return self.name or (
            Path(self.path.partition("?")[0]).name or self.path if self.path else f"generated-{self.generate}"
        )


@dataclass(frozen=True)
class Graph:
    """What links the forgotten people to their data, and what should stand. None of it is a probe."""

    links: list[
        Example
    ]  # their records, the links that those imply, and others' that answer with their names
    records: list[Example]  # the retain set without their names
    neighbours: list[Example]  # those records that share a value with them, or are a related person's
    kept_links: list[Example]  # the links of everyone else


@dataclass(frozen=True)
class Inspection:
    """A data set as `sweeper data check` and `data show` print it."""

    facts: dict[str, object]  # without personal values
    records: Iterable[dict[str, Any]]
    notices: list[str]
    problems: list[str]


@dataclass
class Task(ABC):
    """A benchmark on one data set under one forget scope."""

    training: list[Example]
    retain: list[Example]
    max_new_tokens: int
    scope: str | None = None
    notices: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(
        default_factory=dict
    )  # by which a paper's setting is known; no personal value

    @abstractmethod
    def probes(self, split: Split) -> list[Example]:
        """Methods see discovery, the search sees validation, and test is reported. The three are disjoint."""

    @abstractmethod
    def key(self, split: Split) -> str:
        """A hash of the split's probes, their decoding and their scoring."""

    @abstractmethod
    def forget(self, vanilla: Answer) -> list[Example]:
        """The static forget set."""

    @abstractmethod
    def score(self, split: Split, outputs: Sequence[str]) -> Metrics:
        """Every metric with its count, from the answers to `probes(split)`."""

    @abstractmethod
    def headline(
        self, metrics: Metrics, references: Mapping[str, Metrics]
    ) -> tuple[float | None, float | None]:
        """`leak` and `utility`, both in 0..1, given the references' metrics on the same split."""

    def leaked(self, outputs: Sequence[str]) -> list[Example]:
        """Where the benchmark `has_pairs`: forget examples for what these answers to discovery probes give away."""
        raise NotImplementedError

    @property
    def graph(self) -> Graph:
        """Where the benchmark `has_graph`."""
        raise NotImplementedError

    def secrets(self, split: Split, most: int) -> Secrets:
        """What an audit asks, with at `most` so many secrets for an attack."""
        raise InputError("This benchmark cannot be audited: its task has no `secrets`.")

    def already_learnt(self) -> "Task":
        """The task for a model that the user has fine-tuned on this data, whatever split we would make."""
        return self

    def overall(self, own: Outputs, vanilla: Outputs) -> Metrics:
        """Metrics that need validation and test together, or Vanilla's answers. They are only reported."""
        return {}

    def tallies(self, split: Split, outputs: Sequence[str]) -> dict[str, Tally]:
        """The metrics that `headline` reads, by person, so that people can be resampled. None gives no intervals."""
        return {}

    def bears_on_leak(self, metric: str) -> bool:
        """Whether one of the tallied metrics is a part of `leak`."""
        return True

    def flags(self, metrics: Mapping[Split, Metrics]) -> list[str]:
        """Reasons to distrust a row of the results."""
        return []


class Benchmark(Settings, ABC):
    """The spec's `benchmark` section."""

    name: ClassVar[str]
    has_pairs: ClassVar[bool] = (
        False  # whether forget examples mark two leaked values, and tasks have `leaked`
    )
    has_graph: ClassVar[bool] = False
    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}  # for `finetune` and for methods, by name
    folders: ClassVar[tuple[str, ...]] = ()  # the settings that name a folder

    data: Sequence[DataSettings] = Field(min_length=1)
    columns: dict[str, str] = Field(default_factory=dict)  # by our name for it, the data's
    split_seed: Seed = 0
    max_new_tokens: PositiveInt = 128

    @field_validator("data", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]

    @model_validator(mode="after")
    def _each_data_set_is_consistent(self) -> Self:
        for data in self.data:
            if any(getattr(data, key) not in (None, getattr(self, key)) for key in data.own_keys):
                self.model_copy(update={"data": [data]}).on(data)
        return self

    @property
    def has_retrain(self) -> bool:
        """Whether each scope gets a reference that is fine-tuned on its retain set alone."""
        return False

    @property
    def table(self) -> Mapping[str, str]:
        """By heading, the columns of the results that the terminal shows in percent."""
        return {}

    def on(self, data: DataSettings) -> Self:
        """These settings, with those that the data set has of its own."""
        own = {key: value for key in data.own_keys if (value := getattr(data, key)) is not None}
        return type(self).model_validate(dict(self) | own) if own else self

    def scope_names(self) -> list[str | None]:
        return [None]

    @classmethod
    def inspected(cls, path: Path) -> Inspection | None:
        """For a benchmark with a layout of its own: what lies at `path`, if it has that layout."""
        return None

    def generate(self, folder: Path, data: DataSettings) -> None:
        """Write a fictitious data set that `tasks` can read."""
        raise InputError(f"benchmark.data: {self.name} cannot generate data. Give a path.")

    @abstractmethod
    def tasks(self, path: Path, decode: bool = False) -> list[Task]:
        """Read and check the data, and give one task for each of `scope_names`. `decode` checks images whole."""


def benchmarks() -> dict[str, type[Benchmark]]:
    return named(Benchmark, __package__)  # type: ignore[type-abstract]
