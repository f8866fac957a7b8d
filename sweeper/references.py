"""Makes the references that are missing: a built-in Base, and each Vanilla and Retrain on Ray Train."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from sweeper.dispatch import Dispatch
from sweeper.job import Job
from sweeper.monitor import Monitor
from sweeper.work import Unit
from trainables.files import user_cache, whole
from trainables.models.source import Source


def provide_built_in(source: Source, monitor: Monitor) -> None:
    """Copy a built-in model into the run folder, whose adapters fit those very weights and no retaught ones."""
    assert source.path is not None
    if source.path.exists():
        return
    cached = user_cache() / "models" / source.version
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(cached.with_suffix(".lock")).acquire()
    except OSError:  # no writable cache
        return _teach(source, source.path, monitor)
    with lock:
        if not cached.exists():
            _teach(source, cached, monitor)
    with whole(source.path) as draft:
        shutil.copytree(cached, draft)


def _teach(source: Source, target: Path, monitor: Monitor) -> None:
    monitor.stage(f"Teaching the built-in {source.name} (once)")
    import torch

    from trainables.models import tiny

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the weights then do not depend on the number of cores
    try:
        with whole(target) as draft:
            tiny.build(source.name, draft, monitor.advance)
    finally:
        torch.set_num_threads(threads)


def _finetune(job: Job, scratch: Path, one_machine: bool) -> None:
    from sweeper.train_launch import fit

    fit(job, scratch, one_machine, callbacks=[])


def train_references(units: Sequence[Unit], dispatch: Dispatch, monitor: Monitor) -> None:
    import ray

    finetune = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(_finetune)
    waiting = list({unit.id: unit for unit in units if not unit.trained}.values())
    names = dict.fromkeys(unit.name.title() for unit in waiting)
    monitor.stage(f"Fine-tuning {' and '.join(names)}", jobs=len(waiting))
    running: dict[Any, tuple[Unit, Job]] = {}
    while waiting or running:
        while waiting and len(running) < dispatch.placement.concurrent_jobs:
            unit = waiting.pop(0)
            job = dispatch.job(unit, evaluations=1)
            running[finetune.remote(job, unit.case.folder.scratch, dispatch.one_machine)] = unit, job
            monitor.started(unit)
        for reference in ray.wait(list(running), timeout=0.2)[0]:
            unit, job = running.pop(reference)
            try:
                ray.get(reference)
            except ray.exceptions.RayError as error:
                job.close_unfinished("a worker died", str(error))
            monitor.ended(unit)
        monitor.tick()
