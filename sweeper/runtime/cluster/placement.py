"""Fits a spec's resources to a cluster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sweeper.spec.schema import Resources
from trainables.distributed.strategy import Strategy
from trainables.errors import InputError

# The reservation of a process that only waits on a Ray Train job. With a CPU it could take a worker's place,
# and on a worker's node it would die with that node.
ON_THE_HEAD = {"node:__internal_head__": 0.001}
_MIN_CPUS = 0.25
_CPUS_PER_GPU = 4
_GPU_PACK = 8
# By the number of weights below which a model leaves a GPU waiting for the host, the workers that then share one.
_WORKERS_PER_GPU = {100_000_000: 4, 500_000_000: 2}


@dataclass(frozen=True)
class Node:
    """A type of machine, and how many of them the cluster can have."""

    cpus: float
    gpus: float
    count: int = 1
    limit: int | None = None  # for a type that an autoscaler starts: its limit on the nodes of all types

    def max_workers(self, cpus: float, gpus: float) -> int:
        """Return how many workers of this size fit on one such machine."""
        count = int(self.cpus / cpus + 1e-9)
        return min(count, int(self.gpus) * int(1 / gpus + 1e-9)) if gpus else count


def _max_total(nodes: Sequence[Node], amount: Callable[[Node], float]) -> float:
    """Return the greatest total of `amount` that the cluster can reach."""
    total = 0.0
    started = 0
    for node in sorted(nodes, key=amount, reverse=True):
        count = node.count
        if node.limit is not None:
            count = min(count, node.limit - started)
            started += count
        total += amount(node) * count
    return total


@dataclass(frozen=True)
class Placement:
    """The workers of one job: their number and size, and how many of them the cluster can hold."""

    workers: int
    cpus: float
    gpus: float
    strategy: Strategy
    checkpoint_interval: float
    max_workers: int  # that the cluster can hold at once, counting only complete trials
    logical_gpus: bool = False  # Ray counts them, but they are not there
    feature_cache_bytes: int | None = None
    fits_one_node: bool = False  # whether some node can hold all the workers of a trial
    spare_workers: int = 0  # that fit in the gaps between complete trials
    asked_pack: int | None = None

    @property
    def pack(self) -> int:
        """The most runs that a worker trains or probes together. It takes fewer where its memory is short."""
        if self.workers > 1 or self.strategy.zero_stage:
            return 1
        return self.asked_pack or (_GPU_PACK if self.on_gpu else 1)  # one run fills a CPU core

    @property
    def on_gpu(self) -> bool:
        return self.gpus > 0 and not self.logical_gpus

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))

    @property
    def cluster_share(self) -> float:
        """The fraction of the cluster that one job takes."""
        return self.workers / (self.max_workers + self.spare_workers)

    @property
    def single_worker(self) -> "Placement":
        """The placement of one such worker that works by itself."""
        max_workers = self.max_workers + self.spare_workers
        return replace(self, workers=1, max_workers=max_workers, spare_workers=0, fits_one_node=True)

    @property
    def bundle(self) -> dict[str, float]:
        """One worker's resources, by Ray's names."""
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})

    @property
    def packing(self) -> str:
        """The strategy of the job's placement group, by Ray's name."""
        return "STRICT_PACK" if self.fits_one_node else "PACK"

    def __str__(self) -> str:
        together = " on one node" if self.fits_one_node and self.workers > 1 else ""
        return _describe(self.workers, self.cpus, self.gpus) + together

    def fits(self, nodes: Sequence[Node]) -> bool:
        """Say whether these nodes could run one trial."""
        counts = [node.max_workers(self.cpus, self.gpus) for node in nodes]
        return (max(counts, default=0) if self.fits_one_node else sum(counts)) >= self.workers


def fit_together(jobs: Sequence[Placement]) -> bool:
    """Say whether all these jobs' workers fit at once, so that no job holds resources while it waits."""
    # A one-worker trial can use the gaps that wider ones leave on their nodes.
    wide_share = sum(job.workers / job.max_workers for job in jobs if job.workers > 1)
    return max(wide_share, sum(job.cluster_share for job in jobs)) <= 1 + 1e-9


def _default_gpus(resources: Resources, nodes: list[Node], weights: int | None, runs: int) -> float:
    """Return a whole GPU, or for a small model a part of one, as long as each worker gets a run and a core."""
    all_gpus = _max_total(nodes, lambda node: node.gpus)
    if not all_gpus or resources.workers > 1 or weights is None:
        return float(all_gpus > 0)
    by_size = max((count for limit, count in _WORKERS_PER_GPU.items() if weights < limit), default=1)
    by_cores = min(node.cpus / node.gpus for node in nodes if node.gpus) / (resources.cpus_per_worker or 1)
    most = min(by_size, by_cores, runs / all_gpus)
    return next(1 / count for count in (4, 2, 1) if count <= max(1, most))


def _describe(workers: int, cpus: float, gpus: float) -> str:
    def count(number: float, noun: str) -> str:
        return f"1 {noun}" if number == 1 else f"{number:g} {noun}s"

    size = count(cpus, "CPU") + (f" and {count(gpus, 'GPU')}" if gpus else "")
    return f"{workers} workers with {size} each" if workers > 1 else f"1 worker with {size}"


def place(resources: Resources, nodes: list[Node], weights: int | None = None, runs: int = 1) -> Placement:
    """Fill in the resources that the spec leaves out, and refuse a trial that the cluster could never run.

    `weights` is the model's size, if it is known, and `runs` the number of the sweep's trials.
    """
    workers = resources.workers
    all_cpus = _max_total(nodes, lambda node: node.cpus)
    all_gpus = _max_total(nodes, lambda node: node.gpus)
    gpus = resources.gpus_per_worker
    if gpus is None:
        gpus = _default_gpus(resources, nodes, weights, runs)

    def capacity(cpus: float, together: int = 1) -> int:
        """Return how many workers fit at once, where groups of `together` must share a node."""
        return int(_max_total(nodes, lambda node: node.max_workers(cpus, gpus) // together * together))

    cpus = resources.cpus_per_worker
    if cpus is None:
        options = [*range(_CPUS_PER_GPU if gpus else 1, 0, -1), 0.5, 0.33, _MIN_CPUS]
        wanted = capacity(_MIN_CPUS) if gpus else max(workers, int(all_cpus))
        cpus = next((option for option in options if capacity(option) >= wanted), _MIN_CPUS)
    if capacity(cpus) < workers:
        grown = " at its largest" if any(node.limit for node in nodes) else ""
        raise InputError(
            f"resources: a trial asks for {_describe(workers, cpus, gpus)}, and this cluster "
            f"({all_cpus:g} CPUs, {all_gpus:g} GPUs{grown}) can hold at most {capacity(cpus)}. "
            "Lower resources.workers, cpus_per_worker or gpus_per_worker."
        )
    packed = capacity(cpus, together=workers)
    max_workers = packed or capacity(cpus) // workers * workers
    stage = resources.zero_stage
    if stage is None:
        stage = 2 if workers > 1 or resources.offload else 0
    recompute = resources.gradient_checkpointing
    strategy = Strategy(stage, resources.offload, resources.micro_batch_size, recompute, resources.deepspeed)
    return Placement(
        workers=workers,
        cpus=cpus,
        gpus=gpus,
        strategy=strategy,
        checkpoint_interval=resources.checkpoint_interval,
        max_workers=max_workers,
        feature_cache_bytes=int(resources.feature_cache_gb * 10**9),
        fits_one_node=packed > 0,
        spare_workers=capacity(cpus) - max_workers,
        asked_pack=resources.pack,
    )
