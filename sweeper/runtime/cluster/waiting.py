"""Says when a sweep waits for nodes, and gives up once it has waited too long."""

import time
from collections.abc import Callable, Collection

from sweeper.durations import duration
from sweeper.runtime.cluster.capacity import live_nodes
from sweeper.runtime.cluster.placement import Placement
from trainables.errors import InputError

_CHECK_INTERVAL_S = 1.0


class NoNodesError(InputError):
    """The nodes that the work needs did not come."""


class NodeWatch:
    """Times out jobs that Ray would keep pending for ever. Call it often, with the submitted jobs' placements.

    The clock runs only while the live nodes can hold none of them, so a sweep goes on with fewer nodes.
    """

    def __init__(self, timeout: float, say: Callable[[str], None]) -> None:
        self._timeout, self._say = timeout, say
        self._last_check = -_CHECK_INTERVAL_S
        self._waiting_since: float | None = None

    def __call__(self, placements: Collection[Placement]) -> None:
        now = time.monotonic()
        if now < self._last_check + _CHECK_INTERVAL_S:
            return
        self._last_check = now
        nodes = live_nodes()
        if not placements or any(placement.fits(nodes) for placement in placements):
            self.stop_waiting()
            return
        wanted = ", or ".join(sorted(set(map(str, placements))))
        if self._waiting_since is None:
            self._waiting_since = now
            self._say(f"  Waiting up to {duration(self._timeout)} for nodes to hold {wanted}")
        elif now > self._waiting_since + self._timeout:
            cpus, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
            raise NoNodesError(
                f"No nodes came in {duration(self._timeout)} to hold {wanted}. "
                f"The live nodes have {cpus:g} CPUs and {gpus:g} GPUs.{_last_launch_failure()} "
                "See `ray status`, or raise resources.node_timeout. "
                "Finished work is kept: run the same command to go on."
            )

    def stop_waiting(self) -> None:
        if self._waiting_since is not None:
            self._say(f"  The nodes came after {duration(time.monotonic() - self._waiting_since)}")
        self._waiting_since = None


def _last_launch_failure() -> str:
    """Describe the autoscaler's last failure to start a node, with the cloud's reason, such as a quota."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status

    failures = get_cluster_status(ray.get_runtime_context().gcs_address).failed_launches
    if not failures:
        return ""
    last = max(failures, key=lambda failure: failure.request_ts_s)
    reason = f" ({last.details})" if last.details else ""
    return f" The autoscaler could not start a node of type {last.ray_node_type_name}{reason}."
