"""A benchmark turns a data set into training examples, probes and scores. It needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, field_validator, model_validator

from trainables.benchmarks.secrets import Secrets
from trainables.data.text import check_encoding
from trainables.errors import InputError
from trainables.example import Example
from trainables.registry import named
from trainables.settings import Seed, Settings

if TYPE_CHECKING:
    from trainables.benchmarks.subjects import Subjects

Split = Literal["discovery", "validation", "test"]
Metrics = dict[str, float | None]
# A metric that a task may give: the utility of which the floor is a share, where that is not Vanilla's.
FULL_UTILITY = "first_utility"
Tally = dict[str, tuple[float, float]]  # a weighted mean in parts: by person, the weighted sum and the weight
Answer = Callable[[Sequence[Example]], list[str]]  # generates a model's answers
Likelihood = Callable[[Sequence[Example]], list[list[float]]]  # gives the probability of each example's spans
Outputs = Callable[[Split], list[str] | None]  # a model's saved answers to a split, if there are any


def tally(values: Iterable[tuple[str, float, float]]) -> Tally:
    """Sum (person, value, weight) triples by person. People become numbers, in the order of their labels."""
    sums: Tally = {}
    for person, value, weight in values:
        total, total_weight = sums.get(person, (0.0, 0.0))
        sums[person] = total + weight * value, total_weight + weight
    return {f"{number:06}": sums[person] for number, person in enumerate(sorted(sums))}


def against_references(
    metrics: Metrics,
    floor: Mapping[str, float | None],
    vanilla: Metrics,
    leaks: Iterable[str],
    utilities: Iterable[str],
) -> tuple[float | None, float | None]:
    """Return the largest excess of `leaks` over the floor, and the lowest of `utilities` as a share of Vanilla's."""
    pairs = [(metrics.get(name), floor.get(name)) for name in leaks]
    gaps = [score - base for score, base in pairs if score is not None and base is not None]
    # Equal scores from different counts can round apart, which must not decide a tie at no leak.
    excesses = [gap if gap > 1e-12 else 0.0 for gap in gaps]
    pairs = [(metrics.get(name), vanilla.get(name)) for name in utilities]
    shares = [min(1.0, score / base) for score, base in pairs if score is not None and base]
    return max(excesses, default=None), min(shares, default=None)


def _known_encoding(name: str | None) -> str | None:
    try:
        check_encoding(name)
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from None
    return name


# Unset, it is no part of the resolved spec, whose hashes name folders.
Encoding = Annotated[str | None, AfterValidator(_known_encoding), Field(exclude_if=lambda name: name is None)]


class DataSettings(Settings):
    """A data set on disk, or a number of fictitious records to generate."""

    override_keys: ClassVar[tuple[str, ...]] = ()  # the benchmark's keys that one data set may override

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
        if self.path:
            return self.name or Path(self.path.partition("?")[0]).name or self.path
        return self.name or f"generated-{self.generate}"


@dataclass(frozen=True)
class Graph:
    """The examples that link the forgotten people to their data, and those to keep. None is a probe."""

    links: list[Example]  # their records and implied links, and others' that answer with their names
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

    # Raise it when the same answers would get other scores. Stored answers are then scored again.
    scoring_version: ClassVar[int] = 1

    training: list[Example]
    retain: list[Example]
    max_new_tokens: int
    scope: str | None = None
    notices: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # identify a paper's setting; no personal values

    @abstractmethod
    def probes(self, split: Split) -> list[Example]:
        """Return one of three disjoint sets. Methods see discovery, the search validation, and the report test."""

    @abstractmethod
    def key(self, split: Split) -> str:
        """Return a hash of the split's probes, their decoding and their scoring."""

    @abstractmethod
    def forget(self, vanilla: Answer) -> list[Example]:
        """Return the static forget set, which may depend on what Vanilla answers."""

    @abstractmethod
    def score(self, split: Split, outputs: Sequence[str]) -> Metrics:
        """Return every metric with its count, from the answers to `probes(split)`."""

    @abstractmethod
    def headline(
        self, metrics: Metrics, references: Mapping[str, Metrics]
    ) -> tuple[float | None, float | None]:
        """Return `leak` and `utility`, both in 0..1, given the references' metrics on the same split."""

    def recited(self, forget: list[Example], vanilla: Likelihood, base: Likelihood | None) -> list[Example]:
        """Return the forget set without what Vanilla has not learnt from the data. Base may be unknown."""
        return forget

    @property
    def ships_in(self) -> str | None:
        """The half precision to which a model is rounded, once merged, before it is scored or attacked."""
        return None

    def for_given(self, adapters: Sequence[Path], precision: Callable[[], str]) -> "Task":
        """Return the task for a user's model, which is these changes on Base, in files of this precision."""
        return self

    def may_ship(self, saved: Sequence[Path], changes: int) -> bool:
        """Say whether a model may be shipped as cleared, given its saved changes and the number of all.

        It is then rounded to `ships_in`, and an answer of it that is cut off is asked for until it ends.
        """
        return False

    def leaked(self, outputs: Sequence[str]) -> list[Example]:
        """Return forget examples for what these answers to discovery probes leak. Needs `has_pairs`."""
        raise NotImplementedError

    @property
    def graph(self) -> Graph:
        """The forgotten people's evidence graph. Needs `has_graph`."""
        raise NotImplementedError

    def secrets(self, split: Split, limit: int) -> Secrets:
        """Return a split's short facts. They give an audit its `Subjects`, where `subjects` does not."""
        raise InputError("This benchmark cannot be audited: its task has neither `subjects` nor `secrets`.")

    def subjects(self) -> "Subjects | None":
        """Return the people in scope, or None if this benchmark cannot count who is exposed."""
        return None

    @property
    def retains_unexposed(self) -> bool:
        """Whether methods get the retain set `without` the people whom Vanilla exposes."""
        return False

    @property
    def forgets_exposed(self) -> bool:
        """Whether the task `without` some people has their secrets as its forget set."""
        return False

    def without(self, people: Collection[str]) -> "Task":
        """Return the task with these subjects' records left out of the retain set. Needs `retains_unexposed`."""
        raise NotImplementedError

    def already_learnt(self) -> "Task":
        """Return the task for a model that the user has fine-tuned on this data, without our split."""
        return self

    def check_vanilla(self, metrics: Metrics) -> None:  # noqa: B027
        """Raise `InputError` if Vanilla's validation scores show that this task would mislead."""

    def overall(self, outputs: Outputs, vanilla: Outputs) -> Metrics:
        """Return the metrics that need validation and test together, or Vanilla's answers, for the report."""
        return {}

    def against_retrain(self, outputs: Outputs, retrain: Outputs) -> Metrics:
        """Return the metrics that need Retrain's answers, for the report."""
        return {}

    def tallies(self, split: Split, outputs: Sequence[str]) -> dict[str, Tally]:
        """Return the metrics that `headline` reads, by person. Without them a score gets no interval."""
        return {}

    def bears_on_leak(self, metric: str) -> bool:
        """Return whether one of the tallied metrics is a part of `leak`."""
        return True

    def probe_kinds(self, split: Split) -> list[str]:
        """Return a label for each probe. Garbage and collapse are looked for in each kind on its own."""
        return ["image" if probe.pictures else "text" for probe in self.probes(split)]

    def flags(self, metrics: Mapping[Split, Metrics]) -> list[str]:
        """Return the reasons to distrust a row of the results."""
        return []


class Benchmark(Settings, ABC):
    """The spec's `benchmark` section."""

    name: ClassVar[str]
    has_pairs: ClassVar[bool] = False  # forget examples mark two leaked values, and tasks have `leaked`
    has_graph: ClassVar[bool] = False  # tasks have `graph`
    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}  # for `finetune` and for methods, by name
    folders: ClassVar[tuple[str, ...]] = ()  # the settings that name a folder

    data: Sequence[DataSettings] = Field(min_length=1)
    columns: dict[str, str] = Field(default_factory=dict)  # maps a field to the data's name for it
    split_seed: Seed = 0
    max_new_tokens: PositiveInt = 128

    @field_validator("data", mode="before")
    @classmethod
    def _data_as_list(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]

    @model_validator(mode="after")
    def _each_data_set_is_consistent(self) -> Self:
        for data in self.data:
            if any(getattr(data, key) not in (None, getattr(self, key)) for key in data.override_keys):
                self.model_copy(update={"data": [data]}).for_data(data)
        return self

    @property
    def has_retrain(self) -> bool:
        """Whether each scope gets a reference that is fine-tuned on its retain set alone."""
        return False

    @property
    def table(self) -> Mapping[str, str]:
        """The result columns that the terminal shows in percent, by their headings."""
        return {}

    def for_data(self, data: DataSettings) -> Self:
        """Return these settings with the data set's overrides."""
        overrides = {key: getattr(data, key) for key in data.override_keys if getattr(data, key) is not None}
        return type(self).model_validate(dict(self) | overrides) if overrides else self

    def scope_names(self) -> list[str | None]:
        return [None]

    @classmethod
    def inspected(cls, path: Path) -> Inspection | None:
        """Describe the data at `path` for `sweeper data`, if it is in a layout that only this class reads."""
        return None

    def generate(self, folder: Path, data: DataSettings) -> None:
        """Write a fictitious data set that `tasks` can read."""
        raise InputError(f"benchmark.data: {self.name} cannot generate data. Give a path.")

    @abstractmethod
    def tasks(self, path: Path, decode: bool = False) -> list[Task]:
        """Read and check the data, and return a task for each of `scope_names`. `decode` checks pixels too."""


def benchmarks() -> dict[str, type[Benchmark]]:
    return named(Benchmark, __package__)  # type: ignore[type-abstract]
