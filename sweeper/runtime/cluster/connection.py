"""Joins the Ray cluster that this process is on, or starts a private one and removes it afterwards."""

import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

from sweeper.runtime.cluster.capacity import Capacity, cluster_capacity
from sweeper.runtime.cluster.placement import Node
from sweeper.runtime.cluster.plugin_files import plugin_runtime_env
from sweeper.runtime.import_path import pythonpath_for_ray, worker_runtime_env
from sweeper.runtime.privacy import QUIET
from trainables.disk import writing_to
from trainables.errors import InputError

_EVERY_RUN = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.4",  # `ray.train.report` waits for the next check
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "1800",  # long enough for a node to boot
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",  # the run folder is the record, not Tune's snapshots
    "TUNE_FORCE_TRIAL_CLEANUP_S": "5",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
PRIVATE_RUN = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process for each job, which watches for nodes that are drained
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_PROMETHEUS_HOST": "disabled",
    "RAY_AUTH_MODE": "token",
}


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set these variables for the length of the block."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


@cache
def _token() -> str:
    """Ray remembers the first token that a process reads, so every private cluster of that process needs it."""
    return secrets.token_hex(32)


def _existing_address() -> str | None:
    """Return the address that `ray job submit` or the user set, or that of a live `ray start` on this machine."""
    address = os.environ.get("RAY_ADDRESS")
    if address:
        return None if address == "local" else address
    note = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()) / "ray" / "ray_current_cluster"
    try:
        address = note.read_text().strip()
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except (OSError, ValueError):  # the note outlives its cluster
        return None
    return address


@contextmanager
def ray_environment(plugins: Sequence[str] = ()) -> Iterator["Cluster"]:
    """Set Ray's switches for the length of the block. Ray reads them on import, which must come after."""
    address = _existing_address()
    with ExitStack() as stack:
        stack.enter_context(_environment(QUIET | _EVERY_RUN))
        if address is None:
            # Ray's socket paths lie below this folder and may have 107 bytes, so it has to be short.
            short = tempfile.gettempdir() if len(tempfile.gettempdir()) < 24 else "/tmp"
            scratch = tempfile.TemporaryDirectory(prefix="sw", dir=short, ignore_cleanup_errors=True)
            private = {"RAY_AUTH_TOKEN": _token(), "RAY_TMPDIR": stack.enter_context(scratch)}
            stack.enter_context(_environment(PRIVATE_RUN | private))
        yield Cluster(address, stack, plugins)


class Cluster:
    """The existing cluster at an address, or else a private one, which starts only when it is needed."""

    def __init__(self, address: str | None, stack: ExitStack, plugins: Sequence[str]) -> None:
        self._address = address
        self._stack = stack
        self._plugins = plugins
        self.private = address is None

    def connect(self) -> None:
        handler = signal.getsignal(signal.SIGTERM)
        files = self._stack.enter_context(plugin_runtime_env(self._plugins))
        code = files | worker_runtime_env(has_plugins=bool(self._plugins))
        self._stack.enter_context(_join(self._address, code) if self._address else _start_private(code))
        # Ray replaces the program's handler with one that aborts it.
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)

    def capacity(self) -> Capacity:
        """Return the machines that the cluster has or can add. This joins an existing cluster."""
        if self.private:
            return Capacity([_local_node()])
        self.connect()
        return cluster_capacity()


def _init(address: str, env_vars: Mapping[str, str], files: Mapping[str, object], **options: bool) -> None:
    import ray

    runtime_env = {"env_vars": env_vars, **files}
    ray.init(address, log_to_driver=False, logging_level=logging.ERROR, runtime_env=runtime_env, **options)


@contextmanager
def _join(address: str, files: Mapping[str, object]) -> Iterator[None]:
    import ray

    try:
        _init(address, QUIET | _EVERY_RUN, files)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"The Ray cluster at {address} cannot be joined: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _start_private(files: Mapping[str, object]) -> Iterator[None]:
    import ray

    home = str(Path.home())
    scratch = os.environ["RAY_TMPDIR"]
    # Ray asks the clouds' metadata addresses at every start unless its home holds this file.
    (Path(scratch) / "ray_bootstrap_config.yaml").write_text("{}\n")
    earlier = set(psutil.Process().children(recursive=True))
    try:
        # The user base is where `pip install --user` put Ray, which its processes must still find.
        python = {"PYTHONUSERBASE": site.getuserbase(), "PYTHONPATH": pythonpath_for_ray()}
        with _environment({"HOME": scratch} | python), writing_to(Path(scratch).parent):
            # Workers need the real home for the model cache and the hub's credentials.
            _init("local", {"HOME": home}, files, include_dashboard=False)
        yield
    finally:
        started = set(psutil.Process().children(recursive=True)) - earlier
        try:
            ray.shutdown()
        finally:
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(started, timeout=2)


def _local_node() -> Node:
    """Return this machine as a private Ray may use it, container limits and CUDA_VISIBLE_DEVICES included."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Gpus
    from ray._private.utils import get_num_cpus

    visible = Gpus.get_current_process_visible_accelerator_ids()
    installed = Gpus.get_current_node_num_accelerators()
    cpus = get_num_cpus()
    if hasattr(os, "sched_getaffinity"):  # Ray overlooks what taskset or Slurm allows
        cpus = min(cpus, len(os.sched_getaffinity(0)))
    return Node(cpus, installed if visible is None else min(installed, len(visible)))
