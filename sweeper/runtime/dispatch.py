"""Turns references and trials into jobs for this cluster."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sweeper.planning.units import Case, Unit
from sweeper.runtime.cluster.placement import Placement
from sweeper.runtime.request import Job, Setup
from sweeper.store.storage import Location, mirror
from trainables.attacks import Probed
from trainables.models.source import Source
from trainables.scaling.tracing import Tracing
from trainables.training.reference import Reference


@dataclass
class Dispatch:
    placements: Mapping[str, Placement]  # by model
    one_machine: bool
    retries: int
    watch: Callable[[list[Placement]], None] = lambda placements: None
    source_for_workers: Callable[[Source], Source] = lambda source: source
    trials_answer_test: bool = False
    _tasks: dict[Case, Any] = field(default_factory=dict)  # as Ray object references

    def placement(self, case: Case) -> Placement:
        return self.placements[case.model]

    def setup(self, case: Case) -> Setup:
        import ray

        if case not in self._tasks:
            self._tasks[case] = ray.put(case.task)
        source = self.source_for_workers(case.source)
        return Setup(case.key, source, self._tasks[case], case.folder, case.needs, self.placement(case))

    def job(
        self, unit: Unit, evaluations: int, successor: Unit | None = None, tracing: Tracing | None = None
    ) -> Job:
        """Return the job that trains a unit, and remove all that an earlier attempt left but checkpoints.

        Args:
            unit: A reference or a trial.
            evaluations: How often it answers the validation probes.
            successor: A longer trial that goes on from its end.
            tracing: What a search wants to know of its scaled models.
        """
        assert unit.method is not None and unit.seed is not None
        repeated = None
        if tracing and unit.trained:  # a finished run is repeated for the sake of its scaled models
            repeated = unit.folder.record()
        unit.folder.clear(keep_findings=repeated is not None)
        references = {}
        needs: list[Location] = []
        left_out = []
        if unit.is_trial:
            left_out = unit.left_out
            for name, reference in unit.references.items():
                references[name] = _as_reference(reference)
                needs += reference.adapters
        return Job(
            setup=self.setup(unit.case),
            folder=unit.folder,
            name=unit.name,
            method=unit.method,
            seed=unit.seed,
            frozen_adapters=list(map(mirror, unit.frozen_adapters)),
            references=references,
            needs=tuple(needs),
            evaluations=evaluations,
            basis=unit.basis,
            successor=successor.folder if successor else None,
            left_out=left_out,
            attacks=[attack for attack in unit.cheap_attacks if not isinstance(attack, Probed)],
            one_machine=self.one_machine,
            retries=self.retries,
            tracing=tracing,
            repeated=repeated,
            answers_test=self.trials_answer_test and unit.is_trial,
        )


def _as_reference(unit: Unit) -> Reference:
    return Reference(tuple(map(mirror, unit.adapters)), unit.folder.shared, unit.metrics("validation") or {})
