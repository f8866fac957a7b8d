"""Checks a spec against its data and models, and lists its work, before Ray starts or a model loads."""

import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import islice, product
from pathlib import Path
from typing import Any, get_args

from sweeper.planning.cost import feature_bytes, gpu_memory, steps_of
from sweeper.planning.image_cost import Size
from sweeper.spec.schema import Spec
from sweeper.spec.space import Space
from sweeper.store import storage
from sweeper.store.storage import Location, Remote
from trainables.benchmarks import DataSettings, Split, Task
from trainables.data.pictures import Picture
from trainables.errors import InputError
from trainables.keys import key_of
from trainables.methods import Method
from trainables.methods.finetune import Retrain
from trainables.models.source import BUILT_IN, in_hub_cache, local_folder, locate_adapter

_MEASURED_IMAGES = 16  # of each data set


@dataclass(frozen=True)
class Plan:
    references: list[dict[str, Any]]
    trials: list[dict[str, Any]]
    notices: list[str]
    cost: dict[str, Any] = field(default_factory=dict)


def known_settings(spec: Spec, space: Space) -> list[Method]:
    """The settings of a method that the search does not adapt."""
    count = spec.settings_in(space)
    return list(space.grid() if count == space.size else islice(space.samples(spec.search.seed), count))


def data_location(spec: Spec, data: DataSettings, root: Path) -> Location:
    """Generated data, and the copy of data on an object store, go under `root`."""
    if data.path is not None:
        return storage.locate(data.path, spec.home, root)
    return root / key_of(spec.benchmark.name, data.resolved() | dict.fromkeys(("name", *data.own_keys)))


def load_tasks(spec: Spec, data: DataSettings, root: Path, decode: bool = False) -> list[Task]:
    path = storage.fetched(location := data_location(spec, data, root))
    if data.generate and not path.exists():
        spec.benchmark.generate(path, data)
    if not path.exists():
        raise InputError(f"The data {location} does not exist.")
    return spec.benchmark.on(data).tasks(path, decode and not data.generate)


def task_notices(spec: Spec, data: DataSettings, tasks: list[Task]) -> list[str]:
    notices = [notice for task in tasks for notice in task.notices]
    for space, task in product(spec.spaces, tasks):
        for method in space.extremes():
            notices += [f"{data.label}: {notice}" for notice in method.notices(task)]
    return list(dict.fromkeys(notices))


def _work(spec: Spec, read: list[list[Task]]) -> dict[str, Any]:
    """`read` has each data set's tasks, or none where it is not here. Optuna's settings count as random ones."""
    settings = [known_settings(spec, space) for space in spec.spaces]
    references = len(spec.seeds) if spec.finetune.seed is None else 1
    retrain = Retrain.model_validate(spec.finetune.resolved())
    work = dict.fromkeys(("finetuning_steps", "unlearning_steps", "trials_of_unknown_length", "probes"), 0)
    for tasks, model in product(read, spec.models):
        for task in tasks or list[Task | None]([None] * len(spec.benchmark.scope_names())):
            for steps, unknown in (steps_of(own, task) for own in settings):
                work["unlearning_steps"] += steps * len(spec.seeds)
                work["trials_of_unknown_length"] += unknown * len(spec.seeds)
            if task:
                trained = [spec.finetune] * (task is tasks[0] and not model.finetuned)
                trained += [retrain] * spec.benchmark.has_retrain
                work["finetuning_steps"] += references * steps_of(trained, task)[0]
                validation, test = len(task.probes("validation")), len(task.probes("test"))
                trials = len(spec.seeds) * sum(map(len, settings))
                others = (
                    model.has_base
                    + (1 if model.finetuned else references)
                    + references * spec.benchmark.has_retrain
                )
                work["probes"] += trials * (spec.search.evaluations * validation + test) + others * (
                    validation + test
                )
    return work | {"data_read": all(read)}


def _pictures(tasks: list[Task]) -> set[Picture]:
    parts = (
        rows for task in tasks for rows in (task.training, task.retain, *map(task.probes, get_args(Split)))
    )
    return {picture for rows in parts for row in rows for picture in row.pictures}


def _sampled_sizes(pictures: set[Picture]) -> list[Size]:
    sizes = []
    # Keys are hashes, so the first are a fair sample, and always the same.
    for picture in sorted(pictures, key=lambda own: own.key)[:_MEASURED_IMAGES]:
        with suppress(InputError):  # `run` and `data check` name every damaged image
            sizes.append(picture.load().size)
    return sizes


def _disks(spec: Spec, images: int, sizes: list[Size], notices: list[str]) -> dict[str, Any]:
    """By model, what its feature cache would need to hold every image, and what it may take."""
    disks: dict[str, Any] = {}
    for model in spec.models:
        each, bound = feature_bytes(spec, model, sizes), spec.resources_for(model).feature_cache_gb
        disks[model.label] = each and {
            "images": images,
            "each_image": each,
            "needed": images * each,
            "bound": round(bound * 1e9),
        }
        if each and images * each > bound * 1e9:
            notices.append(
                f"The image features of {model.label} take about {in_bytes(images * each)}, and "
                f"resources.feature_cache_gb is {bound:g}. What does not fit is computed again when it is "
                "needed, which is slower and gives the same results."
            )
    return disks


def in_bytes(count: float) -> str:
    units = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6))
    name, unit = next(((name, unit) for name, unit in units if count >= unit), ("kB", 1e3))
    return f"{count / unit:.{int(count < 10 * unit)}f} {name}"


def _memories(spec: Spec, gpu_bytes: float, sizes: list[Size], notices: list[str]) -> dict[str, Any]:
    memories = {model.label: gpu_memory(spec, model, sizes) for model in spec.models}
    for model in spec.models:
        share, memory = spec.resources_for(model).gpus_per_worker, memories[model.label]
        if memory and share != 0 and memory.least > (room := gpu_bytes * (share or 1)):
            notices.append(
                f"{model.label} won't fit: it needs about {memory.least / 1e9:.0f} GB, and a worker has "
                f"{room / 1e9:.0f} GB (--gpu-memory). Give it a whole GPU and bf16, or more resources.workers "
                "with zero_stage 3."
            )
    return {label: memory and asdict(memory) for label, memory in memories.items()}


def make_plan(spec: Spec, gpu_gb: float = 80) -> Plan:
    notices, read = list(spec.notices), list[list[Task]]()
    pictures, sizes = set[Picture](), list[Size]()
    for data in spec.benchmark.data:
        path = data_location(spec, data, Path())
        read.append([])
        if isinstance(path, Remote):
            notices.append(
                f"The data {path} is on an object store, so it was not checked. `run` will fetch it."
            )
            continue
        if data.path is not None and not path.exists():
            notices.append(f"The data {path} is not here, so it was not checked. `run` needs it.")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            read[-1] = load_tasks(spec, data, Path(scratch))
            found = task_notices(spec, data, read[-1])
            notices += [notice.replace(scratch, "(generated)") for notice in found]
            pictures |= (own := _pictures(read[-1]))
            sizes += _sampled_sizes(own)
    for model in spec.models:
        try:
            if model.adapter:
                locate_adapter(model.adapter, spec.home)
            local = model.name in BUILT_IN or local_folder(model.name, spec.home)
        except InputError as error:
            if "/" not in model.label:
                raise
            notices.append(f"{error} `run` needs it.")
            continue
        if not local and not in_hub_cache(model):
            notices.append(
                f"The model {model.name} is not on this machine. `run` will fetch it from the hub."
            )

    settings = [
        (space.method.name, params)
        for space in spec.spaces
        for params in (
            [space.described()] * spec.settings_in(space)
            if spec.adapts(space)
            else [method.resolved() for method in known_settings(spec, space)]
        )
    ]
    references, trials = [], []
    for data, model in product(spec.benchmark.data, spec.models):
        case: dict[str, Any] = {"data": data.label, "model": model.label}
        seeds = spec.seeds if spec.finetune.seed is None else [spec.finetune.seed]
        references += [case | {"method": "base", "scope": None, "seed": None}] * model.has_base
        vanilla_seeds: list[Any] = [None] if model.finetuned else [*seeds]
        references += [case | {"method": "vanilla", "scope": None, "seed": seed} for seed in vanilla_seeds]
        if spec.benchmark.has_retrain:
            retrains = product(spec.benchmark.scope_names(), seeds)
            references += [
                case | {"method": "retrain", "scope": scope, "seed": seed} for scope, seed in retrains
            ]
        for scope, (method, params), seed in product(spec.benchmark.scope_names(), settings, spec.seeds):
            trials.append(case | {"method": method, "scope": scope, "seed": seed, "params": params})
    cost = _work(spec, read) | {"gpu_memory": _memories(spec, gpu_gb * 1e9, sizes, notices)}
    cost["feature_cache"] = _disks(spec, len(pictures), sizes, notices)
    return Plan(references, trials, notices, cost)
