"""`search.algorithm: optuna`: a study that learns from the trials that have ended."""

import warnings
from statistics import fmean
from typing import Any

from sweeper.planning.units import Case, Unit
from sweeper.spec.schema import Spec
from sweeper.spec.space import Space, is_ordered
from sweeper.store.trial_folder import Record
from sweeper.tuning.studies import Study
from trainables.attacks.evidence import given_away
from trainables.keys import key_of
from trainables.methods import Method


class OptunaStudy(Study):
    """Multi-objective TPE on a setting's mean exposure or leak, and utility. Its history is the run folder."""

    rounds = 3

    def __init__(
        self, spec: Spec, case: Case, space: Space, seeds: list[int], records: dict[str, Record]
    ) -> None:
        import optuna

        super().__init__(spec, case, space, seeds)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        # Optuna picks an index into a sorted list of numbers, so that it learns from the neighbours.
        self._sorted_axes = {
            name: sorted(axis)
            for name, axis in space.swept.items()
            if isinstance(axis, list) and is_ordered(axis)
        }
        self._axes = {name: self._distribution(name, axis) for name, axis in space.swept.items()}
        earlier = self._earlier_points(records)[: self.budget]
        # A resumed search must not draw its first points again.
        seed = int(key_of(spec.search.seed, len(earlier)), 16) % 2**32
        startup_trials = min(10, max(2, self.budget // 3))
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup_trials)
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
        indices = {name: axis.index(point[name]) for name, axis in self._sorted_axes.items() if name in point}
        self._study.enqueue_trial(point | indices)

    def _ask(self) -> bool:
        """Take Optuna's next point, and say whether it is new."""
        import optuna

        asked = self._study.ask(self._axes)
        numbers = {name: axis[asked.params[name]] for name, axis in self._sorted_axes.items()}
        method = self.space.setting(asked.params | numbers)
        if method in self.settings:
            self._study.tell(asked, state=optuna.trial.TrialState.FAIL)
            return False
        self._asked[method] = asked
        self.add(method)
        self._conclude(method)
        return True

    def _conclude(self, method: Method) -> None:
        """Tell Optuna the setting's mean scores, once all its seeds have ended."""
        units = self.settings[method]
        if method not in self._asked:
            return
        for unit in units:
            record = unit.folder.record()
            if record is None or record.status == "running" or unit in self._waiting:
                return
        leaks, utilities = [], []
        for leak, utility in map(self._scores, units):
            # A trial that gave no score counts as the worst, so that the search leaves its neighbourhood.
            leaks.append(1.0 if leak is None else leak)
            utilities.append(utility or 0.0)
        self._study.tell(self._asked.pop(method), [fmean(leaks), fmean(utilities)])

    def _scores(self, unit: Unit) -> tuple[float | None, float | None]:
        """Return the score to lower and the validation utility. A pruned trial has those at which it was cut."""
        leak, utility = unit.headline("validation")
        exposure = _graded_exposure(unit) if unit.case.by_exposure and unit.trained else None
        return leak if exposure is None or leak is None else exposure, utility

    def _earlier_points(self, records: dict[str, Record]) -> list[dict[str, Any]]:
        points = {}
        for key, record in sorted(records.items(), key=lambda item: item[1].started):
            point = record.method == self.space.method.name and self.space.point_of(record.params)
            if point:
                trial = self.case.trial(self.space.setting(point), record.seed)
                if trial.id == key:
                    points[trial.setting] = point
        return list(points.values())

    def _distribution(self, name: str, axis: Any) -> Any:
        from optuna import distributions

        if name in self._sorted_axes:
            return distributions.IntDistribution(0, len(axis) - 1)
        if isinstance(axis, list):
            return distributions.CategoricalDistribution(axis)
        kind = distributions.IntDistribution if axis.is_integer else distributions.FloatDistribution
        return kind(axis.low, axis.high, log=axis.log)


def _graded_exposure(unit: Unit) -> float | None:
    """Return the share of people that asking exposes. Familiarity adds less than a person, and so a slope at 0."""
    attacks = [attack for attack in unit.cheap_attacks if not attack.is_held_out]
    evidence = [unit.evidence(attack) or unit.judged_answers(attack) for attack in attacks]
    found = [each for each in evidence if each]
    if len(found) < len(evidence) or unit.case.subjects is None:
        return None
    people = len(given_away(hit for each in found for hit in each.hits))
    slope = max(each.familiarity or 0 for each in found)
    return (people + slope) / (len(unit.case.subjects.ids) + 1)
