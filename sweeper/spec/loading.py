"""Turns a spec file into a `Spec`, and refuses whatever can be refused without the data or the models."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

from sweeper.spec.code import code_of_spec
from sweeper.spec.consent import remember_as_own
from sweeper.spec.saved import find_home, read_saved
from sweeper.spec.schema import Sections, Select, Spec, known_settings
from sweeper.spec.space import Distribution, Space, name_point
from sweeper.spec.validation import is_address, require_plain_address, validate
from sweeper.spec.yaml_file import MAX_SPEC_BYTES, apply_overrides, apply_profile, parse_yaml
from trainables.benchmarks import Benchmark, benchmarks
from trainables.data.text import read_text
from trainables.errors import InputError, suggest
from trainables.methods import GradientMethod, methods
from trainables.methods.finetune import Finetune, Supervised
from trainables.models.conversions import CONVERSIONS, converted
from trainables.plugins import load_plugins
from trainables.registry import pick
from trainables.scaling.points import ScaleAndStop

_MAX_TRIALS = 100_000
_SAMPLING = ("random", "optuna", "front")  # the searches that can draw from a distribution
_MAX_CASES = 1000  # each has its references, its figures and a section of the report
# Each of these takes work to check, or multiplies every trial's attacks.
_MAX_ENTRIES = 100
# Not imported from `analysis`: `sweeper.run` loads specs in the user's process, which may have another `analysis`.
RESULT_COLUMNS = frozenset(
    "trial setting status data model method scope seed leak utility val_leak val_utility chosen best_of_method "
    "on_front steps_done reason flags based_on seeds label leak_low leak_high utility_low utility_high "
    "exposed val_exposed exposed_people people_count familiarity attacks attacked val_utility_noise best_attack "
    "false_alarm_rate best_attack_people best_attack_control train_seconds validation_seconds exposed_low "
    "exposed_high".split()
)


def shipped_specs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(resources.files("search_spaces"))).glob("*.yaml"))}


def load_spec(name: str | Path, overrides: Sequence[str] = (), profile: str | None = None) -> Spec:
    """Read a spec file, or the shipped spec of that name. A shipped spec's paths start at the working folder."""
    path = Path(name).expanduser()
    home = path.absolute().parent
    if not path.is_file():
        shipped = shipped_specs()
        if str(name) not in shipped:
            raise InputError(f"'{name}' is neither a file nor a shipped spec. {suggest(str(name), shipped)}")
        path = shipped[str(name)]
        home = Path.cwd()
    notices: list[str] = []
    document = parse_yaml(read_text(path, notices, MAX_SPEC_BYTES), name)
    if not isinstance(document, dict):
        raise InputError(f"{name} should be a YAML mapping with the keys benchmark, models and methods.")
    document = apply_overrides(apply_profile(document, profile, name), overrides)
    remember_as_own(code_of_spec(document, home))  # to name a spec is to consent to its code
    spec = spec_of(document, home, name, path.stem)
    return replace(spec, notices=(*notices, *spec.notices))


def spec_of(document: dict[str, Any], home: Path, origin: object, default_name: str = "sweep") -> Spec:
    """Check a spec's document, whose paths start at `home`. Errors name its `origin`."""
    document = {"name": default_name} | {key: value for key, value in document.items() if value is not None}
    with _errors_naming(origin):
        spec = _build(document, home)
        for space in spec.spaces:
            _check_points(spec, space)
    return spec


def load_saved_spec(
    saved: bytes, overrides: Sequence[str], folder: object, former_folder: str | None = None
) -> Spec:
    """Read a run folder's spec, which runs its plugins: `require_consent` comes first.

    `former_folder` is where the folder lay when its results were written.
    """
    for override in overrides:
        if not re.match(r"\s*(audit|exposure|resources)[.=]", override):
            raise InputError(
                f"--set {override}: only `audit`, `exposure` and `resources` can be changed here."
            )
    document, home = read_saved(saved, folder)
    home = find_home(document, home, folder, former_folder)
    if overrides:
        in_folder = code_of_spec(document, home)
        document = apply_overrides(document, overrides)
        remember_as_own(code for code in code_of_spec(document, home) if code not in in_folder)
    try:
        with _errors_naming(folder):
            return _build(document, home)
    except InputError as error:
        if overrides:
            raise
        raise InputError(
            f"{error}\nThat is in spec-as-given.json. Run the sweep again to write it anew."
        ) from None


@contextmanager
def _errors_naming(origin: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError("\n".join(f"{origin}: {line}" for line in str(error).splitlines())) from None


def _build(document: dict[str, Any], home: Path) -> Spec:
    sections = validate(Sections, document)
    plugins = load_plugins(sections.plugins, home)
    benchmark = _benchmark(sections, home)
    _check_lengths(sections, benchmark)
    finetune_keys = {**benchmark.defaults.get("finetune", {}), **(sections.finetune or {})}
    finetune = validate(Finetune, finetune_keys, "finetune")
    models = [model.normalise(home, finetuned=sections.finetune is False) for model in sections.models]
    audit = sections.audit
    names = [model.name for model in (*models, audit.base) if model]
    renamed = {name: CONVERSIONS[name] for name in names if name in CONVERSIONS}
    models = list(map(converted, models))
    audit = audit.model_copy(update={"base": audit.base and converted(audit.base)})
    notices = (f"{old} is loaded as {new}, its conversion for transformers." for old, new in renamed.items())
    if sections.select.worst_case and audit.trials in (None, "chosen"):
        audit = audit.model_copy(update={"trials": "front"})
    if sections.inference == "plain":
        plain = {"inference": "plain"}
        models = [model.model_copy(update=plain) for model in models]
        audit = audit.model_copy(update={"base": audit.base and audit.base.model_copy(update=plain)})
    harness = sections.harness
    if harness and harness.include_path:
        harness = harness.model_copy(
            update={"include_path": str(home / Path(harness.include_path).expanduser())}
        )
    spaces = [_space(name, keys or {}, benchmark, finetune, home) for name, keys in sections.methods.items()]
    spec = Spec(
        name=sections.name,
        benchmark=benchmark,
        models=models,
        finetune=finetune,
        spaces=spaces,
        seeds=list(dict.fromkeys(sections.seeds)),
        search=sections.search,
        select=_select(sections),
        exposure=sections.exposure,
        resources=sections.resources,
        mlflow=sections.mlflow,
        home=home,
        audit=audit,
        harness=harness,
        document=document,
        plugins=plugins,
        notices=tuple(notices),
    )
    _check_size(spec)  # first, since the other checks take time for each value
    for space in spaces:
        _check_space(space, benchmark)
    _check_across_sections(spec)
    return spec


def _check_lengths(sections: Sections, benchmark: Benchmark) -> None:
    lists: dict[str, Sized] = {
        "models": sections.models,
        "benchmark.data": benchmark.data,
        "exposure.rates": sections.exposure.rates,
        "exposure.steps": sections.exposure.steps,
        "exposure.knows": sections.exposure.knows,
        "exposure.trains": sections.exposure.trains,
        "exposure.gains": sections.exposure.gains,
        "exposure.weights": sections.exposure.weights,
    }
    for key, entries in lists.items():
        if len(entries) > _MAX_ENTRIES:
            raise InputError(f"{key}: it has {len(entries):,} entries, and the limit is {_MAX_ENTRIES}.")


def _check_size(spec: Spec) -> None:
    if spec.case_count > _MAX_CASES:
        raise InputError(
            f"the data sets, models and scopes make {spec.case_count:,} combinations, and the limit is "
            f"{_MAX_CASES:,}. Split the sweep."
        )
    endless = spec.search.budget is None and any(space.size == math.inf for space in spec.spaces)
    if not endless and spec.trial_count > _MAX_TRIALS:  # a grid over a distribution has its own message
        raise InputError(
            f"methods: the sweep has {spec.trial_count:,} trials, and the limit is {_MAX_TRIALS:,}. "
            "Shorten the lists, or sample them with search: {algorithm: random, trials: N}."
        )
    vanillas = spec.case_count * len(spec.seeds)
    if vanillas > _MAX_TRIALS:  # only a spec without methods gets this far
        raise InputError(
            f"seeds: they make {vanillas:,} runs over the data sets, models and scopes, and the limit is "
            f"{_MAX_TRIALS:,}."
        )


def _select(sections: Sections) -> Select:
    """Return the `select` section, which goes by leak where another key rules exposure out."""
    select = sections.select
    if select.by == "leak" or (sections.exposure.count and not select.worst_case):
        return select
    if "by" in select.model_fields_set:
        other = (
            "select.worst_case, which chooses by the audit" if select.worst_case else "exposure.count: false"
        )
        raise InputError(f"select.by: exposure does not go with {other}. Keep one.")
    return select.model_copy(update={"by": "leak"})


def _benchmark(sections: Sections, home: Path) -> Benchmark:
    settings = dict(sections.benchmark)
    if sections.scopes is not None:
        if "scopes" in settings:
            raise InputError("scopes: it also stands under benchmark. Keep one.")
        settings["scopes"] = sections.scopes
    if "name" not in settings:
        raise InputError(f"benchmark.name: missing. {suggest('', benchmarks())}")
    benchmark_class = pick(benchmarks(), str(settings.pop("name")), "benchmark")
    for key in benchmark_class.folders:
        if isinstance(settings.get(key), str):
            settings[key] = str(home / Path(settings[key]).expanduser())
    return validate(benchmark_class, settings, "benchmark")


def _space(name: str, entries: dict[str, Any], benchmark: Benchmark, finetune: Finetune, home: Path) -> Space:
    known = methods()
    # The papers write GA-Diff and GA+KL.
    method = pick(known, name if name in known else re.sub(r"[_+ ]", "-", name.lower()), "method")
    section = f"methods.{method.name}"

    def locate(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [locate(key, item) for item in value]
        if not isinstance(value, str):
            return value
        path = home / Path(value).expanduser()
        if not path.is_file():
            raise InputError(f"{section}.{key}: {path} is no file.")
        return str(path)

    entries = {key: locate(key, value) if key in method.files else value for key, value in entries.items()}
    # A variant of fine-tuning is comparable with Vanilla only on Vanilla's settings.
    inherited = finetune.model_dump(exclude={"seed"}) if issubclass(method, Supervised) else {}
    return Space.parse(method, {**inherited, **benchmark.defaults.get(method.name, {}), **entries})


def _check_space(space: Space, benchmark: Benchmark) -> None:
    section = f"methods.{space.method.name}"
    extremes = space.extremes()
    for name, axis in space.swept.items():
        if (
            isinstance(axis, Distribution)
            and not axis.is_integer
            and isinstance(extremes[-1].parameters()[name], int)
        ):
            raise InputError(f"{section}.{name} is a whole number: use randint or lograndint.")
    clash = min(RESULT_COLUMNS.intersection(extremes[0].resolved()), default=None)
    if clash:
        raise InputError(f"{section}.{clash}: a result column has this name. Rename the parameter.")
    if all(setting.objection(benchmark) for setting in extremes):  # no one point is to blame
        raise InputError(f"{section} cannot run here: {extremes[0].objection(benchmark)}")


def _check_points(spec: Spec, space: Space) -> None:
    """Refuse values that are invalid only together, which the search would meet after the fine-tuning."""
    settings = space.survey(spec.search.seed) if spec.picks(space) else known_settings(spec, space)
    for setting in [*space.extremes(), *settings]:  # making a setting has run its validators
        objection = setting.objection(spec.benchmark)
        if objection:
            point = {name: setting.parameters()[name] for name in space.swept}
            raise InputError(f"methods.{space.method.name} cannot run here: {objection}{name_point(point)}")


def _check_across_sections(spec: Spec) -> None:
    for space in spec.spaces:
        for name, axis in space.swept.items():
            if isinstance(axis, Distribution) and spec.search.algorithm not in _SAMPLING:
                raise InputError(
                    f"methods.{space.method.name}.{name}: a {spec.search.algorithm} cannot sample a distribution. "
                    "List its values, or add search: {algorithm: optuna, trials: 20}."
                )
    for space in filter(spec.scales, spec.spaces):
        if clash := min(set(ScaleAndStop._fields).intersection(space.extremes()[0].resolved()), default=None):
            raise InputError(
                f"methods.{space.method.name}.{clash}: this search has a result column of that name. "
                "Rename the parameter."
            )
        if any(spec.resources_for(model).zero_stage == 3 for model in spec.models):
            raise InputError(
                "search: runs cannot be scaled under resources.zero_stage 3. Use stage 2, or a grid."
            )
    if spec.search.algorithm == "ladder" and spec.select.by != "exposure":
        raise InputError(
            "search.algorithm: a ladder stops once nobody is exposed, so it needs select.by: exposure."
        )
    if spec.search.algorithm == "ladder" and any(space.size > _MAX_TRIALS for space in spec.spaces):
        raise InputError(f"methods: a ladder's grid may have {_MAX_TRIALS:,} settings. Shorten the lists.")
    for data in spec.benchmark.data:
        if data.path and is_address(data.path):
            require_plain_address(data.path)
    for model in spec.models:
        if spec.resources_for(model).zero_stage == 3:
            _refuse_need_of_whole_weights(spec, model.label)
        if not model.has_base:
            _refuse_need_of_base(spec, model.label)
    _require_unique("methods", [space.method.name for space in spec.spaces], "List it once.")
    _require_unique("models", [model.label for model in spec.models], "List it once.")
    data_labels = [data.label for data in spec.benchmark.data]
    _require_unique("benchmark.data", data_labels, "Tell them apart: {path: ..., name: ...}.")


def _refuse_need_of_whole_weights(spec: Spec, model: str) -> None:
    for setting in (setting for space in spec.spaces for setting in space.extremes()):
        combines = isinstance(setting, GradientMethod) and setting.combines_gradients()
        if combines and setting.full_weight_towers():
            cause = "needs each weight's whole gradient"
        elif setting.rewrites_factors() and spec.finetune.weights == "full":
            cause = "needs the whole of Vanilla's change"
        else:
            continue
        raise InputError(
            f"resources.zero_stage: {model} has stage 3, which shards `weights: full`, and {setting.name} "
            f"{cause}. Use stage 2 with offload, or `weights: adapter`."
        )


def _refuse_need_of_base(spec: Spec, model: str) -> None:
    cause = f"models: {model} is a whole fine-tuned checkpoint, so there is no Base"
    advice = "Name the model that it was fine-tuned from as its `base`"
    if spec.benchmark.has_retrain:
        raise InputError(f"{cause} to train Retrain from. {advice}, or set benchmark.retrain: false.")
    if spec.exposure.gains:
        raise InputError(f"{cause} for exposure.gains to measure its change from. {advice}.")
    for space in spec.spaces:
        if space.method.needs_base:
            raise InputError(f"{cause} for {space.method.name} to follow. {advice}.")
        if space.method.starts_from == "base":
            raise InputError(f"{cause} for {space.method.name} to start from. {advice}.")
        if any(setting.vanilla_scale() != 1 for setting in space.extremes()):
            raise InputError(f"{cause} for {space.method.name} to scale it toward. {advice}, or set keep: 1.")
        if any(setting.rewrites_factors() for setting in space.extremes()):
            raise InputError(
                f"{cause} for {space.method.name} to find its change from. {advice}, or set weights: full."
            )


def _require_unique(key: str, labels: list[str], advice: str) -> None:
    for label, count in Counter(labels).items():
        if count > 1:
            raise InputError(f"{key}: '{label}' stands twice. {advice}")
