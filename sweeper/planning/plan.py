"""Checks a spec against its data and models, and lists its work, before Ray starts or a model loads."""

import json
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, get_args

from sweeper.planning.cost import Disk, Memory, feature_bytes, format_bytes, gpu_memory
from sweeper.planning.hours import ASSUMPTION, Hours, gpu_hours
from sweeper.planning.image_cost import Size
from sweeper.planning.offload import offload_memory
from sweeper.planning.tasks import data_location, load_tasks, task_notices
from sweeper.planning.work import Work, count_work, list_work
from sweeper.spec.schema import ModelEntry, Spec, known_settings
from sweeper.store.storage import Remote
from trainables.benchmarks import DataSettings, Split, Task
from trainables.data.pictures import Picture
from trainables.errors import InputError
from trainables.models.locating import adapter_folder, check_checkpoint, local_folder
from trainables.models.refusals import check_adapter
from trainables.models.source import BUILT_IN

_MEASURED_IMAGES = 16  # of each data set


@dataclass(frozen=True)
class PlannedRun:
    data: str
    model: str
    method: str
    scope: str | None
    seed: int | None


@dataclass(frozen=True)
class PlannedTrial(PlannedRun):
    params: dict[str, Any]


@dataclass
class Plan:
    notices: list[str]
    references: list[PlannedRun] = field(default_factory=list)
    trials: list[PlannedTrial] = field(default_factory=list)
    work: Work = field(default_factory=Work)
    # By model. None stands for a model of unknown size.
    gpu_memory: dict[str, Memory | None] = field(default_factory=dict)
    offload_memory: dict[str, int | None] = field(default_factory=dict)  # bytes of the host's, for a trial
    feature_cache: dict[str, Disk | None] = field(default_factory=dict)
    gpu_hours: dict[str, Hours | None] = field(default_factory=dict)  # also None without the data

    def to_json(self) -> str:
        cost = vars(self.work) | {"gpu_memory": self.gpu_memory, "feature_cache": self.feature_cache}
        cost |= {"offload_memory": self.offload_memory}
        cost |= {"gpu_hours": self.gpu_hours, "gpu_hours_assume": ASSUMPTION}
        return json.dumps({"references": self.references, "trials": self.trials, "cost": cost}, default=vars)


def make_plan(spec: Spec, gpu_gb: float = 80, tasks: list[Task] | None = None) -> Plan:
    """`tasks` are those of the spec's only data set, where the caller has read it already."""
    plan = Plan(list(spec.notices))
    data_sets = []
    pictures: set[Picture] = set()
    sizes: list[Size] = []
    for data in spec.benchmark.data:
        with tempfile.TemporaryDirectory() as scratch:
            data_sets.append(_read_data(spec, data, Path(scratch), plan.notices, tasks))
            found = _pictures(data_sets[-1])
            pictures |= found
            sizes += _sample_sizes(found)
    for model in spec.models:
        plan.notices += _check_model(spec, model)

    settings = [(space, known_settings(spec, space)) for space in spec.spaces]
    # Optuna's settings are not known yet: they cost as random ones do, and are listed as their space.
    workloads = list_work(spec, [method for _, methods in settings for method in methods], data_sets)
    plan.work = count_work(list(workloads.values()), data_read=all(data_sets))
    listed = []
    for space, methods in settings:
        described = space.describe() if spec.picks(space) else None
        listed += [(space.method.name, described or method.parameters()) for method in methods]
    for data, model in product(spec.benchmark.data, spec.models):
        plan.references += _references(spec, data, model)
        for scope, (name, params), seed in product(spec.benchmark.scope_names(), listed, spec.seeds):
            plan.trials.append(PlannedTrial(data.label, model.label, name, scope, seed, params))

    for model in spec.models:
        hours = gpu_hours(spec, model, workloads[model.label], sizes) if plan.work.data_read else None
        plan.gpu_hours[model.label] = hours
    _add_memory(plan, spec, sizes, gpu_gb)
    if pictures or not plan.work.data_read:
        _add_disk(plan, spec, sizes, len(pictures))
    return plan


def _read_data(
    spec: Spec, data: DataSettings, scratch: Path, notices: list[str], tasks: list[Task] | None
) -> list[Task]:
    """Return the data set's tasks, or none if it is not on this machine."""
    path = data_location(spec, data, Path())
    if isinstance(path, Remote):
        notices.append(f"The data {path} is on an object store, so it was not checked. `run` will fetch it.")
        return []
    if data.path is not None and not path.exists():
        notices.append(f"The data {path} is not here, so it was not checked. `run` needs it.")
        return []
    tasks = tasks or load_tasks(spec, data, scratch)
    notices += [notice.replace(str(scratch), "(generated)") for notice in task_notices(spec, data, tasks)]
    return tasks


def _pictures(tasks: list[Task]) -> set[Picture]:
    examples = [example for task in tasks for example in task.training + task.retain]
    examples += [probe for task, split in product(tasks, get_args(Split)) for probe in task.probes(split)]
    return {picture for example in examples for picture in example.pictures}


def _sample_sizes(pictures: set[Picture]) -> list[Size]:
    sizes = []
    # Keys are hashes, so the first are a fair sample, and always the same.
    for picture in sorted(pictures, key=lambda picture: picture.key)[:_MEASURED_IMAGES]:
        with suppress(InputError):  # `run` and `data check` name every damaged image
            sizes.append(picture.load().size)
    return sizes


def _check_model(spec: Spec, model: ModelEntry) -> list[str]:
    """Refuse a model whose files cannot run, and return a notice if they are not on this machine."""
    notices = []
    base = adapter = None
    try:
        if model.adapter:
            adapter = adapter_folder(model.adapter, spec.home)
        folder = local_folder(model.name, spec.home)
        if folder and not any(folder.glob("*config.json")):  # as a mount point may be, away from the cluster
            raise InputError(f"The model folder {folder} has no readable config.json.")
    except InputError as error:
        if "/" not in model.label:  # a misspelt name, and no path that another machine may have
            raise
        notices.append(f"{error} `run` needs it.")
    else:
        base = check_checkpoint(model, spec.home)
        if base is None and model.name not in BUILT_IN:
            notices.append(
                f"The model {model.name} is not on this machine. `run` will fetch it from the hub."
            )
    if adapter:
        notices += check_adapter(adapter, model, base, spec.resources_for(model).zero_stage)
    return notices


def _references(spec: Spec, data: DataSettings, model: ModelEntry) -> list[PlannedRun]:
    seeds = spec.seeds if spec.finetune.seed is None else [spec.finetune.seed]
    runs: list[tuple[str, str | None, int | None]] = [("base", None, None)] if model.has_base else []
    runs += [("vanilla", None, None)] if model.finetuned else [("vanilla", None, seed) for seed in seeds]
    if spec.benchmark.has_retrain:
        runs += product(["retrain"], spec.benchmark.scope_names(), seeds)
    return [PlannedRun(data.label, model.label, *run) for run in runs]


def _add_memory(plan: Plan, spec: Spec, sizes: list[Size], gpu_gb: float) -> None:
    for model in spec.models:
        memory = plan.gpu_memory[model.label] = gpu_memory(spec, model, sizes)
        plan.offload_memory[model.label] = offload_memory(spec, model)
        share = spec.resources_for(model).gpus_per_worker
        worker_gb = gpu_gb * (share or 1)
        if memory and share != 0 and memory.least > worker_gb * 1e9:
            advice = "Give it a whole GPU and bf16, or more resources.workers with zero_stage 3."
            if spec.full_weight_towers:
                advice = (
                    "`weights: full` takes most of it: use offload with zero_stage 3, or `weights: adapter`."
                )
            plan.notices.append(
                f"{model.label} won't fit: it needs about {memory.least / 1e9:.0f} GB, and a worker has "
                f"{worker_gb:.0f} GB (--gpu-memory). {advice}"
            )


def _add_disk(plan: Plan, spec: Spec, sizes: list[Size], images: int) -> None:
    for model in spec.models:
        image_bytes = feature_bytes(spec, model, sizes)
        bound_gb = spec.resources_for(model).feature_cache_gb
        disk = Disk(images, image_bytes, images * image_bytes, round(bound_gb * 1e9)) if image_bytes else None
        plan.feature_cache[model.label] = disk
        if disk and disk.needed > disk.bound:
            plan.notices.append(
                f"The image features of {model.label} take about {format_bytes(disk.needed)}, and "
                f"resources.feature_cache_gb is {bound_gb:g}. What does not fit is computed again when it is "
                "needed, which is slower and gives the same results."
            )
