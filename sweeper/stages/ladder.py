"""`search.algorithm: ladder`: tries the settings a rung at a time, until one holds or the budget is spent."""

import time

from sweeper.stages.run import Run
from sweeper.tuning.studies import LadderStudy


class Ladder:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._began = self._rung_began = time.monotonic()

    def start(self) -> None:
        """Open the first rung whatever the budget, unless an earlier run has."""
        self._rung_began = time.monotonic()
        if not self._run.trials:
            self._open_rung()

    def climb(self) -> bool:
        """Open the next rung if the budget allows it, and return whether one was opened."""
        now = time.monotonic()
        last_rung, self._rung_began = now - self._rung_began, now
        seconds = self._run.spec.search.seconds
        # The next rung may take twice as long as the last, and the held-out attacks come after it.
        if self._run.audit_only or (seconds and now - self._began + 3 * last_rung > seconds):
            return False
        return self._open_rung()

    def _open_rung(self) -> bool:
        studies = [study for study in self._run.studies if isinstance(study, LadderStudy)]
        climbing = [
            study for study in studies if not study.is_high_enough(self._run.spec.select.utility_floor)
        ]
        rung = min((study.next_rung for study in climbing if study.next_rung is not None), default=None)
        limit = self._run.spec.search.trials
        opened = False
        for study in climbing:
            while rung is not None and study.next_rung == rung:
                if limit and sum(other.budget for other in studies if other.case is study.case) >= limit:
                    break
                study.open_next()
                opened = True
        return opened
