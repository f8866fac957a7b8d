"""The Ray actor that trains several jobs as one pack, and the way to follow one of them from another process."""

import os
import sys
import threading
import time
import traceback
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from queue import Queue
from typing import TYPE_CHECKING

from sweeper.runtime.failures import JobError
from sweeper.runtime.job import attempt, run_with_retries
from sweeper.runtime.request import Job
from sweeper.runtime.training import Progress, Report
from sweeper.runtime.worker import has_room_for_another, unload_model, warm_up
from sweeper.store.checkpoints import Checkpoints

if TYPE_CHECKING:
    from trainables.training.pack import Pack

_BEGUN, _ENDED = "begun", "ended"
_VERDICT_TIMEOUT_S = 60  # in case the trial that would bring the pruner's verdict has died
_RESTART_WAIT_S = 1


@dataclass(frozen=True)
class Seat:
    """A job's place in a pack."""

    worker: str  # the actor's name
    ticket: str  # tells this job from an earlier one in the same folder
    may_be_pruned: bool = False


@dataclass(eq=False)
class _Entry:
    seat: Seat
    job: Job
    alone: bool
    events: Queue[str | Progress | Exception] = field(default_factory=Queue)
    heard: threading.Event = field(default_factory=threading.Event)


class _CrowdedError(Exception):
    """A job has run out of memory beside others."""


class PackWorker:
    """Its methods run on Ray's threads. The pack has a thread of its own, which alone touches the model."""

    def __init__(self) -> None:
        warm_up()
        self._changed = threading.Condition()
        self._entries: dict[str, _Entry] = {}
        self._queued: deque[_Entry] = deque()
        self._running: list[_Entry] = []
        self._limit: int | None = None  # once memory has run out
        self._has_failed = False  # the model is loaded anew once the others have ended
        threading.Thread(target=self._serve_or_die, daemon=True).start()

    def ready(self) -> None:
        """Returns once the actor has its node."""

    def submit(self, seat: Seat, job: Job, alone: bool = False) -> None:
        with self._changed:
            if seat.ticket not in self._entries:
                self._entries[seat.ticket] = entry = _Entry(seat, job, alone)
                self._queued.append(entry)
                self._changed.notify()

    def next_event(self, seat: Seat, job: Job, alone: bool, has_reported: bool) -> str | Progress:
        """Wait for the job's next event. With `has_reported`, the pruner has seen its latest progress."""
        self.submit(seat, job, alone)  # a restarted actor does not know it
        entry = self._entries[seat.ticket]
        if has_reported:
            entry.heard.set()
        event = entry.events.get()
        if event == _ENDED or isinstance(event, Exception):
            # This call may be that of a trial which died, while its successor's still waits.
            entry.events.put(event)
        if isinstance(event, Exception):
            raise event
        return event

    def _serve_or_die(self) -> None:
        """After some errors a CUDA context fails at every call. Ray then restarts the worker with a new one."""
        try:
            self._serve()
        except BaseException as error:
            # The message may quote the data, and Ray keeps this in its logs.
            print(
                type(error).__name__, *traceback.format_tb(error.__traceback__), file=sys.stderr, flush=True
            )
            os._exit(1)

    def _serve(self) -> None:
        from trainables.training.pack import Pack

        pack = Pack()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queued or self._running)
            while self._queued and self._admits(self._queued[0]):
                self._begin(pack, self._queued.popleft())
            if pack:
                pack.advance()
            if self._has_failed and not self._running:
                self._has_failed = False
                unload_model()

    def _admits(self, entry: _Entry) -> bool:
        if not self._running:
            return not self._has_failed
        if self._has_failed or entry.alone or self._running[0].alone:
            return False
        return len(self._running) < (self._limit or entry.job.setup.placement.pack) and has_room_for_another()

    def _begin(self, pack: "Pack", entry: _Entry) -> None:
        self._running.append(entry)
        entry.events.put(_BEGUN)
        pack.add(partial(self._run, entry))

    def _run(self, entry: _Entry) -> None:
        last: str | Exception = _ENDED
        try:
            run_with_retries(entry.job, partial(self._attempt, entry), self._note_failure)
        except _CrowdedError:
            self._limit = max(1, len(self._running) // 2)
            self._queued.appendleft(entry)  # it goes on from its checkpoint, once there is room
            return
        except Exception as error:  # as when its failure cannot be recorded
            last = error
        finally:
            self._running.remove(entry)
        entry.events.put(last)

    def _attempt(self, entry: _Entry, job: Job) -> None:
        try:
            attempt(job, partial(self._report, entry), Checkpoints(job.folder))
        except JobError as error:
            if error.is_out_of_memory and len(self._running) > 1:
                raise _CrowdedError from None
            raise

    def _note_failure(self) -> None:
        self._has_failed = True

    def _report(self, entry: _Entry, progress: Progress) -> None:
        entry.heard.clear()
        entry.events.put(progress)
        if entry.seat.may_be_pruned:
            entry.heard.wait(_VERDICT_TIMEOUT_S)


def follow(seat: Seat, job: Job, report: Report) -> None:
    """Pass a job's progress on until it ends. If its worker dies, have it go on from its checkpoint."""
    import ray

    worker = ray.get_actor(seat.worker)
    deaths = 0
    while True:
        event = None
        # Any job of a pack may be the one that kills the worker, so each has its last try to itself.
        alone = 0 < deaths == job.retries
        try:
            while (
                event := ray.get(worker.next_event.remote(seat, job, alone, isinstance(event, dict)))
            ) != _ENDED:
                if event != _BEGUN:
                    report(event)
            return
        except ray.exceptions.RayActorError as error:
            deaths += event is not None  # one that was still queued has lost no try
            if deaths > job.retries:
                return job.mark_failed("its worker died", str(error))
        time.sleep(_RESTART_WAIT_S)
