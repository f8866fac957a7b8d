"""Turns units of work into jobs for this cluster."""

from dataclasses import dataclass, field
from typing import Any

from sweeper.job import Job, Setup
from sweeper.placement import Placement
from sweeper.work import Case, Unit
from trainables.reference import Reference


@dataclass
class Dispatch:
    placement: Placement
    one_machine: bool
    _tasks: dict[Case, Any] = field(default_factory=dict)

    def setup(self, case: Case) -> Setup:
        import ray

        if case not in self._tasks:
            self._tasks[case] = ray.put(case.task)
        return Setup(case.key, case.source, self._tasks[case], case.folder.features, self.placement)

    def job(self, unit: Unit, evaluations: int) -> Job:
        """A job that starts `unit` afresh. What an earlier attempt left is removed."""
        assert unit.method is not None and unit.seed is not None
        unit.slot.clear()
        references = {
            name: Reference(tuple(other.adapters), other.slot.shared, other.metrics("validation") or {})
            for name, other in (unit.references if unit.is_trial else {}).items()
        }
        return Job(
            self.setup(unit.case),
            unit.slot,
            unit.name,
            unit.method,
            unit.seed,
            unit.beneath,
            references,
            evaluations,
        )
