"""Places a spec's models on a cluster, and checks that the nodes can do the work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from sweeper.planning.cost import count_parameters
from sweeper.runtime.cluster import nodes
from sweeper.runtime.cluster.capacity import ASSUMED_TRIALS, live_nodes
from sweeper.runtime.cluster.connection import Cluster
from sweeper.runtime.cluster.waiting import NodeWatch
from sweeper.spec.schema import Spec


class Allocation:
    """Each model's placement on the cluster."""

    def __init__(self, cluster: Cluster, spec: Spec, watch: NodeWatch, warn: Callable[[str], None]) -> None:
        self.cluster = cluster
        self.watch = watch
        self._warn = warn
        capacity = cluster.capacity()
        self.placements = {
            model.label: capacity.place(
                spec.resources_for(model), count_parameters(model, spec.home), spec.trial_count
            )
            for model in spec.models
        }
        if capacity.unknown:
            warn(
                f"The autoscaler's limits cannot be read ({capacity.unknown}), "
                f"so it is asked for at most {ASSUMED_TRIALS} more trials at once."
            )
        self.check_gpus()

    @property
    def on_gpus(self) -> bool:
        return any(placement.on_gpu for placement in self.placements.values())

    def check_gpus(self) -> None:
        """Check the drivers of the live nodes, and fall back to CPUs if their GPUs exist only in Ray."""
        if not self.on_gpus:
            return
        nodes.require_gpu_drivers(self.cluster.private)
        if not self.cluster.private and nodes.gpus_are_logical():
            self._warn("Ray counts GPUs that its nodes do not have, so the work runs on their CPUs.")
            for model, placement in self.placements.items():
                self.placements[model] = replace(placement, logical_gpus=True)

    @contextmanager
    def worker_nodes(self) -> Iterator[None]:
        """Keep enough nodes alive for the smallest trial, on GPUs if any is. An autoscaler may start them."""
        from ray.util import placement_group, remove_placement_group

        smallest = min(self.placements.values(), key=lambda size: (not size.gpus, size.workers))
        if smallest.fits(live_nodes()):
            yield
            return
        group = placement_group([smallest.bundle] * smallest.workers, smallest.packing)
        try:
            self.watch([smallest])
            while not group.wait(timeout_seconds=1):
                self.watch([smallest])
            self.watch.stop_waiting()
            yield
        finally:
            remove_placement_group(group)
