"""The sections of a spec, and the `Spec` that they add up to."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from sweeper.spec.space import Space
from sweeper.spec.validation import validate
from trainables.attacks import AuditSettings, ExposureSettings
from trainables.benchmarks import Benchmark
from trainables.distributed.deepspeed_config import validate_settings
from trainables.errors import InputError
from trainables.harness import HarnessSettings
from trainables.methods import GradientMethod, Method
from trainables.methods.finetune import Finetune
from trainables.models.model_settings import ModelSettings
from trainables.scaling.points import ScaleAndStop
from trainables.settings import Seed, Settings

_FRONT_RUNS = 12


class Search(Settings):
    algorithm: Literal["grid", "random", "optuna", "ladder", "front"] = "grid"
    trials: PositiveInt | None = None
    seconds: PositiveFloat | None = Field(default=None, exclude_if=lambda seconds: seconds is None)
    # Whether a ladder scales a run that ends under the floor back to it.
    scale_back: bool = Field(default=False, exclude_if=lambda scale_back: not scale_back)
    prune: Literal["asha"] | None = None
    evaluations: PositiveInt = 4
    seed: Seed = 0

    @property
    def budget(self) -> int | None:
        """The most settings to train for each method."""
        return self.trials or (_FRONT_RUNS if self.algorithm == "front" else None)

    @pydantic.model_validator(mode="after")
    def _check_budget(self) -> Self:
        if self.algorithm == "grid" and self.trials:
            raise ValueError(
                "a grid runs every point, so `trials` needs algorithm random or optuna, or front"
            )
        if self.seconds and self.algorithm != "ladder":
            raise ValueError("`seconds` needs algorithm ladder, which can stop between its rungs")
        if self.algorithm in ("random", "optuna") and not self.trials:
            raise ValueError(
                f"{self.algorithm} needs `trials`, the number of settings to try for each method"
            )
        if self.scale_back and self.algorithm != "ladder":
            raise ValueError("`scale_back` needs algorithm ladder. The algorithm front scales every run")
        if self.prune and (self.algorithm == "front" or self.scale_back):
            raise ValueError("`prune` would stop the runs that go too far, which this search scales back")
        if self.prune and self.evaluations < 2:
            raise ValueError("pruning needs at least 2 `evaluations`")
        return self


class Select(Settings):
    utility_floor: float = Field(default=0.95, gt=0, le=1)
    worst_case: bool = False  # whether the choice goes by the audit
    by: Literal["exposure", "leak"] = "exposure"
    # Whether a setting must reach the floor itself, where by default it may miss it by the probes' noise.
    strict_floor: bool = Field(default=False, exclude_if=lambda strict: not strict)


class Resources(Settings):
    workers: PositiveInt = 1
    cpus_per_worker: PositiveFloat | None = None
    gpus_per_worker: NonNegativeFloat | None = None
    zero_stage: int | None = Field(default=None, ge=0, le=3)
    offload: bool = False
    pack: PositiveInt | None = Field(default=None, exclude_if=lambda pack: pack is None)
    micro_batch_size: PositiveInt | None = None
    gradient_checkpointing: bool | None = None
    checkpoint_interval: NonNegativeFloat = 300.0  # seconds
    retries: NonNegativeInt = 3
    # Further keys of DeepSpeed's configuration.
    deepspeed: Annotated[dict[str, Any], AfterValidator(validate_settings)] = Field(default_factory=dict)
    feature_cache_gb: PositiveFloat = 50.0  # the limit on the disk for a model's image features
    node_timeout: PositiveFloat = 1800.0  # seconds to wait for a node while nothing can run

    @pydantic.model_validator(mode="after")
    def _check_devices(self) -> Self:
        if self.offload and self.zero_stage == 0:
            raise ValueError("offload needs a zero_stage of 1 or more")
        if self.gpus_per_worker and self.gpus_per_worker > 1:
            raise ValueError("a worker drives at most one GPU; raise `workers` to give a trial more")
        if self.gpus_per_worker and self.gpus_per_worker < 1 < self.workers:
            raise ValueError("the workers of one trial cannot share a GPU; set gpus_per_worker to 1")
        return self


class ModelEntry(ModelSettings):
    resources: dict[str, Any] = Field(default_factory=dict)  # keys that differ from the sweep's


class Tracking(Settings):
    uri: str | None = None
    experiment: str | None = None


class Sections(Settings):
    """The top-level keys of a spec file."""

    name: str = Field(min_length=1, coerce_numbers_to_str=True)
    benchmark: dict[str, Any]
    models: list[ModelEntry] = Field(min_length=1)
    scopes: Any = None  # a key of the benchmark, which may also stand here
    inference: Literal["fast", "plain"] = "fast"  # plain overrides every model's key of this name
    plugins: list[str] = Field(default_factory=list)
    finetune: dict[str, Any] | Literal[False] = Field(default_factory=dict)
    methods: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    seeds: list[Seed] = Field(default=[0], min_length=1)
    search: Search = Field(default_factory=Search)
    select: Select = Field(default_factory=Select)
    exposure: ExposureSettings = Field(default_factory=ExposureSettings)
    audit: AuditSettings = Field(default_factory=AuditSettings)
    harness: HarnessSettings | None = None
    resources: Resources = Field(default_factory=Resources)
    mlflow: Tracking = Field(default_factory=Tracking)

    @pydantic.field_validator("models", "seeds", "plugins", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class Spec:
    """A checked spec, with its benchmark and its methods looked up."""

    name: str
    benchmark: Benchmark
    models: list[ModelEntry]
    finetune: Finetune
    spaces: list[Space]
    seeds: list[int]
    search: Search
    select: Select
    resources: Resources
    mlflow: Tracking
    home: Path  # where relative paths start
    plugins: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    audit: AuditSettings = field(default_factory=AuditSettings)
    exposure: ExposureSettings = field(default_factory=ExposureSettings)
    harness: HarnessSettings | None = None
    document: dict[str, Any] = field(default_factory=dict, repr=False)  # as it was given, with its overrides

    def resources_for(self, model: ModelEntry) -> Resources:
        for key in ("retries", "node_timeout"):
            if key in model.resources:
                raise InputError(
                    f"models.resources.{key}: it holds for the whole sweep. Move it to `resources`."
                )
        keys = self.resources.resolved() | model.resources
        return validate(Resources, keys, f"models.{self.models.index(model)}.resources")

    def setting_count(self, space: Space) -> int:
        """Return how many settings of a method the search will try."""
        return int(min(space.size, self.search.budget or space.size))

    def adapts(self, space: Space) -> bool:
        """Return whether Optuna picks the settings. A budget that covers the space leaves nothing to pick."""
        return self.search.algorithm == "optuna" and self.setting_count(space) < space.size

    def picks(self, space: Space) -> bool:
        """Return whether the settings are picked as the search goes, by Optuna or for the front."""
        for_front = self.search.algorithm == "front" and self.scales(space)
        return self.adapts(space) or (for_front and self.setting_count(space) < space.size)

    def scales(self, space: Space) -> bool:
        """Return whether the method's runs are scaled. That needs a trained change on top of Vanilla."""
        can = issubclass(space.method, GradientMethod) and space.method.starts_from == "vanilla"
        return can and (self.search.algorithm == "front" or self.search.scale_back)

    @cached_property
    def full_weight_towers(self) -> set[str]:
        """The towers in which some setting trains full weights."""
        settings = [self.finetune, *(setting for space in self.spaces for setting in space.extremes())]
        return {tower for setting in settings for tower in setting.full_weight_towers()}

    @property
    def default_folder(self) -> Path:
        return Path("runs") / re.sub(r"[^\w.-]+|^\.", "-", self.name)

    @property
    def case_count(self) -> int:
        return len(self.benchmark.data) * len(self.models) * len(self.benchmark.scope_names())

    @property
    def trial_count(self) -> int:
        return self.case_count * len(self.seeds) * sum(map(self.setting_count, self.spaces))

    @property
    def swept(self) -> dict[str, list[str]]:
        """The parameters that vary, by method."""
        return {space.method.name: list(space.swept) for space in self.spaces}

    @property
    def varied(self) -> dict[str, list[str]]:
        """The result columns that tell a method's rows apart: the swept parameters, and the place in a run."""
        scaled = {space.method.name for space in self.spaces if self.scales(space)}
        return {
            name: [*names, *ScaleAndStop._fields] if name in scaled else names
            for name, names in self.swept.items()
        }

    def resolved(self) -> dict[str, Any]:
        """Return the spec with every default filled in, without the tracking address and any password in it."""
        return {
            "name": self.name,
            "plugins": list(self.plugins),
            "benchmark": {"name": self.benchmark.name, **self.benchmark.resolved()},
            "models": [model.resolved() for model in self.models],
            "finetune": self.finetune.resolved(),
            "methods": {space.method.name: space.describe() for space in self.spaces},
            "seeds": self.seeds,
            "search": self.search.resolved(),
            "select": self.select.resolved(),
            "exposure": self.exposure.resolved(),
            "audit": self.audit.resolved(),
            **({"harness": self.harness.resolved()} if self.harness else {}),
            "resources": self.resources.resolved(),
        }

    def to_saved_json(self) -> str:
        """Return the JSON for `load_saved_spec`. Unlike `resolved`, it keeps the names in scopes."""
        tracking = self.mlflow.resolved()
        if re.search("[@?]", self.mlflow.uri or ""):  # the address may hold a password
            tracking["uri"] = None
        return json.dumps({"home": str(self.home), "spec": self.document | {"mlflow": tracking}}, default=str)


def known_settings(spec: Spec, space: Space) -> list[Method]:
    """Return the settings that a grid or a random search will try, and that a ladder may."""
    if spec.search.algorithm == "ladder":
        return [setting for _, setting in space.rungs()][: spec.setting_count(space)]
    return space.take(spec.setting_count(space), spec.search.seed)
