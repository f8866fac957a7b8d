"""Real servers on loopback, each a child of the test that is ended by its id."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from sweeper.runtime.cluster.connection import PRIVATE_RUN
from tests.sweeper.command import marked, ray_workers
from tests.sweeper.forking import forking_env

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
WITH_PLUGINS = {"PYTHONPATH": f"{ROOT}/tests/plugins:{ROOT}"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def child(command, env=None, **options):
    mark = uuid.uuid4().hex
    environment = os.environ | {"SWEEPER_TEST": mark, "SPT_NOENV": "1", "PATH": f"{BIN}:{os.environ['PATH']}"}
    process = subprocess.Popen(list(map(str, command)), env=environment | (env or {}), text=True, **options)
    process.mark = mark
    try:
        yield process
    finally:
        for started in marked(mark):
            with suppress(psutil.Error):
                started.kill()
        process.wait()


@contextmanager
def http_server(command, port, path, env=None):
    with child(
        command,
        forking_env(env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        while True:
            assert process.poll() is None
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=5):
                break
            time.sleep(0.3)
        yield f"http://127.0.0.1:{port}"


def mlflow_server(folder, port):
    stores = (
        "--backend-store-uri",
        f"sqlite:///{folder}/server.db",
        "--artifacts-destination",
        folder / "artifacts",
    )
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--workers",
        "1",
        *stores,
    ]
    return http_server(command, port, "/health", {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})


class Bucket:
    def __init__(self, endpoint):
        self._endpoint = endpoint
        urllib.request.urlopen(urllib.request.Request(f"{endpoint}/bucket", method="PUT")).close()

    def address(self, name):
        return f"s3://bucket/{name}?scheme=http&region=us-east-1&endpoint_override={self._endpoint[7:]}"

    def fail_next(self, count):
        urllib.request.urlopen(f"{self._endpoint}/fail-next?{count}").close()

    def faults(self):
        with urllib.request.urlopen(f"{self._endpoint}/faults") as answer:
            return int(answer.read())


@contextmanager
def flaky_bucket(monkeypatch):
    """Yield a bucket on an S3 server that fails one request in ten."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "s3cret")
    port = free_port()
    command = [sys.executable, Path(__file__).with_name("flaky_s3.py"), port]
    with http_server(command, port, "/faults") as endpoint:
        yield Bucket(endpoint)


class RayCluster:
    def __init__(self, process, env, dashboard_port):
        self._process = process
        self.dashboard = f"http://127.0.0.1:{dashboard_port}"
        self.env = env | {"RAY_ADDRESS": self._answer()}

    def order(self, order):
        """Have ray_nodes.py carry out the order, and return the free resources."""
        print(order, file=self._process.stdin, flush=True)
        return self._answer()

    def workers(self, title):
        return ray_workers(self._process.mark, title)

    def _answer(self):
        return json.loads(next(line for line in self._process.stdout if line.startswith(('"', "{"))))


@contextmanager
def ray_home():
    """Yield a folder for a cluster's files, and the variables that keep the cluster there and on loopback."""
    with tempfile.TemporaryDirectory(prefix="sw", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds' metadata addresses
        env = {"HOME": scratch, "RAY_TMPDIR": scratch, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        yield folder, PRIVATE_RUN | env


@contextmanager
def ray_cluster(nodes, dashboard=False, env=None, **resources):
    """Yield a cluster of one or two nodes, each with these resources."""
    with ray_home() as (folder, home_env):
        env = home_env | (env or {})
        dashboard_port = free_port() if dashboard else None
        settings = [resources, dashboard_port, [free_port() for _ in range(nodes)]]
        command = [sys.executable, Path(__file__).with_name("ray_nodes.py"), json.dumps(settings)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with child(command, forking_env(env), cwd=folder, **pipes) as process:
            yield RayCluster(process, env, dashboard_port)
