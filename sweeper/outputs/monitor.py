"""Watches the run folder while workers write to it, and keeps the display and MLflow up to date."""

import time
from collections.abc import Iterable

from sweeper.outputs.display import Display
from sweeper.outputs.tracking import Tracker
from sweeper.planning.units import Unit

_DISPLAY_INTERVAL_S = 0.5
_TRACKING_INTERVAL_S = 10


class Monitor:
    def __init__(self, display: Display, tracker: Tracker, utility_floor: float) -> None:
        self._display = display
        self._notices: set[str] = set()
        self._tracker = tracker
        self._utility_floor = utility_floor
        self._running: list[Unit] = []
        self._jobs = self._ended = 0
        self._best: tuple[float, float, str] | None = None  # leak, negated utility, method
        self._displayed = self._tracked = 0.0

    def stage(self, title: str, jobs: int) -> None:
        """Begin a stage that trains this many references or trials."""
        self._jobs = jobs
        self._ended = 0
        self._display.stage(title)

    def started(self, unit: Unit) -> None:
        self._running.append(unit)

    def ended(self, unit: Unit) -> None:
        self._running.remove(unit)
        self._ended += 1
        record = unit.folder.record()
        if record and record.notice and record.notice not in self._notices:
            self._notices.add(record.notice)
            self._display.warn(record.notice)
        self.consider([unit])
        self._tracker.follow(unit)
        self._show(newsworthy=True)

    def consider(self, units: Iterable[Unit]) -> None:
        """Take finished trials into account for the least leak so far."""
        for unit in units:
            leak, utility = unit.headline("validation")
            if unit.vanilla is None or not unit.trained or leak is None or not utility:
                continue
            if utility >= self._utility_floor * (unit.vanilla.headline("validation")[1] or 0):
                self._best = min(filter(None, [self._best, (leak, -utility, unit.name)]))

    def tick(self) -> None:
        now = time.monotonic()
        if now > self._displayed + _DISPLAY_INTERVAL_S:
            self._displayed = now
            self._show()
        if now > self._tracked + _TRACKING_INTERVAL_S:
            self._tracked = now
            for unit in self._running:
                self._tracker.follow(unit)

    def close(self, status: str) -> None:
        self._tracker.close(status, self._running)

    def _show(self, newsworthy: bool = False) -> None:
        records = (unit.folder.record() for unit in self._running)
        partial = sum(record.done / record.total for record in records if record and record.total)
        detail = f"{self._ended}/{self._jobs} done"
        if self._best:
            leak, negated_utility, name = self._best
            detail += f", least leak so far {name} (leak {leak:.1%}, utility {-negated_utility:.3f})"
        self._display.update((self._ended + partial) / self._jobs, detail, newsworthy)
