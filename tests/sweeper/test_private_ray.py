"""What only a Ray that the command starts for itself can show: its ports, its connections and its end."""

import re
import shutil
import signal
import subprocess

import pandas as pd
import pytest

from sweeper.store.folder import RunFolder
from tests.sweeper.command import Command, in_process, ray_workers, sets, sweeper
from tests.sweeper.folders import demo_runs, results, started

pytestmark = pytest.mark.slow


def test_two_sweeps_at_once_add_only_a_new_point_and_repeat_the_numbers(demo, copy, tmp_path):
    one_point = "methods.druf.gamma=3", "methods.druf.probe_size=100", "methods.ga.lr=1e-3"
    fresh = Command("run", "demo", "--out", tmp_path / "fresh", *sets(*one_point))
    before = started(copy)
    sweeper("run", "demo", "--out", copy, *sets("methods.ga.lr=[1e-4, 1e-3, 1e30]"))
    fresh.finish()

    (added,) = started(copy).items() - before.items()
    row = results(copy).set_index("trial").loc[added[0]]
    assert (row.lr, row.status, row.chosen, pd.isna(row.leak)) == (1e30, "diverged", False, True)
    repeated, first = (
        results(folder).set_index("trial").filter(regex="leak|utility|_lc")
        for folder in (tmp_path / "fresh", demo.snapshot)
    )
    assert len(repeated) == 5
    pd.testing.assert_frame_equal(repeated, first.loc[repeated.index], check_exact=True)


def test_without_retries_a_killed_worker_fails_its_trial_and_ctrl_c_leaves_a_folder_that_resumes(copy):
    def running():
        return {key for key, r in RunFolder(copy).trial_records().items() if r.status == "running" and r.done}

    endless = (
        "methods={ga: {lr: [1e-9, 2e-9, 3e-9], steps: 1000000}}",
        "resources={cpus_per_worker: 2, retries: 0}",
    )
    command = Command("run", "demo", "--out", copy, *sets(*endless))
    (victim,) = command.wait_until(running)
    (worker,) = ray_workers(command.mark, "ImplicitFunc")
    worker.kill()
    (survivor,) = command.wait_until(lambda: running() - {victim})
    assert f"{survivor} ga: step" in in_process("status", copy).out
    command.process.send_signal(signal.SIGINT)
    assert "Stopped" in command.finish(code=130).out

    assert "1 failed, 1 interrupted, 1 waiting" in in_process("status", copy).out
    runs = demo_runs(copy)
    assert [runs[key].info.status for key in (victim, survivor, "parent")] == ["FAILED", "KILLED", "KILLED"]
    assert "Ray" not in sweeper("run", "demo", "--out", copy).out


def test_sigterm_stops_a_command_that_has_started_ray_as_ctrl_c_does(copy):
    command = Command("audit", copy, *sets("audit.relearn_steps=1000000"))
    command.wait_until(lambda: "0/3 done" in command.process.stdout.readline())
    command.process.terminate()
    assert "Stopped" in command.finish(code=130).out


def can_watch_the_network():
    tools = all(map(shutil.which, ["unshare", "strace", "ip"]))
    return tools and subprocess.run(["unshare", "-n", "strace", "-o", "/dev/null", "true"]).returncode == 0


@pytest.mark.skipif(
    not can_watch_the_network(), reason="needs strace, and the right to make a network namespace"
)
def test_a_two_worker_sweep_touches_loopback_alone(copy, tmp_path):
    overrides = (
        "resources.workers=2",
        "methods={druf: {steps: 6, probe_interval: 3}}",
        "benchmark.probes.test=20",
    )
    trace = tmp_path / "trace"
    watch = f'ip link set lo up && exec strace -f --seccomp-bpf -qq -e trace=connect,bind -o {trace} "$@"'
    env = {"HF_HUB_OFFLINE": "0"}
    sweeper(
        "run",
        "demo",
        "--out",
        copy,
        *sets(*overrides),
        prefix=["unshare", "-n", "sh", "-c", watch, "-"],
        env=env,
        cold=True,
    )
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in trace.read_text()
    assert list(results(copy)["status"]) == ["finished"] * 3
