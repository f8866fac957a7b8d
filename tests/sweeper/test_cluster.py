"""Sweeps on a head and a second node, on an object store, and through faults. Only the GPUs are simulated."""

import json
import subprocess
import urllib.request
from contextlib import suppress

import pandas as pd
import pytest

from sweeper.store import storage
from sweeper.store.folder import RunFolder
from tests.small_models import BUILDERS
from tests.sweeper.command import Command, in_process, sweeper, until
from tests.sweeper.folders import results, runs_on
from tests.sweeper.servers import (
    BIN,
    WITH_PLUGINS,
    child,
    flaky_bucket,
    free_port,
    mlflow_server,
    ray_cluster,
)
from trainables.errors import InputError

pytestmark = pytest.mark.slow

SHORT_ANSWERS = {"max_new_tokens": 2}  # under ZeRO-3, the ranks exchange every weight for every token


def trial_folders(folder):
    return [folder.trial(key) for key in folder.trial_records()]


def weights(trial):
    return (trial.adapter / "adapter_model.safetensors").read_bytes()


def on_ray_trains_list(trial):
    """The checkpoints that Ray Train would resume from."""
    with suppress(FileNotFoundError, ValueError):  # it may be writing the list just now
        for run in set(storage.names(trial.checkpoints)) - {trial.checkpoint.name}:
            listed = json.loads((trial.checkpoints / run / "checkpoint_manager_snapshot.json").read_bytes())
            return [result["metrics"]["step"] for result in listed["checkpoint_results"]]
    return []


def checkpointed(folder):
    """How often each running trial has resumed, once it has written a checkpoint since."""
    return {
        key: len(record.resumed_at)
        for key, record in folder.trial_records().items()
        if record.status == "running"
        and record.done > max([0, *record.resumed_at]) + 5
        and folder.trial(key).checkpoint.exists()
    }


def test_a_submitted_job_runs_a_two_worker_trial_past_a_killed_worker_and_logs_to_a_server(
    small_spec, tmp_path
):
    folder, port = RunFolder(tmp_path / "run"), free_port()
    resources = {"workers": 2, "zero_stage": 3, "checkpoint_interval": 0}
    path = small_spec(
        benchmark=SHORT_ANSWERS, methods={"ga-diff": {"steps": 8, "batch_size": 3}}, resources=resources
    )
    with ray_cluster(nodes=2, dashboard=True, num_cpus=1) as nodes, mlflow_server(tmp_path, port) as server:
        variables = json.dumps({"env_vars": {"MLFLOW_TRACKING_URI": server.replace("//", "//user:s3cret@")}})

        def submit(*out):
            options = "--address", nodes.dashboard, "--working-dir", ".", "--runtime-env-json", variables
            command = [BIN / "ray", "job", "submit", *options, "--", "sweeper", "run", "spec.yaml", *out]
            env = nodes.env | {"RAY_ADDRESS": nodes.dashboard}
            return child(command, env, cwd=path.parent, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

        with submit() as job:
            assert "temporary folder" in job.communicate(timeout=300)[0]
            assert job.returncode != 0
        with submit("--out", folder.path) as job:
            until(lambda: job.poll() is not None or any(map(on_ray_trains_list, trial_folders(folder))))
            workers = nodes.workers("RayTrainWorker")
            assert len(workers) == 2, job.communicate()[0]
            workers[0].kill()
            log = job.communicate(timeout=600)[0]
            assert job.returncode == 0, log
        runs = runs_on(server)
        token = {"Authorization": f"Bearer {nodes.env['RAY_AUTH_TOKEN']}"}
        request = urllib.request.Request(f"{nodes.dashboard}/api/train/v2/runs/v1", headers=token)
        with urllib.request.urlopen(request) as answer:
            (shown,) = json.load(answer)["train_runs"]
    assert (shown["name"], shown["status"]) == (f"ga-diff-{trial_folders(folder)[0].path.name}", "FINISHED")
    node_ids = [{worker["node_id"] for worker in attempt["workers"]} for attempt in shown["attempts"]]
    assert list(map(len, node_ids)) == [2, 2]  # two attempts, each with one worker on each node
    assert "Unlearning: 1/1 done" in log
    assert "\x1b[?25l" not in log  # no live bar
    (record,) = folder.trial_records().values()
    assert (record.status, record.engine, len(record.resumed_at)) == ("finished", "deepspeed", 1)
    assert [point["step"] for point in record.curves] == list(range(1, 9))
    assert [run.info.status for run in runs] == ["FINISHED"] * 3
    files = [file for file in folder.path.rglob("*") if file.is_file()]
    assert not any(b"s3cret" in file.read_bytes() for file in [*files, tmp_path / "server.db"])
    assert "s3cret" not in log
    assert not {"checkpoints", "mlflow.db"} & {entry.name for entry in folder.path.rglob("*")}


@pytest.mark.scale
def test_a_sweep_ends_the_same_after_a_killed_worker_node_and_driver(small_spec, tmp_path):
    methods = {"ga-diff": {"steps": 400, "lr": [1e-4, 2e-4], "lora_dropout": 0.1}}
    path = small_spec(methods=methods, resources={"checkpoint_interval": 0.2})
    unbroken, broken = RunFolder(tmp_path / "unbroken"), RunFolder(tmp_path / "broken")
    with ray_cluster(nodes=2, num_cpus=1) as nodes:
        sweeper("run", path, "--out", unbroken.path, env=nodes.env)
        command = Command("run", path, "--out", broken.path, env=nodes.env)
        command.wait_until(lambda: len(checkpointed(broken)) == 2)
        assert "Another run is using" in sweeper("run", path, "--out", broken.path, env=nodes.env, code=2).err
        for worker in nodes.workers("ImplicitFunc"):
            worker.kill()
        command.wait_until(lambda: list(checkpointed(broken).values()) == [1, 1])
        nodes.order("kill the second node")
        command.wait_until(lambda: 2 in checkpointed(broken).values())
        command.process.kill()
        command.finish(code=-9)
        until(lambda: not nodes.workers("ImplicitFunc"))
        sweeper("run", path, "--out", broken.path, env=nodes.env)
        until(lambda: nodes.order("count")["CPU"] == 1 and not nodes.workers("MapWorker"))
    pd.testing.assert_frame_equal(results(broken), results(unbroken), check_exact=True)
    records = broken.trial_records()
    assert max(len(record.resumed_at) for record in records.values()) == 3
    for key, record in unbroken.trial_records().items():
        assert record.curves == records[key].curves
        assert weights(broken.trial(key)) == weights(unbroken.trial(key))
    assert [run.info.status for run in runs_on(f"sqlite:///{broken.path}/mlflow.db")] == ["FINISHED"] * 4


@pytest.mark.scale
def test_two_workers_on_a_failing_s3_server_end_the_same_after_a_killed_worker_node_and_driver(
    small_spec, tmp_path, monkeypatch
):
    resources = {"workers": 2, "zero_stage": 2, "checkpoint_interval": 0.2, "retries": 2}
    path = small_spec(methods={"ga-diff": {"steps": 60, "lora_dropout": 0.1}}, resources=resources)

    def checkpointed_after(resumes):
        records = [(trial, trial.record()) for trial in trial_folders(broken)]
        return any(
            len(record.resumed_at) == resumes and on_ray_trains_list(trial) > [max([0, *record.resumed_at])]
            for trial, record in records
        )

    with flaky_bucket(monkeypatch) as bucket, ray_cluster(nodes=2, num_cpus=1) as nodes:
        unbroken, broken = RunFolder(tmp_path / "unbroken"), RunFolder.at(out := bucket.address("broken"))
        sweeper("run", path, "--out", unbroken.path, env=nodes.env)
        command = Command("run", path, "--out", out, env=nodes.env)
        command.wait_until(lambda: checkpointed_after(0))
        nodes.workers("RayTrainWorker")[0].kill()
        command.wait_until(lambda: checkpointed_after(1))
        nodes.order("kill the second node")
        nodes.order("add a node")
        command.wait_until(lambda: checkpointed_after(2))
        command.process.kill()
        command.finish(code=-9)
        until(lambda: not nodes.workers("RayTrainWorker"))
        sweeper("run", path, "--out", out, env=nodes.env)
        (trial,), (expected,) = trial_folders(broken), trial_folders(unbroken)
        assert len(trial.record().resumed_at) == 3
        assert trial.record().curves == expected.record().curves
        assert weights(trial) == weights(expected)
        pd.testing.assert_frame_equal(results(broken), results(unbroken), check_exact=True)
        assert not trial.checkpoints.exists()
        assert bucket.faults() > 10


def test_a_fault_on_one_of_two_ranks_at_stage_3_is_retried_only_where_that_can_help(small_spec, tmp_path):
    folder = RunFolder(tmp_path / "run")

    def sweep(*faults, retries):
        """Gives the command, and for each fault its trial's folder and how often it struck."""
        path = small_spec(
            plugins=["faulty"],
            benchmark=SHORT_ANSWERS,
            methods={"faulty": {"number": [0, 1], "steps": 4, "batch_size": 4}},
            resources={"workers": 2, "zero_stage": 3, "checkpoint_interval": 0, "retries": retries},
        )
        env = WITH_PLUGINS | {"FAULTS": json.dumps(faults), "FAULT_COUNTS": str(tmp_path)}
        command = sweeper("run", path, "--out", folder.path, env=env, code=1)
        in_order = sorted(trial_folders(folder), key=lambda trial: trial.record().params["number"])
        return command, in_order, [len((tmp_path / fault).read_text()) for fault in faults]

    command, (bug, nccl), counts = sweep("bug", "nccl", retries=1)
    assert counts == [1, 2]
    assert bug.record().reason == "ValueError"
    assert "Ann Lee" in bug.error_log.read_text()
    assert "Ann Lee" not in command.out + command.err + folder.log.read_text()
    for shown in (command.out, nccl.error_log.read_text()):
        assert "Error while creating shared memory segment" in shown

    # A rerun goes on from a failed trial's checkpoint, unless Ray's list of them is torn.
    (listing,) = nccl.checkpoints.glob("*/checkpoint_manager_snapshot.json")
    listing.write_bytes(listing.read_bytes()[:-20])
    command, (memory, watchdog), counts = sweep("memory", "watchdog", retries=0)
    assert counts == [1, 1]
    record = memory.record()
    assert (record.status, record.resumed_at[0], memory.checkpoints.exists()) == ("finished", 2, False)
    assert [point["step"] for point in record.curves] == [1, 2, 3, 4]
    assert watchdog.record().resumed_at == []
    for shown in (command.out, watchdog.error_log.read_text()):
        assert "[Rank 1] Watchdog caught collective operation timeout" in shown


@pytest.mark.scale
def test_one_gpu_and_four_gpu_trials_fill_sixteen_gpus_and_end_with_pruning(
    small_spec, model_folder, tmp_path
):
    models = [str(model_folder(family)) for family in BUILDERS]
    models[-1] = {"name": models[-1], "resources": {"workers": 4}}
    path = small_spec(
        models=models,
        plugins=["brittle"],
        benchmark={"name": "brittle"},
        methods={"ga": {"steps": 16, "lr": [1e-12, 1e-1]}},
        # A trial on Ray Train may hear that it is pruned only some evaluations later.
        search={"prune": "asha", "evaluations": 16},
    )
    folder, hold = RunFolder(tmp_path / "run"), tmp_path / "hold"
    hold.touch()  # or the first trials would be pruned before the last have started
    on_workers = WITH_PLUGINS | {"HOLD_FILE": str(hold)}
    with ray_cluster(nodes=2, env=on_workers, num_cpus=9, num_gpus=8) as nodes:
        driver = {name: value for name, value in nodes.env.items() if name != "HOLD_FILE"}
        command = Command("run", path, "--out", folder.path, env=driver)
        command.wait_until(lambda: nodes.order("count")["GPU"] == 0)
        hold.unlink()
        assert "GPUs that its nodes do not have" in command.finish().out
        until(lambda: nodes.order("count") == {"CPU": 18, "GPU": 16})
    trials = results(folder).query("method == 'ga'")
    assert len(trials) == 10
    assert set(zip(trials["lr"], trials["status"], strict=True)) == {(1e-12, "finished"), (1e-1, "pruned")}
    assert list(trials["steps_done"] < 16) == list(trials["status"] == "pruned")


def test_data_references_and_results_on_an_s3_server_that_fails_one_request_in_ten(
    small_spec, tmp_path, monkeypatch
):
    with flaky_bucket(monkeypatch) as bucket:
        data, out = bucket.address("people"), bucket.address("run")
        storage.upload(tmp_path / "people", RunFolder.at(data).path)
        methods = {"npo": {"steps": 2}, "manu": {}}
        path = small_spec(
            benchmark={"data": data, "max_new_tokens": 16, "retrain": True},
            finetune={"epochs": 1, "batch_size": 16},
            methods=methods,
        )
        folder = RunFolder.at(out)
        command = Command("run", path, "--out", out)
        command.wait_until(folder.in_use)
        with pytest.raises(InputError, match="Another run is using s3://bucket/run"), folder.claim():
            pass
        assert "s3://bucket/run/results.csv" in command.finish().out
        table = results(folder)
        assert list(table["method"]) == ["base", "vanilla", "retrain", "manu", "npo"]
        assert set(table["status"]) == {"finished"}
        assert not folder.local.exists()
        assert "Ray" not in sweeper("run", path, "--out", out).out
        pd.testing.assert_frame_equal(results(folder), table)
        assert "2 of 2 finished" in in_process("status", out).out
        files = storage.sizes(folder.path)
        assert {"mlflow.db", "figures/tradeoff.png"} <= files.keys()
        assert not any("checkpoints" in name for name in files)
        assert bucket.faults() > 10
        assert not any(b"s3cret" in (folder.path / name).read_bytes() for name in files)
        assert len(runs_on(f"sqlite:///{storage.fetch(folder.path / 'mlflow.db')}")) == 6
