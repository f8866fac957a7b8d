"""Fits a spec's resources to a cluster."""

import math
from dataclasses import dataclass

from sweeper.spec import Resources
from trainables.errors import InputError
from trainables.strategy import Strategy

DRIVER_CPUS = 0.01  # for the Tune trial that waits on a Ray Train job
_LEAST_CPUS = 0.25
_CPUS_PER_GPU = 4


@dataclass(frozen=True)
class Node:
    """A kind of machine, and the most of it that the cluster can have."""

    cpus: float
    gpus: float
    count: int = 1


@dataclass(frozen=True)
class Placement:
    workers: int
    cpus: float
    gpus: float
    strategy: Strategy
    checkpoint_interval: float
    room: int  # workers that the cluster can hold at once
    logical_gpus: bool = False  # Ray counts them, but they are not there
    feature_cache_bytes: int | None = None
    fits_one_node: bool = False  # whether some node can hold all the workers of a trial

    @property
    def on_gpu(self) -> bool:
        return self.gpus > 0 and not self.logical_gpus

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))

    @property
    def share(self) -> float:
        """Of the whole cluster, for one job."""
        return self.workers / self.room


def place(resources: Resources, nodes: list[Node]) -> Placement:
    """Fill in what the spec leaves out. Fails where the cluster could never run one trial."""
    workers = resources.workers
    all_cpus, all_gpus = sum(n.cpus * n.count for n in nodes), sum(n.gpus * n.count for n in nodes)
    gpus = resources.gpus_per_worker if resources.gpus_per_worker is not None else float(all_gpus > 0)
    drivers = workers > 1

    def room(cpus: float) -> int:
        def fits(node: Node) -> int:
            count = int(node.cpus / cpus + 1e-9)
            if gpus:
                count = min(count, int(node.gpus) * int(1 / gpus + 1e-9))
            # Drivers may land on any node, and must not take the place of a worker.
            while (
                drivers
                and count
                and count * cpus + math.ceil(count / workers) * DRIVER_CPUS > node.cpus + 1e-9
            ):
                count -= 1
            return count

        return sum(fits(node) * node.count for node in nodes)

    cpus = resources.cpus_per_worker
    if cpus is None:
        options = [*range(_CPUS_PER_GPU if gpus else 1, 0, -1), 0.98, 0.49, 0.32, _LEAST_CPUS]
        wanted = room(_LEAST_CPUS) if gpus else max(workers, int(all_cpus))
        cpus = next((option for option in options if room(option) >= wanted), _LEAST_CPUS)
    if room(cpus) < workers:
        each = f"{cpus:g} CPUs" + (f" and {gpus:g} GPUs" if gpus else "")
        raise InputError(
            f"resources: a trial asks for {workers} worker{'s' * (workers > 1)} with {each} each, and this cluster "
            f"({all_cpus:g} CPUs, {all_gpus:g} GPUs) can hold at most {room(cpus)}. "
            "Lower resources.workers, cpus_per_worker or gpus_per_worker."
        )
    stage = (
        resources.zero_stage
        if resources.zero_stage is not None
        else 2
        if workers > 1 or resources.offload
        else 0
    )
    recompute = gpus > 0 if resources.gradient_checkpointing is None else resources.gradient_checkpointing
    strategy = Strategy(stage, resources.offload, resources.micro_batch_size, recompute, resources.deepspeed)
    return Placement(
        workers,
        cpus,
        gpus,
        strategy,
        resources.checkpoint_interval,
        room(cpus),
        feature_cache_bytes=int(resources.feature_cache_gb * 10**9),
    )
