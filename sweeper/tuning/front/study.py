"""Picks the runs: short ones to find the useful rates, and then those that promise the most, until the front rests."""

from dataclasses import replace
from itertools import chain

import numpy as np

from sweeper.planning.units import Case, Unit
from sweeper.spec.schema import Spec
from sweeper.spec.space import Space, is_ordered
from sweeper.store.trial_folder import Record
from sweeper.tuning.front.guessing import coordinates, expected_gains, value_at
from sweeper.tuning.front.runs import ScalingStudy
from trainables.keys import key_of
from trainables.methods import GradientMethod, Method
from trainables.scaling.points import ScaleAndStop, attained
from trainables.scaling.tracing import Tracing

_CANDIDATES = 1000
_RATES = 7  # on the axis of rates, which short trials bisect
_MAX_SHORT = 3
_MOVED = 0.5  # a rate does something if a short trial takes this share off the leak or off the utility
_PATIENCE, _LEAST_RISE = 3, 0.005  # the front rests once so many runs in a row add less than this together
_MOST_UNSEEN = 2  # of the runs just before it, that a run does not wait for


class FrontStudy(ScalingStudy):
    """Its history is the run folder, so it resumes.

    A run is picked and traced by a fixed set of earlier ones, however many more have ended by then.
    So the search is the same on any number of workers.
    """

    rounds = 3

    def __init__(
        self, spec: Spec, case: Case, space: Space, seeds: list[int], records: dict[str, Record]
    ) -> None:
        super().__init__(spec, case, space, seeds)
        self._most = self.budget
        self._shorts: dict[Unit, bool | None] = {}  # whether each moved the model, once it has ended
        self._by_rate = [self._short_trial(rate) for rate in self._rates()]
        for short in (short for short in self._by_rate if short.id in records):
            has_ended = records[short.id].status in ("pruned", "diverged")
            self._shorts[short] = self._has_moved(short) if has_ended else None
            if not has_ended:
                self._waiting.append(short)
        self._candidates = space.take(_CANDIDATES, spec.search.seed)
        for method in self._earlier_runs(records)[: self._most]:
            self.add(method)
        self._settle_budget()

    @property
    def units(self) -> list[Unit]:
        return [*(short for short in self._by_rate if short in self._shorts), *super().units]

    @property
    def remaining(self) -> int:
        """At most so many. It stays above 0 while a run's outcome may call for another."""
        shorts = min(_MAX_SHORT, len(self._open_rates())) if not self.settings else 0
        return super().remaining + shorts

    def next_trial(self) -> Unit | None:
        if not self.settings and not self._waiting:
            # The short trials bisect, so each waits for the last.
            if None in self._shorts.values():
                return None
            if rates := self._open_rates():
                short = rates[(len(rates) - 1) // 2]
                self._shorts[short] = None
                return short
        while not self._waiting and self._may_open_another():
            self.add(self._most_promising())
        self._settle_budget()
        return super().next_trial()

    def tell(self, unit: Unit) -> None:
        if unit in self._shorts:
            self._shorts[unit] = self._has_moved(unit)
        super().tell(unit)
        self._settle_budget()

    def tracing(self, unit: Unit) -> Tracing:
        return replace(super().tracing(unit), short=unit in self._shorts)

    def _runs_known_to(self, run: Unit) -> list[Unit]:
        runs = self._first_runs()
        return self._seen_by(runs.index(run)) if run in runs else []

    def _seen_by(self, position: int) -> list[Unit]:
        """Return the runs that the one at this position waits for, and goes by."""
        unseen = min(_MOST_UNSEEN, (position + 1) // 2)
        return self._first_runs()[: position - unseen]

    def _has_ended(self, run: Unit) -> bool:
        return run not in self._repeats or self._trace(run) is not None

    def _may_open_another(self) -> bool:
        seen = self._seen_by(len(self.settings))
        return len(self.settings) < self._most and all(map(self._has_ended, seen)) and not self._rests()

    def _settle_budget(self) -> None:
        is_over = not self._repeats and self._rests()
        self.budget = len(self.settings) if is_over else self._most

    def _rests(self) -> bool:
        if len(self.settings) >= len(self._useful_candidates()) and not self._untried():
            return True
        seen = self._seen_by(len(self.settings))
        if len(seen) <= _PATIENCE:
            return False
        before, now = self._hypervolume(seen[:-_PATIENCE]), self._hypervolume(seen)
        # Runs that have all forgotten nothing are no reason to stop.
        vanilla = attained([self._vanilla_scores()]).mean()
        return bool(now - before < _LEAST_RISE < before - vanilla)

    def _hypervolume(self, runs: list[Unit]) -> float:
        return float(attained(chain.from_iterable(map(self._rows_of, runs))).mean())

    def _earlier_runs(self, records: dict[str, Record]) -> list[Method]:
        """Return the settings that the folder has runs of. They are known by id, since a file's path may change."""
        own = [record for record in records.values() if record.method == self.space.method.name]
        if not own:
            return []
        methods = []
        for record in own:
            point = self.space.point_of(record.params)
            if point is not None:
                methods.append(self.space.setting(point))
        methods += [*self._candidates, self._central()]
        methods += [self._central(lr=rate) for rate in self._rates()]
        by_id = {self.trial(method, self.seeds[0]).id: method for method in methods}
        begun = sorted(by_id.keys() & records, key=lambda key: records[key].started)
        return [by_id[key] for key in begun]

    def _rates(self) -> list[float]:
        """Return the rates that short trials may try. A budget that covers the space needs none."""
        axis = self.space.swept.get("lr")
        if axis is None or not is_ordered(axis) or self.evaluations == 1 or self._most >= self.space.size:
            return []
        return sorted({value_at(axis, step / (_RATES - 1)) for step in range(_RATES)})

    def _central(self, **values: float) -> Method:
        return self.space.setting(
            {name: value_at(axis, 0.5) for name, axis in self.space.swept.items()} | values
        )

    def _short_trial(self, rate: float) -> Unit:
        run = self.trial(self._central(lr=rate), self.seeds[0])
        return replace(
            run,
            id=key_of(run.id, "short"),
            setting=key_of(run.setting, "short"),
            place=ScaleAndStop(1.0, 1 / self.evaluations),
        )

    def _has_moved(self, short: Unit) -> bool:
        assert short.vanilla is not None
        pairs = zip(short.headline("validation"), short.vanilla.headline("validation"), strict=True)
        return any(now is None or now < (1 - _MOVED) * (before or 0) for now, before in pairs)

    def _too_low(self) -> int:
        """Return how many of the short trials' rates are known to do too little."""
        return max(
            (self._by_rate.index(short) + 1 for short, moved in self._shorts.items() if moved is False),
            default=0,
        )

    def _open_rates(self) -> list[Unit]:
        """Return the short trials between the rates that do too little and those that do something."""
        moved = [self._by_rate.index(short) for short, moved in self._shorts.items() if moved]
        # The highest rate is tried in full whatever it does.
        return self._by_rate[self._too_low() : min(moved, default=len(self._by_rate) - 1)]

    def _useful_candidates(self) -> list[Method]:
        if not self._too_low():
            return self._candidates
        # A whole run is longer than a short one, so the last rate that did too little may yet do.
        least = _rate_of(self._by_rate[self._too_low() - 1].method)
        return [method for method in self._candidates if _rate_of(method) >= least]

    def _untried(self) -> list[Method]:
        return [method for method in self._useful_candidates() if method not in self.settings]

    def _most_promising(self) -> Method:
        if not self.settings:
            # A run that goes too far can be scaled back, and one that does nothing is lost.
            rates = self._by_rate[min(self._too_low() + 1, len(self._by_rate) - 1) :]
            return self._central(**({"lr": _rate_of(rates[0].method)} if rates else {}))
        untried = self._untried()
        candidates = np.array([coordinates(self.space, method) for method in untried])
        taken = np.array([coordinates(self.space, method) for method in self.settings])
        seen = self._seen_by(len(self.settings))
        if not seen:  # as far from the first as a middling setting can be
            distances = np.linalg.norm(candidates - taken[0], axis=1)
            return untried[int(np.argmax(distances.clip(max=0.5) - 0.1 * distances))]
        curves = np.array(list(map(self._curve_of, seen)))
        gains = expected_gains(candidates, taken[: len(seen)], curves, list(taken[len(seen) :]))
        return untried[int(np.argmax(gains))]

    def _curve_of(self, run: Unit) -> np.ndarray:
        trace = self._trace(run)
        scores = trace.scores.values() if trace else ()
        return attained([self._vanilla_scores(), *scores])


def _rate_of(method: Method | None) -> float:
    assert isinstance(method, GradientMethod)
    return method.lr
