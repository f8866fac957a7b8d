"""The driver's side of packs: starts their workers, and gives each job a seat in one."""

import math
import time
import uuid
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sweeper.planning.units import Case
from sweeper.runtime.cluster.capacity import live_nodes
from sweeper.runtime.cluster.placement import Placement, fit_together
from sweeper.runtime.pack_worker import PackWorker, Seat
from sweeper.runtime.request import Job
from trainables.methods import Method
from trainables.models.given.checkpoint import is_checkpoint
from trainables.models.given.folder import AdapterFolder

_GRACE_S = 10  # for a new worker to get its first job


def pack_key(case: Case, methods: Iterable[Method] = (), scales_vanilla: bool = False) -> Hashable | None:
    """Return a key that is equal for runs that fit into one worker's memory together, or None if these fit with none.

    Full weights, a whole checkpoint on its Base, that checkpoint scaled, and a merged model each take as much as
    the backbone.
    """
    methods = list(methods)
    if case.task.ships_in or any(method.full_weight_towers() for method in [case.finetune, *methods]):
        return None
    given = case.given.adapters if case.given else ()
    large = tuple(path for path in given if is_checkpoint(path) or AdapterFolder.read(path).beyond_lora)
    if large and (scales_vanilla or any(method.vanilla_scale() != 1 for method in methods)):
        return None
    return case.source.key, large


@dataclass(eq=False)
class Worker:
    name: str
    actor: Any
    placement: Placement
    starting: Any  # a call that ends once the actor has got its node, and after that None
    key: Hashable = None  # of its latest jobs
    seats: set[Seat] = field(default_factory=set)
    started: float = -math.inf

    @property
    def is_idle(self) -> bool:
        """Whether another job may take its room. Otherwise two models would end each other's new workers for ever."""
        is_new = self.starting is not None or (
            self.key is None and time.monotonic() < self.started + _GRACE_S
        )
        return not (self.seats or is_new)


class Packs:
    """Use it in `closing`. The workers keep their backbones loaded until then, or until another job needs the room."""

    def __init__(self) -> None:
        self._workers: list[Worker] = []

    @property
    def placements(self) -> list[Placement]:
        """Those of the workers that have jobs or wait for a node."""
        return [worker.placement for worker in self._workers if worker.seats or worker.starting]

    def find(
        self, placement: Placement, key: Hashable, waiting: int, others: Sequence[Placement]
    ) -> Worker | None:
        """Return a worker with a free seat. `waiting` jobs want one, and the `others` run outside packs.

        Every worker that the cluster can hold gets a job before any gets its share of them.
        """
        jobs = waiting + sum(len(worker.seats) for worker in self._like(placement))
        while len(self._like(placement)) < jobs and self.make_room(placement, others, keep=placement):
            self._start(placement)
        self._note_started()
        alike = self._like(placement)
        share = min(placement.pack, math.ceil(jobs / max(1, len(alike))))
        # Only an actor that has started gets work, since another's node may never come.
        started = [worker for worker in alike if worker.starting is None]
        free = [
            worker
            for worker in started
            if not worker.seats or (worker.key == key and len(worker.seats) < share)
        ]
        return min(free, key=lambda worker: (len(worker.seats), worker.key != key), default=None)

    def seat(self, worker: Worker, key: Hashable, job: Job, may_be_pruned: bool = False) -> Seat:
        """Hand the job over at once, so that jobs which are seated together begin together."""
        seat = Seat(worker.name, uuid.uuid4().hex, may_be_pruned)
        worker.key = key
        worker.seats.add(seat)
        worker.actor.submit.remote(seat, job)
        return seat

    def release(self, seat: Seat) -> None:
        for worker in self._workers:
            worker.seats.discard(seat)

    def make_room(
        self, wanted: Placement, others: Sequence[Placement], keep: Placement | None = None
    ) -> bool:
        """Return whether a further worker or job fits, and end the idle workers that stand in its way."""
        self._note_started()
        staying = [worker for worker in self._workers if not worker.is_idle or worker.placement == keep]
        if not fit_together([wanted, *others, *(worker.placement for worker in staying)]):
            return False
        for worker in [worker for worker in self._workers if worker not in staying]:
            if not fit_together([wanted, *others, *(each.placement for each in self._workers)]):
                self._end(worker)
        return True

    def tidy(self, more_to_come: bool) -> None:
        """End the workers that no job will need, and after a node's loss those in whose place others must restart."""
        for worker in [worker for worker in self._workers if not (more_to_come or worker.seats)]:
            self._end(worker)
        started = [worker for worker in self._workers if worker.starting is None]
        idle = [worker for worker in started if not worker.seats]
        if idle and len(idle) < len(started):
            size = idle[0].placement
            room = sum(node.max_workers(size.cpus, size.gpus) for node in live_nodes())
            if room < sum(worker.placement == size for worker in started):
                self._end(idle[0])

    def close(self) -> None:
        for worker in self._workers.copy():
            self._end(worker)

    def _like(self, placement: Placement) -> list[Worker]:
        return [worker for worker in self._workers if worker.placement == placement]

    def _start(self, placement: Placement) -> None:
        import ray

        name = f"pack-{uuid.uuid4().hex[:8]}"
        # Each job has a call that waits for its events, and a trial that died leaves one behind.
        options = {
            "num_cpus": placement.cpus,
            "num_gpus": placement.gpus,
            "max_concurrency": 8 * placement.pack,
        }
        actor = ray.remote(PackWorker).options(name=name, max_restarts=-1, **options).remote()
        self._workers.append(
            Worker(name, actor, placement, actor.ready.options(max_task_retries=-1).remote())
        )

    def _note_started(self) -> None:
        import ray

        for worker in self._workers:
            if worker.starting and ray.wait([worker.starting], timeout=0)[0]:
                ray.get(worker.starting)
                worker.starting, worker.started = None, time.monotonic()

    def _end(self, worker: Worker) -> None:
        import ray

        ray.kill(worker.actor)
        self._workers.remove(worker)
