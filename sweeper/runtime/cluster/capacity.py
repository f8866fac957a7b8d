"""Finds the machines that a cluster has, and those that its autoscaler may add."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from sweeper.runtime.cluster.placement import ON_THE_HEAD, Node, Placement, place
from sweeper.spec.schema import Resources
from trainables.errors import InputError

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
ASSUMED_TRIALS = 8  # that a cluster with unknown limits is asked to hold at once


@dataclass(frozen=True)
class Capacity:
    nodes: list[Node]
    unknown: str | None = None  # why an autoscaler's limits could not be read; `nodes` are then the live ones

    def place(self, resources: Resources, weights: int | None = None, runs: int = 1) -> Placement:
        if self.unknown is None:
            return place(resources, self.nodes, weights, runs)
        gpus = resources.gpus_per_worker
        if gpus is None and not any(node.gpus for node in self.nodes):
            raise InputError(
                f"This cluster scales itself, but its limits cannot be read ({self.unknown}), so it is not known "
                "whether it can have GPUs. Set resources.gpus_per_worker: 1 for a GPU each, or 0 to work on CPUs."
            )
        # The smallest nodes that the autoscaler could add hold one worker each.
        added = Node(resources.cpus_per_worker or 1, int(gpus != 0), ASSUMED_TRIALS * resources.workers)
        return place(resources, [*self.nodes, added])


def _node(resources: Mapping[str, float], count: int = 1, limit: int | None = None) -> Node:
    return Node(resources.get("CPU", 0), resources.get("GPU", 0), count, limit)


def live_nodes() -> list[Node]:
    """Return the nodes that are alive, with the head first."""
    import ray

    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return list(map(_node, sorted(alive, key=ON_THE_HEAD.keys().isdisjoint)))


def cluster_capacity() -> Capacity:
    import ray

    # A managed Ray may publish its limits. Open-source Ray does not.
    published = ray._private.state.state.get_cluster_config()
    if published and published.node_group_configs:
        groups = published.node_group_configs  # a count of -1 means no limit
        return Capacity([_node(group.resources, group.max_count % 10_000) for group in groups])
    head, *workers = live_nodes()
    try:
        types = ray.get(ray.remote(num_cpus=0, resources=ON_THE_HEAD)(_autoscaled_types).remote())
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        return Capacity([head, *workers], unknown=f"{type(cause).__name__}: {cause}".splitlines()[0][:200])
    if not workers and any(not node.cpus for node in types):
        return Capacity([head], unknown="a type of worker node declares no resources")
    counted = {(node.cpus, node.gpus) for node in types}
    joined_by_hand = [node for node in workers if (node.cpus, node.gpus) not in counted]
    return Capacity([head, *joined_by_hand, *types])


def worker_types(config: Mapping[str, Any]) -> list[Node]:
    """Return the types of worker node in an autoscaler's configuration, which has the form of cluster.yaml."""
    limit = config.get("max_workers")
    types = []
    for name, node_type in config["available_node_types"].items():
        count = node_type.get("max_workers", 0 if name == config["head_node_type"] else limit)
        if count:
            types.append(_node(node_type.get("resources", {}), count, limit))
    return types


def _autoscaled_types() -> list[Node]:
    """On the head, read the limits where the autoscaler reads them. Ray has no call for this."""
    from ray.experimental.internal_kv import _internal_kv_get

    options = _monitor_options()
    if options is not None:
        file = options.get("--autoscaling-config")
        return worker_types(yaml.safe_load(Path(file).expanduser().read_bytes())) if file else []
    if "RAY_CLUSTER_NAME" in os.environ:  # KubeRay's autoscaler runs in a separate container
        return kuberay_types()
    if _internal_kv_get("AutoscalerMetricsAddress"):
        raise LookupError("the autoscaler does not run on the head")
    return []


def _monitor_options() -> dict[str, str] | None:
    """Return the options of this cluster's monitor process, which is the autoscaler if it has a configuration."""
    import ray

    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if any("autoscaler" in word and word.endswith("monitor.py") for word in words):
            options = dict(word.split("=", 1) for word in words if "=" in word)
            if options.get("--gcs-address", "").endswith(f":{port}"):
                return options
    return None


def kuberay_types() -> list[Node]:
    """Read the RayCluster resource, as the head's service account may where autoscaling is on."""
    from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

    namespace = os.environ.get("RAY_CLUSTER_NAMESPACE") or _POD_NAMESPACE.read_text().strip()
    return worker_types(AutoscalingConfigProducer(os.environ["RAY_CLUSTER_NAME"], namespace)())
