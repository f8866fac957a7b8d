"""Fits a spec's resources to a cluster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sweeper.spec.schema import Resources
from trainables.distributed.strategy import Strategy
from trainables.errors import InputError

# What a process reserves that only waits on a Ray Train job. With a CPU it could take a worker's place,
# and on a worker's node it would go when that node does.
ON_THE_HEAD = {"node:__internal_head__": 0.001}
_LEAST_CPUS = 0.25
_CPUS_PER_GPU = 4


@dataclass(frozen=True)
class Node:
    """A kind of machine, and the most of it that the cluster can have."""

    cpus: float
    gpus: float
    count: int = 1
    limit: int | None = None  # for a kind that an autoscaler starts: its most nodes, of all kinds together

    def holds(self, cpus: float, gpus: float) -> int:
        """How many such workers fit on one of these."""
        count = int(self.cpus / cpus + 1e-9)
        return min(count, int(self.gpus) * int(1 / gpus + 1e-9)) if gpus else count


def _most(nodes: Sequence[Node], amount: Callable[[Node], float]) -> float:
    """The greatest total of `amount` that the cluster can reach."""
    total, started = 0.0, 0
    for node in sorted(nodes, key=amount, reverse=True):
        count = node.count
        if node.limit is not None:
            count = min(count, node.limit - started)
            started += count
        total += amount(node) * count
    return total


@dataclass(frozen=True)
class Placement:
    workers: int
    cpus: float
    gpus: float
    strategy: Strategy
    checkpoint_interval: float
    room: int  # workers that the cluster can hold at once, in whole trials
    logical_gpus: bool = False  # Ray counts them, but they are not there
    feature_cache_bytes: int | None = None
    fits_one_node: bool = False  # whether some node can hold all the workers of a trial
    spare: int = 0  # further workers that fit in the gaps that whole trials leave

    @property
    def on_gpu(self) -> bool:
        return self.gpus > 0 and not self.logical_gpus

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))

    @property
    def share(self) -> float:
        """Of the whole cluster, for one job."""
        return self.workers / (self.room + self.spare)

    @property
    def alone(self) -> "Placement":
        """For one such worker that works by itself."""
        return replace(self, workers=1, room=self.room + self.spare, spare=0, fits_one_node=True)

    @property
    def bundle(self) -> dict[str, float]:
        """One worker's resources, by Ray's names."""
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})

    @property
    def needs(self) -> str:
        together = " on one node" if self.fits_one_node and self.workers > 1 else ""
        return _in_words(self.workers, self.cpus, self.gpus) + together

    def fits(self, nodes: Sequence[Node]) -> bool:
        """Whether these nodes could run one trial."""
        held = [node.holds(self.cpus, self.gpus) for node in nodes]
        return (max(held, default=0) if self.fits_one_node else sum(held)) >= self.workers


def _in_words(workers: int, cpus: float, gpus: float) -> str:
    def counted(number: float, noun: str) -> str:
        return f"{number:g} {noun}{'s' * (number != 1)}"

    each = counted(cpus, "CPU") + (f" and {counted(gpus, 'GPU')}" if gpus else "")
    return f"{counted(workers, 'worker')} with {each}" + " each" * (workers > 1)


def place(resources: Resources, nodes: list[Node]) -> Placement:
    """Fill in what the spec leaves out. Fails where the cluster could never run one trial."""
    workers = resources.workers
    all_cpus, all_gpus = _most(nodes, lambda node: node.cpus), _most(nodes, lambda node: node.gpus)
    gpus = resources.gpus_per_worker if resources.gpus_per_worker is not None else float(all_gpus > 0)

    def held(cpus: float, together: int = 1) -> int:
        """The most workers at once, where groups of this many share a node."""
        return int(_most(nodes, lambda node: node.holds(cpus, gpus) // together * together))

    cpus = resources.cpus_per_worker
    if cpus is None:
        options = [*range(_CPUS_PER_GPU if gpus else 1, 0, -1), 0.5, 0.33, _LEAST_CPUS]
        wanted = held(_LEAST_CPUS) if gpus else max(workers, int(all_cpus))
        cpus = next((option for option in options if held(option) >= wanted), _LEAST_CPUS)
    if held(cpus) < workers:
        grown = " at its largest" if any(node.limit for node in nodes) else ""
        raise InputError(
            f"resources: a trial asks for {_in_words(workers, cpus, gpus)}, and this cluster "
            f"({all_cpus:g} CPUs, {all_gpus:g} GPUs{grown}) can hold at most {held(cpus)}. "
            "Lower resources.workers, cpus_per_worker or gpus_per_worker."
        )
    fits_one_node = held(cpus, together=workers) > 0
    room = held(cpus, together=workers) if fits_one_node else held(cpus) // workers * workers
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
        room,
        feature_cache_bytes=int(resources.feature_cache_gb * 10**9),
        fits_one_node=fits_one_node,
        spare=held(cpus) - room,
    )
