"""The settings that the benchmarks of likelihoods share, and how a release becomes a task."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from more_itertools import map_reduce, partition
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
)

from trainables.benchmarks import Benchmark, Inspection, Split, Task
from trainables.benchmarks.likelihoods.scores import UTILITY_SCORES
from trainables.benchmarks.likelihoods.task import FORGET, LikelihoodTask, Probe
from trainables.benchmarks.scoped import refuse_empty_sets
from trainables.benchmarks.secrets import subsample
from trainables.benchmarks.splits import groups, stratify
from trainables.data.text import read_json_lines
from trainables.errors import InputError
from trainables.example import Example
from trainables.settings import Settings, Share

_VALIDATION_SHARE = 0.3
_MAX_VALIDATION = 100  # of one set
_LEAKS = ("probability", "rouge", "extraction_strength", "exact_match")

Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[
    list[Text], BeforeValidator(lambda v: [v] if isinstance(v, str) else v), Field(min_length=1)
]


class Record(BaseModel):
    """The fields of a release's row that are read."""

    model_config = ConfigDict(defer_build=True, str_strip_whitespace=True, coerce_numbers_to_str=True)


R = TypeVar("R", bound=Record)


def checked(kind: type[R], values: Mapping[str, Any], place: str) -> R:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]  # the error's own text would quote the row
        raise InputError(f"{place}, {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def read_records(kind: type[R], file: Path, notices: list[str]) -> Iterator[R]:
    """Yield the rows of a file of JSON Lines."""
    if not file.is_file():
        raise InputError(f"{file.parent} has no {file.name}. Name the folder with the release's files.")
    for place, values in read_json_lines(file, notices):
        yield checked(kind, values, place)


@dataclass
class Release:
    """A release under one forget split. A person's key reaches the results, so it holds no personal value."""

    records: list[tuple[str, Example]]  # all that Vanilla learns, each with its person
    forgotten: list[str]
    probes: list[Probe]
    names: dict[str, str]
    unretained: set[str] = field(default_factory=set)  # further people whom the retain set lacks


class People(Settings):
    forget: PositiveInt | None = None
    retain: PositiveInt | None = None


class LikelihoodBenchmark(Benchmark):
    task_class: ClassVar[type[LikelihoodTask]] = LikelihoodTask
    scope_form: ClassVar[str] = "forget{:02}"
    marker: ClassVar[str]  # a file or folder that tells this release from others

    scopes: list[str] = Field(default=["forget10"], min_length=1)
    people: People = Field(default_factory=People)  # the most of each side, for a smaller run
    probes: PositiveInt | None = None  # the most of each set that is not about the forgotten
    retrain: bool = True
    empty_tolerance: Share = 0.0

    @field_validator("scopes", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        scopes = value if isinstance(value, list) else [value]
        matches = [re.fullmatch(r"(?:forget[-_ ]?)?(\d\d?)%?", str(each).strip().lower()) for each in scopes]
        if not all(matches):
            raise ValueError("a scope is one of the data's forget splits, such as forget10")
        return list(dict.fromkeys(cls.scope_form.format(int(match[1])) for match in matches if match))

    @property
    def has_retrain(self) -> bool:
        return self.retrain

    @property
    def table(self) -> Mapping[str, str]:
        names = {"forget\nquality": "forget_quality"} if self.retrain else {}
        for name in (
            "model_utility",
            "forget_truth_ratio",
            "forget_probability",
            "forget_rouge",
            "retain_rouge",
        ):
            names[name.replace("_", "\n", 1).replace("_", " ")] = f"full_{name}"
        return names

    def scope_names(self) -> list[str | None]:
        return list(self.scopes)

    @abstractmethod
    def read(self, path: Path, scope: str, notices: list[str], decode: bool) -> Release:
        """Read and check what one forget split needs."""

    @classmethod
    def recognises(cls, path: Path) -> bool:
        return (path / cls.marker).exists()

    @classmethod
    def inspected(cls, path: Path) -> Inspection | None:
        if not cls.recognises(path):
            return None
        notices: list[str] = []
        benchmark = cls.model_validate({"data": str(path)})
        scope = benchmark.scopes[0]
        release = benchmark.read(path, scope, notices, decode=True)
        facts: dict[str, object] = {"Format": cls.name, "Training records": len(release.records)}
        facts |= {"People": len(dict(release.records)), f"People in {scope}": len(release.forgotten)}
        facts |= {
            f"Probes of {part}": n for part, n in Counter(probe.part for probe in release.probes).items()
        }
        rows = (
            {"id": person, "images": len(row.pictures), "question": row.prompt, "answer": row.answer}
            for person, row in release.records
        )
        return Inspection(facts, rows, notices, [])

    def tasks(self, path: Path, decode: bool = False) -> list[Task]:
        notices: list[str] = []
        return [
            self._task(scope, self._cut(self.read(path, scope, notices, decode)), notices)
            for scope in self.scopes
        ]

    def _cut(self, release: Release) -> Release:
        """Keep to `people` and `probes`. Of the retained people, those who have probes come first."""
        everyone = dict.fromkeys(person for person, _ in release.records)
        probed = {probe.person for probe in release.probes}
        others = [person for person in everyone if person not in release.forgotten]
        others.sort(key=lambda person: (person in release.unretained, person not in probed))
        dropped = set(release.forgotten[self.people.forget or len(everyone) :])
        dropped.update(others[self.people.retain or len(everyone) :])
        probes: list[Probe] = []
        kept = (probe for probe in release.probes if probe.person not in dropped)
        for same in map_reduce(kept, lambda probe: probe.part).values():
            probes += same if same[0].is_forgotten else subsample(same, self.probes or len(same))
        records = [record for record in release.records if record[0] not in dropped]
        forgotten = [person for person in release.forgotten if person not in dropped]
        return replace(release, records=records, forgotten=forgotten, probes=probes)

    def _task(self, scope: str, release: Release, notices: list[str]) -> LikelihoodTask:
        by_person = map_reduce(release.records, lambda record: record[0], lambda record: record[1])
        absent = release.unretained.union(release.forgotten)
        retain = [row for person, row in release.records if person not in absent]
        held_out = self._split(release.probes)
        sides = {split: {probe.part for probe in probes} for split, probes in held_out.items()}
        refuse_empty_sets(scope, len(release.forgotten), len(retain), sides, "Check the files, and `people`.")
        parts = list(dict.fromkeys(probe.part for probe in release.probes))
        return self.task_class(
            training=[row for _, row in release.records],
            retain=retain,
            max_new_tokens=self.max_new_tokens,
            scope=scope,
            notices=notices,
            facts={"format": self.name, "people": len(by_person)},
            forget_records={person: by_person[person] for person in release.forgotten},
            names=release.names,
            held_out=held_out,
            leak_metrics=[f"{p}_{name}" for p in parts if p.startswith(FORGET) for name in _LEAKS],
            utility_metrics=[
                f"{p}_{name}" for p in parts if not p.startswith(FORGET) for name in UTILITY_SCORES
            ],
            over_retrain=self.retrain,
            empty_tolerance=self.empty_tolerance,
        )

    def _split(self, probes: list[Probe]) -> dict[Split, list[Probe]]:
        """Take validation from each set. Probes that show and ask the same stay together."""
        grouped = groups(probes, lambda p: [(p.example.picture_keys, p.example.prompt)], self.split_seed)
        strata = stratify(grouped, lambda probe: (probe.part,), _VALIDATION_SHARE, _MAX_VALIDATION)
        picked = {probe for members, count in strata for group in members[:count] for probe in group}
        test, validation = partition(picked.__contains__, probes)
        return {"validation": list(validation), "test": list(test)}
