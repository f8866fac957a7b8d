"""What the driver asks of every node of a cluster that it has joined."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sweeper.runtime.cluster.capacity import live_nodes
from sweeper.runtime.cluster.gpu_driver import driver_problem
from sweeper.runtime.cluster.placement import Placement
from sweeper.runtime.cluster.waiting import NodeWatch
from sweeper.store.folder import RunFolder
from sweeper.store.storage import Location
from trainables.errors import InputError, listing


def _on_each_node(function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """By node, the result or the error. A node that goes away meanwhile is left out."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0, max_retries=0)(function)
    calls = {
        f"{node['NodeManagerAddress']} ({node['NodeID']})": task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(*arguments)
        for node in ray.nodes()
        if node["Alive"]
    }
    results = {}
    for name, call in calls.items():
        try:
            results[name] = ray.get(call)
        except ray.exceptions.RayTaskError as error:
            results[name] = error.cause
        except ray.exceptions.RayError:
            continue
    return results


def _lacks(folder: RunFolder, run: str, needs: Sequence[Location], plugins: Sequence[str]) -> list[str]:
    def sees(check: Callable[[], bool]) -> bool:
        try:
            return check()
        except (OSError, InputError):
            return False

    lacking = [] if sees(lambda: folder.manifest().get("run") == run) else [f"the run folder {folder.path}"]
    lacking += [str(location) for location in needs if not sees(location.exists)]
    return lacking + [f"the plugin {name}" for name in plugins if not find_spec(name.partition(".")[0])]


@contextmanager
def room_for(placement: Placement, watch: NodeWatch) -> Iterator[None]:
    """In the block, nodes that can hold one trial are alive. An autoscaler may have to start them."""
    from ray.util import placement_group, remove_placement_group

    if placement.fits(live_nodes()):
        yield
        return
    strategy = "STRICT_PACK" if placement.fits_one_node else "PACK"
    group = placement_group([placement.bundle] * placement.workers, strategy)
    try:
        watch([placement])
        while not group.wait(timeout_seconds=1):
            watch([placement])
        watch.stop_waiting()
        yield
    finally:
        remove_placement_group(group)


def all_see(path: Path) -> bool:
    return all(found is True for found in _on_each_node(_exists, path).values())


def _exists(path: Path) -> bool:
    return path.exists()


def require_shared(folder: RunFolder, needs: Sequence[Location], plugins: Sequence[str]) -> None:
    problems = []
    for node, found in _on_each_node(_lacks, folder, folder.manifest()["run"], needs, plugins).items():
        if isinstance(found, BaseException):
            problems.append(f"the node {node} cannot run Sweeper ({type(found).__name__}). Install it there.")
        else:
            problems += [f"the node {node} cannot see {what}" for what in found]
    if problems:
        raise InputError(
            f"Not every node can do the work:\n{listing(problems)}\n"
            "Use a shared file system at the same path, or an s3:// or gs:// address that every node may read."
        )


def _declares_gpus() -> bool:
    import ray

    here = ray.get_runtime_context().get_node_id()
    return any(node["Resources"].get("GPU") for node in ray.nodes() if node["NodeID"] == here)


def _driver_problem() -> str | None:
    return driver_problem() if _declares_gpus() else None


def require_gpu_drivers(private: bool) -> None:
    found = {"this machine": driver_problem()} if private else _on_each_node(_driver_problem)
    if problems := [f"{node}: {problem}" for node, problem in found.items() if isinstance(problem, str)]:
        raise InputError(
            f"The GPUs cannot be used:\n{listing(problems)}\n"
            "Install a driver and a build of torch that suit each other, or set resources.gpus_per_worker to 0."
        )


def _gpus_are_logical() -> bool:
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    return _declares_gpus() and not NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()


def gpus_are_logical() -> bool:
    """Whether a node has declared GPUs to Ray that it does not have."""
    return any(found is True for found in _on_each_node(_gpus_are_logical).values())


def _remove(path: Path, spared: str) -> None:
    import ray

    if ray.get_runtime_context().get_node_id() != spared and not (path / "sweeper.log").exists():
        shutil.rmtree(path, ignore_errors=True)


def remove_mirrors(folder: RunFolder) -> None:
    """They hold personal data. The driver's own mirror, which has the log, goes when the run ends."""
    import ray

    _on_each_node(_remove, folder.local, ray.get_runtime_context().get_node_id())
