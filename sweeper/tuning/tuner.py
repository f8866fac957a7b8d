"""Runs the studies' trials on Ray Tune."""

import uuid
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import ConcurrencyLimiter, Searcher

from sweeper.outputs.monitor import Monitor
from sweeper.planning.units import Unit
from sweeper.runtime.cluster.placement import Placement
from sweeper.runtime.dispatch import Dispatch
from sweeper.runtime.pack_worker import Seat
from sweeper.runtime.packs import Packs, pack_key
from sweeper.runtime.request import Job
from sweeper.runtime.training import Progress
from sweeper.spec.schema import Spec
from sweeper.store import storage
from sweeper.tuning.pruning import Rungs
from sweeper.tuning.studies import Study
from sweeper.tuning.trial_function import resources_of, run_trial
from trainables.disk import DiskFullError


class _Running(NamedTuple):
    study: Study
    unit: Unit
    job: Job
    seat: Seat | None


class _Unsaved:
    """Tune pickles its parts for restores. A sweep resumes from the run folder, so these keep nothing."""

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _StudySearcher(_Unsaved, Searcher):
    """Takes the studies in order, the widest trials first. Narrower ones fill the gaps that those leave."""

    def __init__(
        self, studies: list[Study], dispatch: Dispatch, monitor: Monitor, on_new_setting: Callable[[], object]
    ) -> None:
        super().__init__()
        self._studies = sorted(studies, key=lambda study: -dispatch.placement(study.case).cluster_share)
        self.dispatch = dispatch
        self.monitor = monitor
        self._on_new_setting = on_new_setting
        self.running: dict[str, _Running] = {}  # by Tune's id
        self._without_id: deque[_Running] = deque()  # begun, and not yet handed to Tune
        self.packs = Packs()
        self._pack_keys = {
            study: pack_key(study.case, study.space.extremes())
            for study in studies
            if dispatch.placement(study.case).pack > 1
        }

    @property
    def _begun(self) -> list[_Running]:
        return [*self.running.values(), *self._without_id]

    @property
    def _outside_packs(self) -> list[Placement]:
        return [trial.job.setup.placement for trial in self._begun if not trial.seat]

    @property
    def _wanting_seats(self) -> int:
        return sum(study.remaining for study, key in self._pack_keys.items() if key is not None)

    @property
    def packs_only_some(self) -> bool:
        return len({self._pack_keys.get(study) is None for study in self._studies if study.remaining}) > 1

    def watch(self) -> None:
        self.packs.tidy(more_to_come=self._wanting_seats > 0)
        self.dispatch.watch([*self._outside_packs, *self.packs.placements])

    def set_search_properties(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        if not self._without_id:
            self._begin_next()
        if self._without_id:
            trial = self.running[trial_id] = self._without_id.popleft()
            return {"job": trial.job, "seat": trial.seat}
        if not self.running:  # Tune then calls nothing else, while the packs' workers wait for their nodes
            self.watch()
        return None if any(study.remaining for study in self._studies) else Searcher.FINISHED

    def _begin_next(self) -> None:
        """Begin a trial, or fill every free seat. Tune may sleep before it asks again, while a pack runs ahead."""
        for study in self._studies:
            while study.remaining and (trial := self._begin(study)):
                self._without_id.append(trial)
                self.monitor.started(trial.unit)
                if not trial.seat:
                    return

    def _begin(self, study: Study) -> _Running | None:
        """Return the study's next trial, if it has one ready and there is room for it."""
        placement, key = self.dispatch.placement(study.case), self._pack_keys.get(study)
        worker = None
        if key is not None:
            worker = self.packs.find(placement, key, self._wanting_seats, self._outside_packs)
            at_once = sum(trial.study is study for trial in self._begun)
            if worker is None or (worker.seats and at_once >= study.most_in_packs):
                return None
        elif not self.packs.make_room(placement, self._outside_packs):
            return None
        known = len(study.settings)
        unit = study.next_trial()
        if unit is None:
            return None
        if len(study.settings) > known or unit.place:
            self._on_new_setting()
        job = self.dispatch.job(unit, study.evaluations, study.successor(unit), study.tracing(unit))
        seat = self.packs.seat(worker, key, job, study.prunes) if worker else None
        return _Running(study, unit, job, seat)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`_Observer` concludes a trial, since only a callback sees why one died."""

    def conclude(self, trial_id: str, error: str) -> None:
        running = self.running.pop(trial_id, None)
        if running:
            running.job.mark_failed("its worker died", error)
            if running.seat:
                self.packs.release(running.seat)
            running.study.tell(running.unit)
            self.monitor.ended(running.unit)


class _Observer(_Unsaved, tune.Callback):
    def __init__(self, searcher: _StudySearcher) -> None:
        self._searcher = searcher

    def on_step_end(self, **info: Any) -> None:
        self._searcher.monitor.tick()
        self._searcher.watch()

    def on_trial_result(self, result: dict[str, Any], **info: Any) -> None:
        if "full_disk" in result:
            raise DiskFullError(result["full_disk"])

    def on_trial_complete(self, trial: Any, **info: Any) -> None:
        self._searcher.conclude(trial.trial_id, "The worker left no record.")

    def on_trial_error(self, trial: Any, **info: Any) -> None:
        self._searcher.conclude(trial.trial_id, str(trial.get_error()))

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        for trial in trials:  # Tune would unpickle its error from the run folder, which others may write to
            trial.run_metadata.pickled_error_filename = None


class _Pruner(_Unsaved, FIFOScheduler):
    """Prunes within each study. A setting's first seed to report decides for all, since one pruned seed voids it.

    A trial is asked to stop rather than stopped. Tune's stop runs no clean-up, and around a Ray Train
    job it hangs or leaks the workers.
    """

    def __init__(self, searcher: _StudySearcher, spec: Spec) -> None:
        super().__init__()
        self._searcher = searcher
        self._spec = spec
        self._rungs: dict[Study, Rungs] = defaultdict(lambda: Rungs(spec.search.evaluations))
        self._leaders: dict[tuple[Study, str], str] = {}
        self._stopped: set[tuple[Study, str]] = set()

    def on_trial_result(self, tune_controller: Any, trial: Any, result: Progress) -> str:
        running = self._searcher.running.get(trial.trial_id)
        leak, utility = result.get("leak"), result.get("utility")
        if running is None or leak is None or utility is None:
            return self.CONTINUE
        unit = running.unit
        if unit.name in ("retrain", "retrain-short"):  # it starts from Base, so early on it looks collapsed
            return self.CONTINUE
        assert unit.vanilla is not None
        vanilla_leak = unit.vanilla.headline("validation")[0] or 0
        min_utility = unit.min_utility(self._spec.select.utility_floor)
        setting = (running.study, unit.setting)
        leads = self._leaders.setdefault(setting, trial.trial_id) == trial.trial_id
        rungs = self._rungs[running.study]
        percent = result["percent"]
        if leads and rungs.should_stop(unit.setting, percent, leak, utility, vanilla_leak, min_utility):
            self._stopped.add(setting)
        if setting in self._stopped:
            storage.write(running.job.folder.prune_request, "")
        return self.CONTINUE


def run_trials(
    spec: Spec,
    studies: list[Study],
    dispatch: Dispatch,
    monitor: Monitor,
    on_new_setting: Callable[[], object],
) -> None:
    remaining = sum(study.remaining for study in studies)
    monitor.stage("Unlearning", jobs=remaining)
    searcher = _StudySearcher(studies, dispatch, monitor, on_new_setting)
    max_concurrent = max(placement.max_workers * placement.pack for placement in dispatch.placements.values())
    assert ray.is_initialized()  # Tune would otherwise start a second cluster, with Ray's defaults
    tuner = tune.Tuner(
        tune.with_resources(run_trial, resources_of),
        tune_config=tune.TuneConfig(
            search_alg=ConcurrencyLimiter(searcher, max_concurrent),
            scheduler=_Pruner(searcher, spec) if spec.search.prune else None,
            num_samples=remaining,
            # Tune keeps an idle actor until it has another trial, and a pack's worker would wait for its GPU.
            reuse_actors=not searcher.packs_only_some,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name=f"search-{uuid.uuid4().hex[:6]}",
            storage_path=str(studies[0].case.folder.scratch),
            verbose=0,
            failure_config=tune.FailureConfig(dispatch.retries),
            callbacks=[_Observer(searcher)],
        ),
    )
    with closing(searcher.packs):
        tuner.fit()
