"""What every stage of one `sweeper run` or `sweeper audit` is given."""

from dataclasses import dataclass
from functools import cached_property

from sweeper.outputs.display import Display
from sweeper.outputs.monitor import Monitor
from sweeper.outputs.tracking import Tracker
from sweeper.planning.units import Case, Unit
from sweeper.runtime.cluster import nodes
from sweeper.runtime.cluster.allocation import Allocation
from sweeper.runtime.cluster.weights import SharedWeights
from sweeper.runtime.dispatch import Dispatch
from sweeper.spec.schema import Spec
from sweeper.store.folder import RunFolder


@dataclass(frozen=True)
class Run:
    spec: Spec
    folder: RunFolder
    cases: list[Case]
    allocation: Allocation
    display: Display
    tracker: Tracker
    monitor: Monitor

    @cached_property
    def references(self) -> list[Unit]:
        """Each distinct Base, Vanilla and Retrain."""
        units = []
        for case in self.cases:
            units.append(case.base())
            for seed in self.spec.seeds:
                units += case.references(seed).values()
        return list(dict.fromkeys(filter(None, units)))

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
