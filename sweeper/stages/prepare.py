"""The first stage: everything that can refuse the spec comes here, before any training."""

from collections.abc import Callable

from sweeper.outputs.display import Display
from sweeper.outputs.monitor import Monitor
from sweeper.outputs.tracking import Tracker
from sweeper.planning.cases import make_cases
from sweeper.planning.units import Case
from sweeper.runtime.cluster.allocation import Allocation
from sweeper.runtime.cluster.connection import Cluster
from sweeper.runtime.cluster.waiting import NodeWatch
from sweeper.spec.schema import Spec
from sweeper.stages.run import Run
from sweeper.store import migrate, storage
from sweeper.store.folder import RunFolder


def prepare(
    spec: Spec, folder: RunFolder, display: Display, cluster: Cluster, warn: Callable[[str], None]
) -> Run:
    """Find the data, the models and room for them. `warn` hears the notices about the data and the models."""
    watch = NodeWatch(spec.resources.node_timeout, display.say)
    allocation = Allocation(cluster, spec, watch, display.warn)
    display.warn(*spec.notices)
    display.stage("Checking the data and the models")
    folder = RunFolder(folder.path)  # it knows nothing that an earlier sweep of this command has read
    cases = make_cases(spec, folder, _on_gpu(allocation), warn)
    if _gpus_turn_out_unreal(allocation, cases):
        cases = make_cases(spec, folder, _on_gpu(allocation), lambda notice: None)
    cases = [migrate.with_adopted_trials(case, spec) for case in cases]
    tracker = Tracker(spec, folder, display.warn)
    monitor = Monitor(display, tracker, spec.select.utility_floor)
    return Run(spec, folder, cases, allocation, display, tracker, monitor)


def _on_gpu(allocation: Allocation) -> dict[str, bool]:
    return {model: placement.on_gpu for model, placement in allocation.placements.items()}


def _gpus_turn_out_unreal(allocation: Allocation, cases: list[Case]) -> bool:
    """Ask a live node whether the GPUs are real. That decides the precision, which is part of every id."""
    ran_on_gpus = any(storage.names(case.vanilla(case.first_seed).folder.path) for case in cases)
    if allocation.cluster.private or not allocation.on_gpus or ran_on_gpus:
        return False
    with allocation.worker_nodes():
        allocation.check_gpus()
    return not allocation.on_gpus
