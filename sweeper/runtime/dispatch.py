"""Turns units of work into jobs for this cluster, and says when there is room for one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sweeper.planning.units import Case, Unit
from sweeper.runtime.cluster.placement import Placement
from sweeper.runtime.cluster.waiting import Watch
from sweeper.runtime.job import Job, Setup
from sweeper.store.storage import mirror
from trainables.models.source import Source
from trainables.training.reference import Reference


@dataclass
class Dispatch:
    placements: Mapping[str, Placement]  # by model
    one_machine: bool
    retries: int
    watch: Watch = lambda placements: None
    for_workers: Callable[[Source], Source] = lambda source: source
    _tasks: dict[Case, Any] = field(default_factory=dict)

    def placement(self, case: Case) -> Placement:
        return self.placements[case.model]

    def has_room(self, case: Case, running: Iterable[Job]) -> bool:
        """A job starts only if all its workers fit, so none holds a part of the cluster while it waits."""
        placements = [self.placement(case), *(job.setup.placement for job in running)]
        # A one-worker trial can use the gaps that wider ones leave on their nodes.
        wide = sum(own.workers / own.room for own in placements if own.workers > 1)
        return max(wide, sum(own.share for own in placements)) <= 1 + 1e-9

    def setup(self, case: Case) -> Setup:
        import ray

        if case not in self._tasks:
            self._tasks[case] = ray.put(case.task)
        source = self.for_workers(case.source)
        return Setup(case.key, source, self._tasks[case], case.folder, case.needs, self.placement(case))

    def job(self, unit: Unit, evaluations: int, successor: Unit | None = None) -> Job:
        """A job that starts `unit` from its checkpoint or afresh. What else an earlier attempt left is removed."""
        assert unit.method is not None and unit.seed is not None
        unit.folder.clear()
        others = unit.references if unit.is_trial else {}
        references = {
            name: Reference(
                tuple(map(mirror, other.adapters)), other.folder.shared, other.metrics("validation") or {}
            )
            for name, other in others.items()
        }
        needs = tuple(adapter for other in others.values() for adapter in other.adapters)
        beneath = list(map(mirror, unit.beneath))
        return Job(
            self.setup(unit.case),
            unit.folder,
            unit.name,
            unit.method,
            unit.seed,
            beneath,
            references,
            needs,
            evaluations,
            unit.basis,
            successor.folder if successor else None,
        )
