"""Reads a finished sweep's data again, for the questions behind its saved answers."""

from collections.abc import Collection
from pathlib import Path

from analysis.sweep import Case
from sweeper.planning.tasks import data_location, load_tasks
from sweeper.spec.loading import load_saved_spec
from sweeper.spec.schema import Spec
from sweeper.store import storage
from sweeper.store.folder import SAVED_SPEC, RunFolder
from sweeper.store.storage import Remote
from trainables.benchmarks import Split, Task
from trainables.errors import InputError


def saved_spec(folder: RunFolder, case: Case) -> Spec:
    return load_saved_spec(folder.result(SAVED_SPEC), [], folder.path, case.sweep.manifest.get("folder"))


def saved_task(folder: RunFolder, case: Case, split: Split, keys: Collection[str], scratch: Path) -> Task:
    """Return the case's task whose probes have one of these keys. Its images may lie in `scratch`."""
    spec = saved_spec(folder, case)
    for data in (data for data in spec.benchmark.data if data.label == case.data):
        location = data_location(spec, data, folder.data)
        if isinstance(location, Remote) and not location.mirror.exists():
            raise InputError(f"{location} is on an object store, and was not fetched.")
        # Generated data that is gone is made again, but not in the run folder, which is only read.
        root = folder.data if storage.mirror(location).exists() else scratch
        for task in load_tasks(spec, data, root):
            for variant in (task, task.already_learnt()):
                if variant.scope == case.scope and variant.key(split) in keys:
                    return variant
            if task.facts.get("rules") != case.facts.get("rules"):
                raise InputError("An earlier release asked other questions. `sweeper audit` asks today's.")
    raise InputError(f"{case.data} or its probes have changed since these answers were given.")
