"""The spec: its sections, and how a file becomes one."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from sweeper.spec.addresses import is_address, require_plain_address
from sweeper.spec.space import Distribution, Space
from sweeper.spec.validation import validated
from sweeper.spec.yaml_file import apply_overrides, apply_profile, parse_yaml
from trainables.audit import AuditSettings
from trainables.benchmarks import Benchmark, benchmarks
from trainables.data.text import read_text
from trainables.distributed.deepspeed_config import checked_settings
from trainables.errors import InputError, suggest
from trainables.methods import methods
from trainables.methods.finetune import Finetune, Supervised
from trainables.models.source import CONVERSIONS, ModelSettings
from trainables.plugins import import_plugins
from trainables.registry import pick
from trainables.settings import Seed, Settings

MOST_TRIALS = 100_000
_MOST_SPEC_BYTES = 2**20


class Search(Settings):
    algorithm: Literal["grid", "random", "optuna"] = "grid"
    trials: PositiveInt | None = None
    prune: Literal["asha"] | None = None
    evaluations: PositiveInt = 4
    seed: Seed = 0

    @model_validator(mode="after")
    def _budget_fits_algorithm(self) -> Self:
        if self.algorithm == "grid" and self.trials:
            raise ValueError("a grid runs every point, so `trials` needs algorithm random or optuna")
        if self.algorithm != "grid" and not self.trials:
            raise ValueError(
                f"{self.algorithm} needs `trials`, the number of settings to try for each method"
            )
        if self.prune and self.evaluations < 2:
            raise ValueError("pruning needs at least 2 `evaluations`")
        return self


class Select(Settings):
    utility_floor: float = Field(default=0.95, gt=0, le=1)
    worst_case: bool = False  # whether the choice goes by the audit


class Resources(Settings):
    workers: PositiveInt = 1
    cpus_per_worker: PositiveFloat | None = None
    gpus_per_worker: NonNegativeFloat | None = None
    zero_stage: int | None = Field(default=None, ge=0, le=3)
    offload: bool = False
    micro_batch_size: PositiveInt | None = None
    gradient_checkpointing: bool | None = None
    checkpoint_interval: NonNegativeFloat = 300.0  # seconds
    retries: NonNegativeInt = 3
    deepspeed: dict[str, Any] = Field(default_factory=dict)  # further keys of DeepSpeed's configuration
    feature_cache_gb: PositiveFloat = 50.0  # the most disk that a model's image features may take
    node_timeout: PositiveFloat = 1800.0  # seconds to wait for a node while nothing can run

    @field_validator("deepspeed")
    @classmethod
    def _same_update(cls, value: dict[str, Any]) -> dict[str, Any]:
        return checked_settings(value)

    @model_validator(mode="after")
    def _one_device_a_worker(self) -> Self:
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


class _Sections(Settings):
    name: str = Field(min_length=1, coerce_numbers_to_str=True)
    benchmark: dict[str, Any]
    models: list[ModelEntry] = Field(min_length=1)
    scopes: Any = None  # the benchmark's own key, which may also stand here
    plugins: list[str] = Field(default_factory=list)
    finetune: dict[str, Any] | Literal[False] = Field(default_factory=dict)
    methods: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    seeds: list[Seed] = Field(default=[0], min_length=1)
    search: Search = Field(default_factory=Search)
    select: Select = Field(default_factory=Select)
    audit: AuditSettings = Field(default_factory=AuditSettings)
    resources: Resources = Field(default_factory=Resources)
    mlflow: Tracking = Field(default_factory=Tracking)

    @field_validator("models", "seeds", "plugins", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class Spec:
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
    document: dict[str, Any] = field(default_factory=dict, repr=False)  # as it was given, with its overrides

    def resources_for(self, model: ModelEntry) -> Resources:
        for key in ("retries", "node_timeout"):
            if key in model.resources:
                raise InputError(
                    f"models.resources.{key}: it holds for the whole sweep. Move it to `resources`."
                )
        return validated(
            Resources,
            self.resources.resolved() | model.resources,
            f"models.{self.models.index(model)}.resources",
        )

    def settings_in(self, space: Space) -> int:
        return int(min(space.size, self.search.trials or space.size))

    def adapts(self, space: Space) -> bool:
        """Whether Optuna picks the settings. A budget that covers the whole space leaves it nothing to pick."""
        return self.search.algorithm == "optuna" and self.settings_in(space) < space.size

    @property
    def default_folder(self) -> Path:
        return Path("runs") / re.sub(r"[^\w.-]+|^\.", "-", self.name)

    @property
    def trial_count(self) -> int:
        cases = len(self.benchmark.data) * len(self.models) * len(self.benchmark.scope_names())
        return cases * len(self.seeds) * sum(map(self.settings_in, self.spaces))

    @property
    def swept(self) -> dict[str, list[str]]:
        """By method, the parameters that vary."""
        return {space.method.name: list(space.swept) for space in self.spaces}

    def resolved(self) -> dict[str, Any]:
        """The spec with every default filled in. The tracking address is left out: it may hold a password."""
        return {
            "name": self.name,
            "plugins": list(self.plugins),
            "benchmark": {"name": self.benchmark.name, **self.benchmark.resolved()},
            "models": [model.resolved() for model in self.models],
            "finetune": self.finetune.resolved(),
            "methods": {space.method.name: space.described() for space in self.spaces},
            "seeds": self.seeds,
            "search": self.search.resolved(),
            "select": self.select.resolved(),
            "audit": self.audit.resolved(),
            "resources": self.resources.resolved(),
        }

    def saved(self) -> str:
        """What `reopened` reads. Unlike `resolved`, it keeps the names in scopes, and a plain tracking address."""
        tracking = self.mlflow.resolved() | (
            {"uri": None} if re.search("[@?]", self.mlflow.uri or "") else {}
        )
        return json.dumps({"home": str(self.home), "spec": self.document | {"mlflow": tracking}}, default=str)


def shipped_specs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(resources.files("search_spaces"))).glob("*.yaml"))}


def load_spec(name: str | Path, overrides: Sequence[str] = (), profile: str | None = None) -> Spec:
    """Read a spec file, or the shipped spec of that name. A shipped spec's paths start at the working folder."""
    path, shipped = Path(name).expanduser(), shipped_specs()
    if path.is_file():
        home = path.absolute().parent
    elif str(name) in shipped:
        path, home = shipped[str(name)], Path.cwd()
    else:
        raise InputError(f"'{name}' is neither a file nor a shipped spec. {suggest(str(name), shipped)}")
    notices: list[str] = []
    document = parse_yaml(read_text(path, notices, _MOST_SPEC_BYTES), name)
    if not isinstance(document, dict):
        raise InputError(f"{name} should be a YAML mapping with the keys benchmark, models and methods.")
    document = apply_overrides(apply_profile(document, profile, name), overrides)
    spec = _built({"name": path.stem} | {k: v for k, v in document.items() if v is not None}, home, name)
    return replace(spec, notices=(*notices, *spec.notices))


def reopened(saved: bytes, overrides: Sequence[str], origin: object) -> Spec:
    """A run folder's spec. If the folder that it lay in is gone, its paths start at the working folder."""
    for override in overrides:
        if not re.match(r"\s*(audit|resources)[.=]", override):
            raise InputError(f"--set {override}: only `audit` and `resources` can be changed here.")
    given = json.loads(saved)
    home = Path(given["home"]) if Path(given["home"]).is_dir() else Path.cwd()
    return _built(apply_overrides(given["spec"], overrides), home, origin)


def _built(document: dict[str, Any], home: Path, origin: object) -> Spec:
    try:
        return _build(document, home)
    except InputError as error:
        raise InputError("\n".join(f"{origin}: {line}" for line in str(error).splitlines())) from None


def _build(document: dict[str, Any], home: Path) -> Spec:
    sections = validated(_Sections, document)
    import_plugins(sections.plugins)
    settings = dict(sections.benchmark)
    if sections.scopes is not None:
        if "scopes" in settings:
            raise InputError("scopes: it also stands under benchmark. Keep one.")
        settings["scopes"] = sections.scopes
    if "name" not in settings:
        raise InputError(f"benchmark.name: missing. {suggest('', benchmarks())}")
    kind = pick(benchmarks(), str(settings.pop("name")), "benchmark")
    settings |= {
        key: str(home / Path(settings[key]).expanduser())
        for key in kind.folders
        if isinstance(settings.get(key), str)
    }
    benchmark = validated(kind, settings, "benchmark")
    finetune = validated(
        Finetune, {**benchmark.defaults.get("finetune", {}), **(sections.finetune or {})}, "finetune"
    )
    models = [model.settled(home, finetuned=sections.finetune is False) for model in sections.models]
    converted = {model.name: CONVERSIONS[model.name] for model in models if model.name in CONVERSIONS}
    audit = sections.audit
    if sections.select.worst_case and audit.trials in (None, "chosen"):
        audit = audit.model_copy(update={"trials": "front"})
    spec = Spec(
        name=sections.name,
        benchmark=benchmark,
        models=[model.model_copy(update={"name": converted.get(model.name, model.name)}) for model in models],
        finetune=finetune,
        spaces=[
            _space(name, entries or {}, benchmark, finetune, home)
            for name, entries in sections.methods.items()
        ],
        seeds=list(dict.fromkeys(sections.seeds)),
        search=sections.search,
        select=sections.select,
        resources=sections.resources,
        mlflow=sections.mlflow,
        home=home,
        audit=audit,
        document=document,
        plugins=tuple(sections.plugins),
        notices=tuple(
            f"{name} is loaded as {new}, its conversion for transformers." for name, new in converted.items()
        ),
    )
    _check_whole(spec)
    return spec


def _space(name: str, entries: dict[str, Any], benchmark: Benchmark, finetune: Finetune, home: Path) -> Space:
    known = methods()
    # The papers write GA-Diff and GA+KL.
    method = pick(known, name if name in known else re.sub(r"[_+ ]", "-", name.lower()), "method")

    def located(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [located(key, item) for item in value]
        if not isinstance(value, str):
            return value
        if not (path := home / Path(value).expanduser()).is_file():
            raise InputError(f"methods.{method.name}.{key}: {path} is no file.")
        return str(path)

    entries = {key: located(key, value) if key in method.files else value for key, value in entries.items()}
    # A variant of fine-tuning is comparable with Vanilla only on Vanilla's settings.
    inherited = finetune.model_dump(exclude={"seed"}) if issubclass(method, Supervised) else {}
    space = Space.parse(method, {**inherited, **benchmark.defaults.get(method.name, {}), **entries})
    for setting in space.extremes():
        if objection := setting.objection(benchmark):
            raise InputError(f"methods.{method.name} cannot run here: {objection}")
    return space


def _check_whole(spec: Spec) -> None:
    for space in spec.spaces:
        sampled = [name for name, axis in space.swept.items() if isinstance(axis, Distribution)]
        if sampled and spec.search.algorithm == "grid":
            raise InputError(
                f"methods.{space.method.name}.{sampled[0]}: a grid cannot sample a distribution. "
                "List its values, or add search: {algorithm: optuna, trials: 20}."
            )
    for model in spec.models:
        spec.resources_for(model)
    for data in spec.benchmark.data:
        if data.path and is_address(data.path):
            require_plain_address(data.path)
    for model in (model for model in spec.models if not model.has_base):
        lacks = f"models: {model.label} is a whole fine-tuned checkpoint, so there is no Base"
        if spec.benchmark.has_retrain:
            raise InputError(
                f"{lacks} to train Retrain from. Set benchmark.retrain: false, or give an adapter."
            )
        for method in (space.method for space in spec.spaces):
            if method.starts_from == "base" or method.needs_base:
                raise InputError(
                    f"{lacks} for {method.name} to {'follow' if method.needs_base else 'start from'}."
                )
    if spec.trial_count > MOST_TRIALS:
        raise InputError(
            f"methods: the sweep has {spec.trial_count:,} trials, and the limit is {MOST_TRIALS:,}. "
            "Shorten the lists, or sample them with search: {algorithm: random, trials: N}."
        )
    for key, labels, mend in (
        ("methods", [space.method.name for space in spec.spaces], "List it once."),
        ("models", [model.label for model in spec.models], "List it once."),
        (
            "benchmark.data",
            [data.label for data in spec.benchmark.data],
            "Tell them apart: {path: ..., name: ...}.",
        ),
    ):
        if twice := [label for label in labels if labels.count(label) > 1]:
            raise InputError(f"{key}: '{twice[0]}' stands twice. {mend}")
