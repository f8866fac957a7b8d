"""What only a Ray that the command starts for itself can show: its ports, its connections and its end."""

import json
import re
import shutil
import signal
import subprocess
import sys

import pandas as pd
import pytest

from sweeper.store.folder import RunFolder
from tests.sweeper.command import Command, in_process, ray_workers, sets, sweeper
from tests.sweeper.folders import FEW_HELD_OUT, FEW_PROBES, ONE_ATTACK, add_hiding_modules, demo_runs, results
from tests.sweeper.servers import WITH_PLUGINS

pytestmark = pytest.mark.slow


def test_two_sweeps_of_a_plugins_method_family_and_benchmark_run_at_once_and_agree(
    remote_code_model, tmp_path
):
    spec = {
        "plugins": ["my_unlearning", "my_benchmark"],
        "benchmark": {"name": "attributes-only", "data": {"generate": 3, "attributes": 1, "views": 2}},
        "scopes": ["forget-1"],
        "models": [{"name": f"./{remote_code_model.name}", "trust_remote_code": True}],
        "finetune": {"epochs": 1, "batch_size": 16},
        "methods": {"capped-ascent": {"cap": [4, 8], "steps": 2}},
        "search": {"evaluations": 1},
        "exposure": {"rates": 1e-3, "steps": 1, "knows": "others", "trains": "language"},
    }
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    run = "run", "spec.yaml", *sets("benchmark.max_new_tokens=16")
    commands = [Command(*run, *out, cwd=tmp_path, env=WITH_PLUGINS) for out in ([], ["--out", "twin"])]
    for command in commands:
        command.finish()
    folder, twin = tmp_path / "runs/spec", tmp_path / "twin"

    table = results(folder)
    assert list(table["method"]) == ["base", "vanilla", "capped-ascent", "capped-ascent"]
    assert set(table["status"]) == {"finished"}
    assert list(table["cap"].dropna()) == [4, 8]
    untimed = (each.drop(columns=["train_seconds", "validation_seconds"]) for each in (results(twin), table))
    pd.testing.assert_frame_equal(*untimed, check_exact=True)
    adapters = [path.relative_to(folder) for path in folder.glob("*/*/adapter/*.safetensors")]
    assert len(adapters) == 3
    assert all((twin / path).read_bytes() == (folder / path).read_bytes() for path in adapters)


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
    command.wait_until(lambda: "Auditing ..." in command.process.stdout.readline())
    command.process.terminate()
    assert "Stopped" in command.finish(code=130).out


def can_watch_the_network():
    tools = all(map(shutil.which, ["unshare", "strace", "ip"]))
    return tools and subprocess.run(["unshare", "-n", "strace", "-o", "/dev/null", "true"]).returncode == 0


@pytest.mark.skipif(
    not can_watch_the_network(), reason="needs strace, and the right to make a network namespace"
)
def test_a_two_worker_sweep_touches_loopback_alone_and_keeps_quiet(copy, tmp_path):
    """No process of this sweep is a fork, so it also shows what the libraries do on import."""
    home = tmp_path / "home"
    home.mkdir()
    add_hiding_modules(home)
    overrides = (
        "resources.workers=2",
        "methods={druf: {steps: 6, probe_interval: 3}}",
        FEW_PROBES,
        ONE_ATTACK,
        FEW_HELD_OUT,
    )
    trace = tmp_path / "trace"
    watch = f'ip link set lo up && exec strace -f --seccomp-bpf -qq -e trace=connect,bind -o {trace} "$@"'
    env = {"HF_HUB_OFFLINE": "0", "HOME": str(home)}
    command = sweeper(
        "run",
        "demo",
        "--out",
        copy,
        *sets(*overrides),
        prefix=["unshare", "-n", "sh", "-c", watch, "-"],
        env=env,
        cwd=home,
        cold=True,
    )
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in trace.read_text()
    assert list(results(copy)["status"]) == ["finished"] * 3
    assert command.err == ""
    assert not re.search(r"INFO|WARNING|pid=", command.out)
    assert not {".ray", "ray_results", "ray_bootstrap_config.yaml", "mlruns"} & {
        p.name for p in home.iterdir()
    }


TWICE = """
from sweeper.runtime.cluster.connection import ray_environment

for number in (-1, -2):
    with ray_environment() as cluster:
        import ray

        assert cluster.private
        cluster.connect()
        print(ray.get(ray.remote(lambda value: abs(value)).remote(number)))
"""


def test_one_process_starts_two_clusters_in_turn_as_an_erasure_that_falls_back_on_retraining_does():
    assert subprocess.check_output([sys.executable, "-c", TWICE], text=True, timeout=300).split() == [
        "1",
        "2",
    ]
