"""Checks a spec against its data and models, and lists its work, before Ray starts or a model loads."""

import tempfile
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

from sweeper import storage
from sweeper.space import Space
from sweeper.spec import Spec
from sweeper.storage import Location, Remote
from trainables.benchmarks import DataSettings, Task
from trainables.errors import InputError
from trainables.keys import key_of
from trainables.methods import Method
from trainables.models.source import BUILT_IN, in_hub_cache, local_folder, locate_adapter


@dataclass(frozen=True)
class Plan:
    references: list[dict[str, Any]]
    trials: list[dict[str, Any]]
    notices: list[str]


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


def make_plan(spec: Spec) -> Plan:
    notices = list(spec.notices)
    for data in spec.benchmark.data:
        path = data_location(spec, data, Path())
        if isinstance(path, Remote):
            notices.append(
                f"The data {path} is on an object store, so it was not checked. `run` will fetch it."
            )
            continue
        if data.path is not None and not path.exists():
            notices.append(f"The data {path} is not here, so it was not checked. `run` needs it.")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            found = task_notices(spec, data, load_tasks(spec, data, Path(scratch)))
            notices += [notice.replace(scratch, "(generated)") for notice in found]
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
    return Plan(references, trials, notices)
