"""Fetches what a dead worker printed last. NCCL's watchdog gives its cause only there, and then aborts."""

import json
import os
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweeper.store import storage
from sweeper.store.storage import Location

_TAIL_BYTES = 2**16
_TIMEOUT_S = 60


def note_log_location(note: Location) -> None:
    """Write down where this worker's standard error goes."""
    # Ray's public way to a log needs the dashboard, which a private Ray lacks.
    path = ray._private.worker.global_worker.get_err_file_path()
    storage.write(note, json.dumps([ray.get_runtime_context().get_node_id(), path]))


def read_log_tail(note: Location) -> str:
    """Return the end of the noted log, or nothing if the log has gone with its node."""
    try:
        node, path = json.loads(note.read_bytes())
        on_that_node = NodeAffinitySchedulingStrategy(node, soft=False)
        tail = ray.remote(num_cpus=0, scheduling_strategy=on_that_node)(_tail).remote(path)
        return str(ray.get(tail, timeout=_TIMEOUT_S))
    except (OSError, ray.exceptions.RayError):
        return ""


def _tail(path: str) -> str:
    with Path(path).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return log.read().decode(errors="replace")
