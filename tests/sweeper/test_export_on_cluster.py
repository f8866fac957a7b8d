"""On a cluster, a worker probes an export that the driver cannot hold."""

import os
import re
import subprocess
import sys

import pytest

from tests.sweeper.servers import ROOT, ray_cluster
from tests.sweeper.test_export_check import trial_of

pytestmark = pytest.mark.slow

SMALL_DRIVER = """
import sys
import sweeper
from sweeper.runtime import remote_replay
from trainables import replay

replay._HEADROOM = 1e12  # in this process alone
remote_replay._CHUNK_BYTES = 100_000
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its GPU exists only in Ray."""
    scratch = tmp_path_factory.mktemp("worker")
    with ray_cluster(nodes=1, env={"TMPDIR": str(scratch)}, num_cpus=2, num_gpus=1) as cluster:
        cluster.scratch = scratch
        yield cluster


@pytest.fixture
def on_small_driver(cluster, finished):
    """A function that runs lines with `trial` at hand, and returns what they printed."""

    def run(*lines):
        trial = trial_of(finished / "runs/cards", "druf").name
        script = "\n".join([SMALL_DRIVER, f"trial = {trial!r}", *lines])
        env = os.environ | cluster.env | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(
            [sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    return run


def assert_probed(export):
    assert re.search(r" ([1-9]\d*) of the \1 answers equal the recorded", (export / "README.md").read_text())


def test_a_worker_probes_the_files_also_where_it_cannot_see_them(on_small_driver, cluster, finished):
    # Each process has its own /proc/self, so that path leads a worker to another folder.
    printed = on_small_driver(
        "call = remote_replay.RemoteReplay._call",
        "def watched(self, method, *arguments):",
        "    print('Called', method, arguments[0] if method == 'ask' else '')",
        "    return call(self, method, *arguments)",
        "remote_replay.RemoteReplay._call = watched",
        "from sweeper.outputs import export_check",
        "export_check.could_be_more = lambda hits: True  # so that the worker loads the trial too",
        "sweeper.export('runs/cards', trial, 'shared', merge=True)",
        "sweeper.export('runs/cards', trial, '/proc/self/cwd/merged', merge=True)",
        "sweeper.export('runs/cards', trial, '/proc/self/cwd/adapter')",
    )
    for name in ("shared", "merged", "adapter"):
        assert_probed(finished / name)
    assert printed.count("Called new_folder") == 2  # what it sees is not sent
    assert printed.count("Called ask become_trial") == 3
    assert not list(cluster.scratch.glob("sweeper-export-*"))


def test_the_worker_holds_a_gpu_and_a_notebook_keeps_its_connection(on_small_driver, finished):
    printed = on_small_driver(
        "import ray",
        "ray.init()",
        "answer = remote_replay.RemoteReplay.answer",
        "def watched(*arguments):",
        "    print('Free GPUs:', ray.available_resources().get('GPU', 0))",
        "    return answer(*arguments)",
        "remote_replay.RemoteReplay.answer = watched",
        "sweeper.export('runs/cards', trial, 'out', merge=True)",
        "assert ray.is_initialized()",
    )
    assert_probed(finished / "out")
    assert set(re.findall(r"Free GPUs: (\d)", printed)) == {"0"}


def test_after_a_workers_death_the_driver_tries_and_without_room_nothing_is_probed(on_small_driver, finished):
    printed = on_small_driver(
        "import ray",
        "answer = remote_replay.RemoteReplay.answer",
        "def dying(self, probe):",
        "    ray.kill(self._actor)",
        "    return answer(self, probe)",
        "remote_replay.RemoteReplay.answer = dying",
        "import contextlib",
        "with contextlib.suppress(sweeper.InputError):  # that of a check which could not run",
        "    sweeper.export('runs/cards', trial, 'unasked', merge=True)",
        "replay._HEADROOM = 1",
        "sweeper.export('runs/cards', trial, 'asked', merge=True)",
    )
    assert "the worker died" in printed
    assert "not probed, since no worker could do it" in (finished / "unasked/README.md").read_text()
    assert_probed(finished / "asked")
