"""Finds a spec's data and models, and pairs them into cases. Everything here can refuse the spec."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import get_args

from sweeper.planning.tasks import data_location, load_tasks, task_notices
from sweeper.planning.units import Case, UsersVanilla
from sweeper.spec.schema import ModelEntry, Spec
from sweeper.store import storage
from sweeper.store.folder import RunFolder
from sweeper.store.storage import Location, Remote
from trainables.benchmarks import DataSettings, Split, Task
from trainables.errors import InputError
from trainables.models.checks.skeleton import check_general
from trainables.models.given.checkpoint import is_checkpoint
from trainables.models.locating import locate, locate_adapter
from trainables.models.precision import given_precision
from trainables.models.refusals import check_adapter
from trainables.models.source import BUILT_IN, Source


def make_cases(
    spec: Spec, folder: RunFolder, on_gpu: Mapping[str, bool], warn: Callable[[str], None]
) -> list[Case]:
    """Return the cases model by model, so that a worker's backbone serves as many trials in a row as it can.

    Args:
        spec: The sweep.
        folder: Its run folder, which gets the generated data.
        on_gpu: For each model, whether it runs on GPUs. That decides its precision.
        warn: It hears each notice once.
    """
    data_sets = [(data, load_tasks(spec, data, folder.data, decode=True)) for data in spec.benchmark.data]
    locations = [_share_with_workers(spec, data, folder) for data in spec.benchmark.data]
    new_case = partial(Case, folder=folder, has_retrain=spec.benchmark.has_retrain, first_seed=spec.seeds[0])
    cases = []
    notices: list[str] = []
    for model in spec.models:
        source, given, files = _find_model(spec, model, folder, on_gpu[model.label], notices)
        for (data, tasks), location in zip(data_sets, locations, strict=True):
            if given:
                precision = partial(given_precision, source, given.adapters)
                tasks = [task.already_learnt().for_given(given.adapters, precision) for task in tasks]
            notices += task_notices(spec, data, tasks)
            _refuse_images_for_text_model(model, source, data, tasks)
            needs = (location, *files)
            for task in tasks:
                case = new_case(
                    data.label, task, source.for_task(task), spec.finetune, given=given, needs=needs
                )
                cases.append(_with_exposure(case, spec))
    _refuse_twins(cases)
    for notice in dict.fromkeys(notices):
        warn(notice)
    return cases


def _find_model(
    spec: Spec, model: ModelEntry, folder: RunFolder, on_gpu: bool, notices: list[str]
) -> tuple[Source, UsersVanilla | None, list[Location]]:
    """Return a model's source, the user's fine-tuning of it if any, and the files that a worker needs."""
    adapter, key = None, ""
    if model.adapter:  # it comes first, since its base may take long to download
        adapter, key = locate_adapter(model.adapter, spec.home)
    source = locate(model, spec.home, storage.mirror(folder.models), on_gpu, spec.plugins)
    files: list[Location] = []
    if model.name in BUILT_IN:
        files.append(folder.models / source.version)
    elif source.path:
        files.append(source.path)
    given = None
    if adapter:
        notices += check_adapter(adapter, model, source.folder(), spec.resources_for(model).zero_stage)
        if is_checkpoint(adapter):
            source.require_base_of(adapter)
        source = source.with_processor_of(adapter)
        given = UsersVanilla(model.label, (adapter,), key)
        files.append(adapter)
    elif model.finetuned:
        given = UsersVanilla(model.label)
    needed_mlps = []
    for space in spec.spaces:
        for method in space.extremes():
            needed_mlps += [(method.name, tower) for tower in method.needs_mlps]
    check_general(source, needed_mlps)
    if not _sees_images(source):
        for method in [spec.finetune, *(method for space in spec.spaces for method in space.extremes())]:
            if method.needs_vision():
                name = getattr(method, "name", "finetune")
                raise InputError(f"{name} changes a model's vision side, and {model.label} has none.")
    return source, given, files


def _sees_images(source: Source) -> bool:
    return (
        source.name in BUILT_IN or source.family_class().sees_images
    )  # a built-in one may have no files yet


def _refuse_images_for_text_model(
    model: ModelEntry, source: Source, data: DataSettings, tasks: list[Task]
) -> None:
    if _sees_images(source):
        return
    for task in tasks:
        rows = chain(task.training, task.retain, *map(task.probes, get_args(Split)))
        if any(row.pictures for row in rows):
            raise InputError(
                f"{data.label} has images, and {model.label} is a language model that reads none."
            )


def _refuse_twins(cases: list[Case]) -> None:
    first: dict[object, Case] = {}
    for case in cases:
        twin = first.setdefault((case.key, case.given and case.given.key), case)
        if twin is not case:
            raise InputError(
                f"{twin.model} on {twin.data} and {case.model} on {case.data} are the same. Keep one."
            )


def _with_exposure(case: Case, spec: Spec) -> Case:
    """Return the case with the spec's count of people, if its benchmark has one."""
    # A task that has only `secrets` can be audited, and is not counted.
    has_subjects = type(case.task).subjects is not Task.subjects
    if spec.exposure.count and has_subjects and case.subjects and case.subjects.ids:
        return replace(case, exposure=spec.exposure, by_exposure=spec.select.by == "exposure")
    if (spec.document.get("select") or {}).get("by") == "exposure":
        raise InputError(
            f"select.by: {spec.benchmark.name} cannot count people on {case.data}. Choose by leak."
        )
    return case


def _share_with_workers(spec: Spec, data: DataSettings, folder: RunFolder) -> Location:
    """Return where workers find the data, uploading generated data if the run folder is on an object store."""
    location = data_location(spec, data, folder.data)
    if not isinstance(folder.path, Remote):
        return storage.mirror(location)  # what came from a store now lies in the shared run folder
    if data.generate:
        target = folder.path / "data" / location.name
        if storage.sizes(target) != storage.sizes(storage.mirror(location)):
            storage.upload(storage.mirror(location), target)
        return target
    return location
