"""Makes the references that are missing: a built-in Base, and each Vanilla and Retrain, on Ray Train or in packs."""

import json
import shutil
import time
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from sweeper.outputs.display import Display
from sweeper.planning.units import Case, Unit
from sweeper.runtime.cluster.placement import ON_THE_HEAD, Placement, fit_together
from sweeper.runtime.pack_worker import Seat, follow
from sweeper.runtime.packs import Packs, pack_key
from sweeper.runtime.request import Job
from sweeper.stages.run import Run
from sweeper.store import checksums, migrate, storage
from sweeper.store.model_copy import ModelCopy, is_intact
from sweeper.store.storage import Location
from trainables.errors import InputError
from trainables.files import atomic_write, user_cache
from trainables.models.source import BUILT_IN, Source

_POLL_INTERVAL_S = 0.2


def make_references(run: Run) -> None:
    run.tracker.open()
    built_in = {_built_in_copy(case): case.source for case in run.cases if case.source.name in BUILT_IN}
    # Fine-tuning waits only for a copy's marker, so a damaged copy has to be restored before it starts.
    for copy in [copy for copy in built_in if copy.marker.exists()]:
        provide_built_in(built_in.pop(copy), copy, run.display)
    untrained = {unit.id: unit for unit in run.references if not unit.trained}
    finetunings = _Finetunings(run, list(untrained.values()))
    if run.allocation.cluster.private and not finetunings.packed:
        # Teaching takes one core, and Ray Train's processes can start on another meanwhile.
        # On a cluster they would hold paid nodes while they wait.
        finetunings.start_all_that_fit()
    for copy, source in built_in.items():
        provide_built_in(source, copy, run.display)
    if untrained:
        finetunings.finish()


def _built_in_copy(case: Case) -> ModelCopy:
    return ModelCopy(case.folder.models / case.source.version)


def provide_built_in(source: Source, target: ModelCopy, display: Display) -> None:
    """Copy a built-in model into the run folder, since the run's adapters fit only those very weights."""
    if target.is_intact():
        return
    cached = user_cache() / "models" / source.version
    with storage.atomic_path(target.path) as copy:
        try:
            cached.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(cached.with_suffix(".lock")).acquire()
        except OSError:  # no writable cache
            _teach(source, copy, display)
        else:
            with lock:
                cached_checksums = cached.with_suffix(".json")
                recorded = storage.read_json(cached_checksums) or migrate.checksums_if_whole(cached)
                if not is_intact(cached, recorded):
                    _teach(source, cached, display)
                    storage.write(cached_checksums, json.dumps(checksums.of_folder(cached)))
            shutil.copytree(cached, copy)
        file_checksums = checksums.of_folder(copy)
        if target.recorded() not in ({}, file_checksums):
            raise InputError(
                f"The model {target.path} is damaged, and this machine makes other weights than those that the "
                "run's adapters fit. Restore it from a backup, or name a new folder with --out."
            )
    target.seal(file_checksums)


def _teach(source: Source, target: Path, display: Display) -> None:
    display.stage(f"Teaching the built-in {source.name} (once)")
    import torch

    from trainables.models import tiny
    from trainables.models.memory import keep_freed_memory, release_freed_memory

    keep_freed_memory()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the weights then do not depend on the number of cores
    try:
        with atomic_write(target) as folder:
            tiny.build(source.name, folder, lambda done, total: display.update(done / total))
    finally:
        torch.set_num_threads(threads)
        release_freed_memory()


def _finetune(job: Job, wait_for: Location | None) -> None:
    from sweeper.runtime.train_launch import fit

    fit(job, callbacks=[], wait_for=wait_for)


def _finetune_in_pack(job: Job, seat: Seat) -> None:
    follow(seat, job, report=lambda progress: None)


class _Running(NamedTuple):
    unit: Unit
    job: Job
    seat: Seat | None


class _Finetunings:
    """Runs as many fine-tuning jobs at once as fit, the widest first."""

    def __init__(self, run: Run, units: list[Unit]) -> None:
        self._run = run
        self._units = units
        self._waiting = units.copy()
        self._running: dict[Any, _Running] = {}  # by Ray's reference to the task
        self._packs = Packs()
        placements = {unit: run.allocation.placements[unit.case.model] for unit in units}
        is_crowded = not fit_together(list(placements.values()))
        # While each has a worker to itself, it trains on Ray Train.
        packs = [unit for unit in units if placements[unit].pack > 1 and pack_key(unit.case)]
        self.packed = packs if is_crowded else []

    @property
    def _outside_packs(self) -> list[Placement]:
        return [running.job.setup.placement for running in self._running.values() if not running.seat]

    def start_all_that_fit(self) -> None:
        if not self._waiting:
            return  # so that a run with nothing to do starts no Ray
        import ray

        dispatch = self._run.dispatch
        as_task = ray.remote(num_cpus=0, resources=ON_THE_HEAD, max_retries=dispatch.retries, max_calls=1)
        for unit in sorted(self._waiting, key=lambda unit: -dispatch.placement(unit.case).cluster_share):
            placement = dispatch.placement(unit.case)
            if unit in self.packed:
                key = unit.case.source.key  # it starts from Base
                waiting = sum(other in self.packed for other in self._waiting)
                worker = self._packs.find(placement, key, waiting, self._outside_packs)
                if worker is None:
                    continue
                job = dispatch.job(unit, evaluations=1)
                seat = self._packs.seat(worker, key, job)
                self._running[as_task(_finetune_in_pack).remote(job, seat)] = _Running(unit, job, seat)
            elif self._packs.make_room(placement, self._outside_packs):
                job = dispatch.job(unit, evaluations=1)
                taught = _built_in_copy(unit.case).marker if unit.case.source.name in BUILT_IN else None
                self._running[as_task(_finetune).remote(job, taught)] = _Running(unit, job, None)
            else:
                continue
            self._waiting.remove(unit)
            self._run.monitor.started(unit)

    def finish(self) -> None:
        names = dict.fromkeys(unit.name.title() for unit in self._units)
        self._run.monitor.stage(f"Fine-tuning {' and '.join(names)}", jobs=len(self._units))
        with closing(self._packs):
            while self._waiting or self._running:
                self.start_all_that_fit()
                self._conclude_ended()
                self._run.monitor.tick()
                self._packs.tidy(more_to_come=any(unit in self.packed for unit in self._waiting))
                self._run.dispatch.watch([*self._outside_packs, *self._packs.placements])

    def _conclude_ended(self) -> None:
        import ray

        if not self._running:  # the packs' workers are still starting
            return time.sleep(_POLL_INTERVAL_S)
        for task in ray.wait(list(self._running), timeout=_POLL_INTERVAL_S)[0]:
            unit, job, seat = self._running.pop(task)
            try:
                ray.get(task)
            except ray.exceptions.RayError as error:
                job.mark_failed("a worker died", str(error))
            if seat:
                self._packs.release(seat)
            self._run.monitor.ended(unit)
