"""The state that the stages of one `sweeper run` or `sweeper audit` share."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from sweeper.outputs.display import Display
from sweeper.outputs.monitor import Monitor
from sweeper.outputs.people import Count
from sweeper.outputs.tracking import Tracker
from sweeper.planning.units import Case, Unit
from sweeper.runtime.cluster import nodes
from sweeper.runtime.cluster.allocation import Allocation
from sweeper.runtime.cluster.weights import SharedWeights
from sweeper.runtime.dispatch import Dispatch
from sweeper.spec.schema import Spec
from sweeper.store.folder import Record, RunFolder
from sweeper.tuning.opening import open_study
from sweeper.tuning.studies import Study


class Run:
    allocation: Allocation  # `prepare` sets these two
    cases: list[Case]

    def __init__(self, spec: Spec, folder: RunFolder, display: Display, audit: Sequence[str] | None) -> None:
        self.spec = spec
        self.folder = folder
        self.display = display
        self.audit_only = audit is not None
        self.audit_ids = audit  # as `sweeper audit` was given them
        self.tracker = Tracker(spec, folder, display.warn)
        self.monitor = Monitor(display, self.tracker, spec.select.utility_floor)
        self.studies: list[Study] = []
        self.counts: list[Count] = []  # of people, for each model, once the stages have run

    @cached_property
    def references(self) -> list[Unit]:
        """Each distinct Base, Vanilla and Retrain."""
        units = []
        for case in self.cases:
            units.append(case.base())
            units += [unit for seed in self.spec.seeds for unit in case.references(seed).values()]
        return list(dict.fromkeys(filter(None, units)))

    @property
    def trials(self) -> list[Unit]:
        return [unit for study in self.studies for unit in study.units]

    @property
    def units(self) -> list[Unit]:
        """The references and trials, in the order of the results' rows."""
        return self.references + self.trials

    def changed_models(self, manifest: dict[str, Any]) -> list[str]:
        """Return a sentence for each model or adapter whose content is not what an earlier run recorded."""
        changes = []
        for case in self.cases:
            earlier = manifest.get("models", {}).get(case.model)
            if earlier is None:
                continue
            adapter = {
                "adapter_key": case.given and case.given.key,
                "processor_key": case.source.processor_key,
            }
            if earlier["version"] != case.source.version:
                changes.append(f"The model {case.source.name} has changed since the last run.")
            elif earlier["adapter_key"] and any(earlier.get(key, now) != now for key, now in adapter.items()):
                changes.append(f"The adapter or checkpoint {case.model} has changed since the last run.")
            elif earlier["settings"]["image_processor"] != case.source.image_processor:
                changes.append(f"The model {case.model} gets its images otherwise than in the last run.")
        return list(dict.fromkeys(changes))

    def open_studies(self, case: Case, seeds: list[int], records: dict[str, Record]) -> None:
        """Open a study for each method on the case, for the `seeds` that give it something to unlearn."""
        for space in self.spec.spaces:
            own = seeds
            if space.method.starts_from == "base":  # it needs no forget set, only someone to leave out
                own = [seed for seed in self.spec.seeds if seed in seeds or case.vanilla(seed).left_out]
            if own:
                self.studies.append(open_study(self.spec, case, space, own, records))

    @cached_property
    def dispatch(self) -> Dispatch:
        """Start Ray, or a first worker node, on first use, so that a run with nothing to do needs neither."""
        allocation = self.allocation
        retries = self.spec.resources.retries
        if allocation.cluster.private:
            self.display.stage("Starting Ray")
            allocation.cluster.connect()
            return Dispatch(allocation.placements, one_machine=True, retries=retries)
        self.display.stage("Checking the worker nodes")  # the checks at the start may have met only the head
        weights = SharedWeights(self.folder)
        with allocation.worker_nodes():
            allocation.check_gpus()
            self.require_shared_files()
            for case in self.cases:
                weights(case.source)
        return Dispatch(allocation.placements, False, retries, allocation.watch, weights)

    def require_shared_files(self) -> None:
        """Refuse the run unless every live node sees the run folder, the data, the models and the plugins."""
        built_in = {self.folder.models / case.source.version for case in self.cases}  # these are made later
        needs = dict.fromkeys(need for case in self.cases for need in case.needs if need not in built_in)
        nodes.require_shared(self.folder, list(needs), self.spec.plugins)
