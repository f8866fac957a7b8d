"""Starts the fork server."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from sweeper.runtime.cluster.connection import ray_environment

HERE = Path(__file__).parent


def forking_env(env=None):
    """Return `env` with the variables that make a process and its descendants use the fork server."""
    env = env or {}
    if sys.platform != "linux" or shutil.which("nvidia-smi"):  # CUDA does not survive a fork
        return env
    python_path = env.get("PYTHONPATH") or os.environ.get("PYTHONPATH")
    return env | {
        "SWEEPER_TEST_FORK_SERVER": _start_server(),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE / "client"), python_path])),
    }


@cache
def _start_server():
    """Start the server, which ends when this process does, and return the path of its socket."""
    folder = tempfile.mkdtemp(prefix="sw", dir="/tmp")  # a socket's path has to be short
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    address = f"{folder}/socket"
    with ray_environment():  # the libraries read their switches on import
        env = os.environ | {"SWEEPER_TEST": "0" * 32, "SPT_NOENV": "1", "DS_ACCELERATOR": "cpu"}
    server = subprocess.Popen(
        [sys.executable, "-P", HERE / "server.py", address],
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(server.communicate)
    assert b"ready\n" in server.stdout
    return address
