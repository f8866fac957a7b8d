"""Makes the references that are missing: a built-in Base, and each Vanilla and Retrain on Ray Train."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from sweeper.outputs.monitor import Monitor
from sweeper.planning.units import Unit
from sweeper.runtime.cluster.placement import ON_THE_HEAD
from sweeper.runtime.dispatch import Dispatch
from sweeper.runtime.job import Job
from sweeper.store import storage
from sweeper.store.storage import Location
from trainables.files import atomic_write, user_cache
from trainables.models.source import Source

_WHOLE = "whole"  # written last, since a store takes a folder file by file


def provide_built_in(source: Source, target: Location, monitor: Monitor) -> None:
    """Copy a built-in model into the run folder, whose adapters fit those very weights and no retaught ones."""
    if (target / _WHOLE).exists():
        return
    cached = user_cache() / "models" / source.version
    with storage.drafted(target) as draft:
        try:
            cached.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(cached.with_suffix(".lock")).acquire()
        except OSError:  # no writable cache
            _teach(source, draft, monitor)
        else:
            with lock:
                if not cached.exists():
                    _teach(source, cached, monitor)
            shutil.copytree(cached, draft)
    storage.write(target / _WHOLE, "")


def _teach(source: Source, target: Path, monitor: Monitor) -> None:
    monitor.stage(f"Teaching the built-in {source.name} (once)")
    import torch

    from trainables.models import tiny

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the weights then do not depend on the number of cores
    try:
        with atomic_write(target) as draft:
            tiny.build(source.name, draft, monitor.advance)
    finally:
        torch.set_num_threads(threads)


def _finetune(job: Job, scratch: Path, one_machine: bool, retries: int) -> None:
    from sweeper.runtime.train_launch import fit

    fit(job, scratch, one_machine, retries, callbacks=[])


def train_references(units: Sequence[Unit], dispatch: Dispatch, monitor: Monitor) -> None:
    import ray

    finetune = ray.remote(num_cpus=0, resources=ON_THE_HEAD, max_retries=dispatch.retries, max_calls=1)(
        _finetune
    )
    waiting = list({unit.id: unit for unit in units if not unit.trained}.values())
    names = dict.fromkeys(unit.name.title() for unit in waiting)
    monitor.stage(f"Fine-tuning {' and '.join(names)}", jobs=len(waiting))
    running: dict[Any, tuple[Unit, Job]] = {}
    while waiting or running:
        for unit in sorted(waiting, key=lambda unit: -dispatch.placement(unit.case).share):
            if not dispatch.has_room(unit.case, (job for _, job in running.values())):
                continue
            waiting.remove(unit)
            job, scratch = dispatch.job(unit, evaluations=1), unit.case.folder.scratch
            running[finetune.remote(job, scratch, dispatch.one_machine, dispatch.retries)] = unit, job
            monitor.started(unit)
        for reference in ray.wait(list(running), timeout=0.2)[0]:
            unit, job = running.pop(reference)
            try:
                ray.get(reference)
            except ray.exceptions.RayError as error:
                job.close_unfinished("a worker died", str(error))
            monitor.ended(unit)
        monitor.tick()
        dispatch.watch([job.setup.placement for _, job in running.values()])
