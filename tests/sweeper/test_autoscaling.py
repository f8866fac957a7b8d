"""Sweeps on Ray's own autoscaler. Only the cloud and the GPUs are simulated."""

import shutil

import pytest

from sweeper.planning.tasks import load_tasks
from sweeper.spec.loading import load_spec
from sweeper.store.folder import RunFolder
from tests.sweeper.autoscaler import autoscaler
from tests.sweeper.command import Command, sweeper
from tests.sweeper.folders import results, runs_on

pytestmark = pytest.mark.slow

GPU_NODE = {"CPU": 1, "GPU": 1}
COMMIT = "c" * 40


@pytest.fixture
def run(small_spec, tmp_path):
    """A function that returns the arguments of `sweeper run` for a small spec."""

    def arguments(**sections):
        return "run", small_spec(benchmark={"max_new_tokens": 16}, **sections), "--out", tmp_path / "run"

    return arguments


def test_a_sweep_starts_from_zero_workers_and_lets_them_go(run, model_folder, tmp_path):
    # Only the driver has this model and the token, and no node can reach the hub.
    snapshot = tmp_path / "hub/models--some--model/snapshots" / COMMIT
    shutil.copytree(model_folder(), snapshot)
    driver = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN": "hf_s3cret"}
    arguments = run(models=[{"name": "some/model", "revision": COMMIT}], resources={"workers": 2})
    with autoscaler(GPU_NODE) as cluster:
        env = cluster.env | driver
        refused = sweeper(*arguments, "--set", "resources.workers=3", env=env, code=2)
        assert "(2 CPUs, 2 GPUs at its largest) can hold at most 2" in refused.err
        assert not cluster.worker_nodes()

        out = sweeper(*arguments, env=env, cold=True).out
        assert "for nodes to hold 2 workers with 1 CPU and 1 GPU each" in out
        assert "GPUs that its nodes do not have" in out
        cluster.until(lambda: not cluster.worker_nodes())
        logs = [file.read_bytes() for file in cluster.folder.rglob("*") if file.is_file()]
    folder = RunFolder(tmp_path / "run")
    assert list(results(folder)["status"]) == ["finished"] * 2
    assert folder.manifest()["models"]["some/model"]["dtype"] == "fp32"
    logs += [out.encode(), folder.log.read_bytes()]
    spec = load_spec(arguments[1])
    (task,) = load_tasks(spec, spec.benchmark.data[0], folder.data, decode=False)
    secrets = ["hf_s3cret", *(probe.prompt for probe in task.probes("test"))]
    assert not any(secret.encode() in log for secret in secrets for log in logs)


def test_a_head_with_cpus_waits_for_gpu_nodes_and_gives_up_when_none_come(run, tmp_path):
    with autoscaler(GPU_NODE, head_cpus=2, quota=0) as cluster:
        error = sweeper(*run(resources={"node_timeout": 3}), env=cluster.env, code=2).err
    assert "No nodes came in 3 s to hold 1 worker with 1 CPU and 1 GPU" in error
    assert "The live nodes have 2 CPUs and 0 GPUs" in error
    assert RunFolder(tmp_path / "run").trial_records() == {}


@pytest.mark.scale
def test_a_sweep_gives_up_in_each_stage_when_its_nodes_go_and_ends_on_fewer_than_it_asks_for(run, tmp_path):
    arguments = run(
        finetune={"epochs": 1, "batch_size": 16},
        methods={"ga": {"steps": 2, "lr": [1e-5, 1e-4]}},
        resources={"node_timeout": 1},
    )
    folder = RunFolder(tmp_path / "run")
    with autoscaler({"CPU": 1}, min_workers=1, quota=1) as cluster:

        def start():
            cluster.set_quota(1)
            cluster.until(cluster.has_worker)
            return Command(*arguments, env=cluster.env)

        for stage in ("Fine-tuning", "Unlearning", "Answering the final probes"):
            command = start()
            assert any(line.startswith(stage) for line in command.process.stdout)
            cluster.lose_worker_nodes()
            assert "No nodes came in 1 s to hold 1 worker with 1 CPU" in command.finish(code=2).err
            assert not list(folder.path.glob("*/*/error.txt"))
        finished = folder.trial_records()
        assert [record.status for record in finished.values()] == ["finished"] * 2
        start().finish()
    assert folder.trial_records() == finished
    assert set(results(folder)["status"]) == {"finished"}
    runs = runs_on(f"sqlite:///{folder.path}/mlflow.db")
    assert {run.info.status for run in runs} == {"FINISHED"}
