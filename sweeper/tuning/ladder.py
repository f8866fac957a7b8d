"""`search.algorithm: ladder`: opens a grid's settings a rung at a time, for as long as the budget lasts."""

import time

from sweeper.spec.schema import Spec
from sweeper.tuning.studies import Study
from trainables.methods import Method


class Ladder:
    """Under any other algorithm it opens nothing."""

    def __init__(self, spec: Spec, studies: list[Study]) -> None:
        self._spec = spec
        self._studies = studies if spec.search.algorithm == "ladder" else []
        self._began = self._rung_began = time.monotonic()

    def start(self) -> None:
        """Open the first rung whatever the budget, unless an earlier run has."""
        if not any(study.settings for study in self._studies):
            self._open_rung()

    def climb(self) -> bool:
        """Open the next rung if the budget allows it, and return whether one was opened."""
        now = time.monotonic()
        last_rung, self._rung_began = now - self._rung_began, now
        seconds = self._spec.search.seconds
        # The next rung may take twice as long as the last, and the held-out attacks come after it.
        if seconds and now - self._began + 3 * last_rung > seconds:
            return False
        return self._open_rung()

    def _open_rung(self) -> bool:
        closed: list[tuple[int, Study, Method]] = []
        for study in self._studies:
            if not _is_high_enough(study, self._spec.select.utility_floor):
                closed += [
                    (rung, study, each) for rung, each in study.space.rungs() if each not in study.settings
                ]
        lowest = min((rung for rung, _, _ in closed), default=None)
        has_opened = False
        for rung, study, method in closed:
            if rung == lowest and self._has_runs_left(study):
                study.add_to_budget(method)
                has_opened = True
        return has_opened

    def _has_runs_left(self, study: Study) -> bool:
        limit = self._spec.search.trials
        return not limit or sum(other.budget for other in self._studies if other.case is study.case) < limit


def _is_high_enough(study: Study, floor: float) -> bool:
    """Say whether it trains from Base, and has reached the floor. Its rungs can add utility, and remove no data."""
    if study.space.method.starts_from != "base":
        return False
    for unit in study.units:
        _, utility = unit.headline("validation")
        if unit.trained and (utility or 0) >= (unit.min_utility(floor) or floor):
            return True
    return False
