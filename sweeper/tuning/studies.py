"""A study is one method on one case. It hands out trials, and learns from those that end."""

import warnings
from collections import defaultdict, deque
from collections.abc import Mapping
from itertools import pairwise
from statistics import fmean
from typing import Any

from sweeper.planning.plan import known_settings
from sweeper.planning.units import Case, Unit
from sweeper.spec.schema import Spec
from sweeper.spec.space import Space
from sweeper.store.folder import Record
from trainables.keys import key_of
from trainables.methods import GradientMethod, Method


class Study:
    """Settings that are known in advance: a grid, or seeded random draws."""

    def __init__(self, spec: Spec, case: Case, space: Space, seeds: list[int]) -> None:
        self.case, self.space, self.seeds = case, space, seeds
        self.budget = spec.settings_in(space)
        self.settings: dict[Method, list[Unit]] = {}
        self._prunes = spec.search.prune is not None
        self._waiting: deque[Unit] = deque()
        self._successors: dict[Unit, Unit] = {}
        self._held_back: set[Unit] = set()

    @property
    def units(self) -> list[Unit]:
        return [unit for units in self.settings.values() for unit in units]

    @property
    def remaining(self) -> int:
        """The trials still to hand out."""
        return len(self._waiting) + (self.budget - len(self.settings)) * len(self.seeds)

    def add(self, method: Method) -> None:
        units = self.settings[method] = [self.case.trial(method, seed) for seed in self.seeds]
        self._waiting += [unit for unit in units if not self._settled(unit)]

    def share_runs(self) -> None:
        """Of trials that differ only in length, each waits for the next shorter one and goes on from its end."""
        lines = defaultdict(list)
        for unit in self._waiting:
            if isinstance(unit.method, GradientMethod) and (own := unit.method.but_length()):
                lines[own[0], unit.seed].append((own[1], unit))
        for line in lines.values():
            by_length = dict(sorted(line, key=lambda pair: pair[0]))
            self._successors.update(pairwise(by_length.values()))
        self._held_back = set(self._successors.values())

    def successor(self, unit: Unit) -> Unit | None:
        return self._successors.get(unit)

    def next_trial(self) -> Unit | None:
        if unit := next((unit for unit in self._waiting if unit not in self._held_back), None):
            self._waiting.remove(unit)
        return unit

    def tell(self, unit: Unit) -> None:
        """Note that a trial has ended."""
        self._held_back.discard(self._successors.get(unit))

    def _settled(self, unit: Unit) -> bool:
        """Failed and interrupted trials are run again, and pruned ones where pruning is now off."""
        record = unit.folder.record()
        status = record and record.status
        return unit.trained or status == "diverged" or (status == "pruned" and self._prunes)


class OptunaStudy(Study):
    """Multi-objective TPE on a setting's mean validation leak and utility. Its history is the run folder."""

    def __init__(
        self, spec: Spec, case: Case, space: Space, seeds: list[int], records: Mapping[str, Record]
    ) -> None:
        import optuna

        super().__init__(spec, case, space, seeds)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        # Optuna picks a place in a sorted list of numbers, so that it learns from the neighbours.
        self._ladders = {
            name: sorted(axis)
            for name, axis in space.swept.items()
            if isinstance(axis, list) and all(type(value) in (int, float) for value in axis)
        }
        self._axes = {name: self._distribution(axis) for name, axis in space.swept.items()} | {
            name: optuna.distributions.IntDistribution(0, len(own) - 1) for name, own in self._ladders.items()
        }
        earlier = self._earlier_points(records)[: self.budget]
        # A resumed search must not draw its first points again.
        seed = int(key_of(spec.search.seed, len(earlier)), 16) % 2**32
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=min(10, max(2, self.budget // 3))
            )
        self._study = optuna.create_study(directions=["minimize", "maximize"], sampler=sampler)
        self._asked: dict[Method, Any] = {}
        self._fallback = space.samples(spec.search.seed)
        for point in earlier:
            self._enqueue(point)
            self._ask()

    def next_trial(self) -> Unit | None:
        repeats = 0
        while not self._waiting and len(self.settings) < self.budget:
            if repeats >= 20:  # TPE has settled on points that were tried
                fresh = next((method for method in self._fallback if method not in self.settings), None)
                if fresh is None:
                    self.budget = len(self.settings)
                    break
                self._enqueue(self.space.point_of(fresh.resolved()) or {})
            repeats = 0 if self._ask() else repeats + 1
        return super().next_trial()

    def tell(self, unit: Unit) -> None:
        assert unit.method is not None
        self._conclude(unit.method)

    def _enqueue(self, point: dict[str, Any]) -> None:
        places = {name: own.index(point[name]) for name, own in self._ladders.items() if name in point}
        self._study.enqueue_trial(point | places)

    def _ask(self) -> bool:
        """Take Optuna's next point, and say whether it is new."""
        import optuna

        asked = self._study.ask(self._axes)
        method = self.space.setting(
            asked.params | {name: own[asked.params[name]] for name, own in self._ladders.items()}
        )
        if method in self.settings:
            self._study.tell(asked, state=optuna.trial.TrialState.FAIL)
            return False
        self._asked[method] = asked
        self.add(method)
        self._conclude(method)
        return True

    def _conclude(self, method: Method) -> None:
        units = self.settings[method]
        records = [unit.folder.record() for unit in units]
        ended = all(record and record.status != "running" for record in records)
        if method in self._asked and ended and not any(unit in self._waiting for unit in units):
            # A trial that gave no score counts as the worst, so that the search leaves its neighbourhood.
            scores = list(map(self._scores, units))
            leak = fmean(1.0 if leak is None else leak for leak, _ in scores)
            self._study.tell(self._asked.pop(method), [leak, fmean(utility or 0.0 for _, utility in scores)])

    def _scores(self, unit: Unit) -> tuple[float | None, float | None]:
        """Of a pruned trial, those at which it was cut."""
        return unit.headline("validation")

    def _earlier_points(self, records: Mapping[str, Record]) -> list[dict[str, Any]]:
        points = {}
        for key, record in sorted(records.items(), key=lambda item: item[1].started):
            if record.method == self.space.method.name and (point := self.space.point_of(record.params)):
                trial = self.case.trial(self.space.setting(point), record.seed)
                if trial.id == key:
                    points[trial.setting] = point
        return list(points.values())

    @staticmethod
    def _distribution(axis: Any) -> Any:
        from optuna import distributions

        if isinstance(axis, list):
            return distributions.CategoricalDistribution(axis)
        if axis.whole:
            return distributions.IntDistribution(axis.low, axis.high, log=axis.log)
        return distributions.FloatDistribution(axis.low, axis.high, log=axis.log)


def open_study(
    spec: Spec, case: Case, space: Space, seeds: list[int], records: Mapping[str, Record]
) -> Study:
    if spec.adapts(space):
        return OptunaStudy(spec, case, space, seeds, records)
    study = Study(spec, case, space, seeds)
    for method in known_settings(spec, space):
        study.add(method)
    study.budget = len(study.settings)
    study.share_runs()
    return study
