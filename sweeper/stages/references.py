"""Makes the references that are missing: a built-in Base, and each Vanilla and Retrain on Ray Train."""

import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from sweeper.outputs.display import Display
from sweeper.outputs.monitor import Monitor
from sweeper.planning.units import Unit
from sweeper.runtime.cluster.placement import ON_THE_HEAD
from sweeper.runtime.dispatch import Dispatch
from sweeper.runtime.request import Job
from sweeper.stages.run import Run
from sweeper.store import storage
from sweeper.store.storage import Location
from trainables.files import atomic_write, user_cache
from trainables.models.source import BUILT_IN, Source

_COMPLETE = "whole"  # a marker file that is written last, since a store takes a folder file by file


def make_references(run: Run) -> None:
    run.tracker.open()
    for case in run.cases:
        if case.source.name in BUILT_IN:
            provide_built_in(case.source, run.folder.models / case.source.version, run.display)
    untrained = {unit.id: unit for unit in run.references if not unit.trained}
    if untrained:
        _finetune_all(list(untrained.values()), run.dispatch, run.monitor)


def provide_built_in(source: Source, target: Location, display: Display) -> None:
    """Copy a built-in model into the run folder, since the run's adapters fit only those very weights."""
    if (target / _COMPLETE).exists():
        return
    cached = user_cache() / "models" / source.version
    with storage.atomic_path(target) as copy:
        try:
            cached.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(cached.with_suffix(".lock")).acquire()
        except OSError:  # no writable cache
            _teach(source, copy, display)
        else:
            with lock:
                if not cached.exists():
                    _teach(source, cached, display)
            shutil.copytree(cached, copy)
    storage.write(target / _COMPLETE, "")


def _teach(source: Source, target: Path, display: Display) -> None:
    display.stage(f"Teaching the built-in {source.name} (once)")
    import torch

    from trainables.models import tiny

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the weights then do not depend on the number of cores
    try:
        with atomic_write(target) as folder:
            tiny.build(source.name, folder, lambda done, total: display.update(done / total))
    finally:
        torch.set_num_threads(threads)


def _finetune(job: Job) -> None:
    from sweeper.runtime.train_launch import fit

    fit(job, callbacks=[])


def _finetune_all(waiting: list[Unit], dispatch: Dispatch, monitor: Monitor) -> None:
    """Run as many fine-tuning jobs at once as fit, the widest first."""
    import ray

    as_task = ray.remote(num_cpus=0, resources=ON_THE_HEAD, max_retries=dispatch.retries, max_calls=1)
    finetune = as_task(_finetune)
    names = dict.fromkeys(unit.name.title() for unit in waiting)
    monitor.stage(f"Fine-tuning {' and '.join(names)}", jobs=len(waiting))
    running: dict[Any, tuple[Unit, Job]] = {}
    while waiting or running:
        for unit in sorted(waiting, key=lambda unit: -dispatch.placement(unit.case).cluster_share):
            if dispatch.can_start(unit.case, (job for _, job in running.values())):
                waiting.remove(unit)
                job = dispatch.job(unit, evaluations=1)
                running[finetune.remote(job)] = unit, job
                monitor.started(unit)
        for task in ray.wait(list(running), timeout=0.2)[0]:
            unit, job = running.pop(task)
            try:
                ray.get(task)
            except ray.exceptions.RayError as error:
                job.mark_failed("a worker died", str(error))
            monitor.ended(unit)
        monitor.tick()
        dispatch.watch([job.setup.placement for _, job in running.values()])
