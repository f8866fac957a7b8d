"""Picks the runs: short ones to find the useful rates, and then those that promise the most, until the front rests."""

from dataclasses import replace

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
_PATIENCE, _LEAST_RISE = 4, 0.005  # the front rests once so many runs in a row add less than this together


class FrontStudy(ScalingStudy):
    """Its history is the run folder, so it resumes."""

    rounds = 3

    def __init__(
        self, spec: Spec, case: Case, space: Space, seeds: list[int], records: dict[str, Record]
    ) -> None:
        super().__init__(spec, case, space, seeds)
        self._most = self.budget
        self._shorts: dict[Unit, bool | None] = {}  # whether each moved the model, once it has ended
        self._ladder = [self._short_trial(rate) for rate in self._rates()]
        for short in (short for short in self._ladder if short.id in records):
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
        return [*(short for short in self._ladder if short in self._shorts), *super().units]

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
        while not self._waiting and len(self.settings) < self.budget and not self._rests():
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

    def _settle_budget(self) -> None:
        is_over = not self._repeats and self._rests()
        self.budget = len(self.settings) if is_over else self._most

    def _rests(self) -> bool:
        if len(self.settings) >= len(self._useful_candidates()) and not self._untried():
            return True
        ended = sorted(self._ended(), key=self._start_of)
        if len(ended) <= _PATIENCE:
            return False
        before, now = (
            attained(scores for run in runs for scores in self._rows_of(run)).mean()
            for runs in (ended[:-_PATIENCE], ended)
        )
        # Runs that have all forgotten nothing are no reason to stop.
        vanilla = attained([self._vanilla_scores()]).mean()
        return bool(now - before < _LEAST_RISE < before - vanilla)

    def _start_of(self, run: Unit) -> float:
        record = run.folder.record()
        return record.started if record else 0

    def _ended(self) -> list[Unit]:
        return [
            runs[0] for runs in self.settings.values() if runs[0] not in self._repeats or self._trace(runs[0])
        ]

    def _earlier_runs(self, records: dict[str, Record]) -> list[Method]:
        """Return the settings that the folder has runs of. They are known by id, since a file's path may change."""
        own = [record for record in records.values() if record.method == self.space.method.name]
        if not own:
            return []
        points = (self.space.point_of(record.params) for record in own)
        methods = [self.space.setting(point) for point in points if point is not None]
        methods += [*self._candidates, self._central(), *(self._central(lr=rate) for rate in self._rates())]
        by_id = {self.trial(method, self.seeds[0]).id: method for method in methods}
        return [by_id[key] for key in sorted(by_id.keys() & records, key=lambda key: records[key].started)]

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
        """Return how many of the ladder's rates are known to do too little."""
        return max(
            (self._ladder.index(short) + 1 for short, moved in self._shorts.items() if moved is False),
            default=0,
        )

    def _open_rates(self) -> list[Unit]:
        """Return the short trials between the rates that do too little and those that do something."""
        moved = [self._ladder.index(short) for short, moved in self._shorts.items() if moved]
        # The highest rate is tried in full whatever it does.
        return self._ladder[self._too_low() : min(moved, default=len(self._ladder) - 1)]

    def _useful_candidates(self) -> list[Method]:
        if not self._too_low():
            return self._candidates
        # A whole run is longer than a short one, so the last rate that did too little may yet do.
        least = _rate_of(self._ladder[self._too_low() - 1].method)
        return [method for method in self._candidates if _rate_of(method) >= least]

    def _untried(self) -> list[Method]:
        return [method for method in self._useful_candidates() if method not in self.settings]

    def _most_promising(self) -> Method:
        if not self.settings:
            # A run that goes too far can be scaled back, and one that does nothing is lost.
            rates = self._ladder[min(self._too_low() + 1, len(self._ladder) - 1) :]
            return self._central(**({"lr": _rate_of(rates[0].method)} if rates else {}))
        untried, ended = self._untried(), self._ended()
        places = np.array([coordinates(self.space, method) for method in untried])
        taken = {runs[0]: np.array(coordinates(self.space, method)) for method, runs in self.settings.items()}
        if not ended:  # as far from the running ones as a middling setting can be
            distances = np.min([np.linalg.norm(places - place, axis=1) for place in taken.values()], axis=0)
            from_first = np.linalg.norm(places - next(iter(taken.values())), axis=1)
            return untried[int(np.argmax(distances.clip(max=0.5) - 0.1 * from_first))]
        vanilla = self._vanilla_scores()
        traces = map(self._trace, ended)
        curves = np.array(
            [attained([vanilla, *(trace.scores.values() if trace else ())]) for trace in traces]
        )
        running = [taken[run] for run in self._repeats]
        gains = expected_gains(places, np.array([taken[run] for run in ended]), curves, running)
        return untried[int(np.argmax(gains))]


def _rate_of(method: Method | None) -> float:
    assert isinstance(method, GradientMethod)
    return method.lr
