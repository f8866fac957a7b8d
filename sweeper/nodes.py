"""What the driver asks of every node of a cluster that it has joined."""

import shutil
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sweeper.folder import RunFolder
from sweeper.placement import Placement
from sweeper.storage import Location
from trainables.errors import InputError, listing


def _on_each_node(
    function: Callable[..., Any], *arguments: Any, worker: Placement | None = None
) -> dict[str, Any]:
    """By node, the result or the error. A node that goes away meanwhile is left out.

    With `worker`, also on a node that has its resources, which an autoscaler may have to start.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0, max_retries=0)(function)
    calls = {
        f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})": task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(*arguments)
        for node in ray.nodes()
        if node["Alive"]
    }
    if worker:
        calls["that was just started"] = task.options(num_cpus=worker.cpus, num_gpus=worker.gpus).remote(
            *arguments
        )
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


def has_worker(placement: Placement) -> bool:
    import ray

    alive = ray.cluster_resources()
    return bool(alive.get("CPU", 0) >= placement.cpus and alive.get("GPU", 0) >= placement.gpus)


def require_shared(
    folder: RunFolder, needs: Sequence[Location], plugins: Sequence[str], worker: Placement | None = None
) -> None:
    problems = []
    for node, found in _on_each_node(
        _lacks, folder, folder.manifest()["run"], needs, plugins, worker=worker
    ).items():
        if isinstance(found, BaseException):
            problems.append(f"the node {node} cannot run Sweeper ({type(found).__name__}). Install it there.")
        else:
            problems += [f"the node {node} cannot see {what}" for what in found]
    if problems:
        raise InputError(
            f"Not every node can do the work:\n{listing(problems)}\n"
            "Use a shared file system at the same path, or an s3:// or gs:// address that every node may read."
        )


def _gpus_are_logical() -> bool:
    import ray
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    here = ray.get_runtime_context().get_node_id()
    declared = any(node["Resources"].get("GPU") for node in ray.nodes() if node["NodeID"] == here)
    return declared and not NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()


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
