"""Ray actors that stay loaded over several rounds of work, where each round depends on the last one's results."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from sweeper.runtime.dispatch import Dispatch
from sweeper.runtime.pool import Outcome, PoolBatch, Work, in_packs, run_pack
from sweeper.runtime.worker import warm_up

Key = TypeVar("Key")


class _Worker:
    def ready(self) -> None:
        warm_up()

    def run(self, work: Work, batches: list[PoolBatch]) -> list[Outcome]:
        return run_pack(work, batches)


class Workers:
    """Use it in `closing`. A Ray Data pool would start its actors anew for each round."""

    def __init__(self, dispatch: Dispatch) -> None:
        self._dispatch = dispatch
        self._size: tuple[float, float] | None = None  # the CPUs and GPUs of each actor
        self._actors: list[Any] = []
        self._starting: dict[Any, Any] = {}  # by the call that ends once an actor has got its node
        self._idle: list[Any] = []

    def run(self, work: Work, batches: Mapping[Key, PoolBatch]) -> Iterator[tuple[Key, Outcome]]:
        """Yield each batch's key and outcome. Batches that need actors of one size run together."""
        sizes = {
            key: (batch.setup.placement.cpus, batch.setup.placement.gpus) for key, batch in batches.items()
        }
        for size in sorted(set(sizes.values()), key=lambda size: (size != self._size, size)):
            if size != self._size:
                self.close()
                self._size = size
            yield from self._run(work, {key: batches[key] for key in batches if sizes[key] == size})

    def close(self) -> None:
        import ray

        for actor in self._actors:
            ray.kill(actor)
        self._actors, self._starting, self._idle = [], {}, []

    def _run(self, work: Work, batches: Mapping[Key, PoolBatch]) -> Iterator[tuple[Key, Outcome]]:
        import ray

        placement = next(iter(batches.values())).setup.placement.single_worker
        retries = self._dispatch.retries
        options = {"num_cpus": placement.cpus, "num_gpus": placement.gpus}
        worker = ray.remote(max_restarts=retries, max_task_retries=retries, **options)(_Worker)
        while len(self._actors) < min(placement.max_workers, len(batches)):
            self._actors.append(worker.remote())
            self._starting[self._actors[-1].ready.remote()] = self._actors[-1]
        waiting = deque(in_packs(batches, len(self._actors)))
        running: dict[Any, tuple[list[Key], Any]] = {}
        details = ""
        while running or (waiting and self._actors):
            # Only an actor that has started gets work, since another's node may never come.
            while waiting and self._idle:
                keys, actor = waiting.popleft(), self._idle.pop()
                running[actor.run.remote(work, [batches[key] for key in keys])] = keys, actor
            for call in ray.wait([*running, *self._starting], timeout=0.2)[0]:
                keys, actor = running.pop(call) if call in running else ([], self._starting.pop(call))
                try:
                    outcomes = ray.get(call) or []
                    self._idle.append(actor)
                except ray.exceptions.RayError as error:
                    details = str(error)
                    outcomes = [Outcome(failure="a worker died", details=details)] * len(keys)
                    self._actors.remove(actor)
                    ray.kill(actor)
                yield from zip(keys, map(Outcome.unless_disk_full, outcomes), strict=True)
            self._dispatch.watch([placement])
        yield from (
            (key, Outcome(failure="a worker died", details=details)) for keys in waiting for key in keys
        )
