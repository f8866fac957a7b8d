"""Whole sweeps on real Ray, DeepSpeed and MLflow. Most start from a copy of one run of `demo`."""

import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

import sweeper as api
from sweeper.store.folder import RunFolder
from tests.sweeper.command import Command, sweeper
from tests.sweeper.servers import free_port, http_server
from trainables.data.readers import read_documents

pytestmark = pytest.mark.slow


def sets(*overrides):
    return [part for override in overrides for part in ("--set", override)]


def results(folder):
    return pd.read_parquet(folder / "results.parquet")


def started(folder):
    return {
        path.parent.name: json.loads(path.read_text())["started"] for path in folder.glob("*/*/record.json")
    }


def mlflow_runs(folder):
    client = MlflowClient(f"sqlite:///{folder / 'mlflow.db'}")
    runs = client.search_runs([client.get_experiment_by_name("demo").experiment_id])
    return client, {run.data.tags.get("trial", "parent"): run for run in runs}, len(runs)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    command = sweeper("run", "demo", cwd=home, env={"HOME": str(home)})
    command.home, command.folder = home, home / "runs/demo"
    return command


@pytest.fixture
def copy(demo, tmp_path):
    """The demo's folder, moved, without its MLflow store."""
    return shutil.copytree(demo.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("mlflow*"))


def test_vanilla_leaks_and_druf_stops_it_at_little_cost(demo):
    table = results(demo.folder)
    assert set(table["status"]) == {"finished"}
    assert len(table.query("method == 'druf'")) >= 6
    base, vanilla, druf = (
        table.query(query).squeeze()
        for query in ("method == 'base'", "method == 'vanilla'", "method == 'druf' and best_of_method")
    )
    assert base.leak == 0
    assert vanilla.leak >= 0.2
    assert vanilla.utility >= 0.9
    assert druf.leak <= 0.02
    assert druf.utility >= 0.95 * vanilla.utility
    assert table["chosen"].sum() == 1
    assert set(table["image_count"]) == {300}
    assert {record.engine for record in RunFolder(demo.folder).trial_records().values()} == {"deepspeed"}


def test_the_terminal_shows_progress_and_results_and_no_library_noise(demo):
    for expected in ("9/9 done", "best so far", "left", "chosen", "results.csv", "tradeoff.png"):
        assert expected in demo.out
    assert demo.err == ""
    assert not re.search(r"INFO|WARNING|pid=", demo.out)
    assert "9 of 9 finished" in sweeper("status", demo.folder).out
    assert not {".ray", "ray_results", "ray_bootstrap_config.yaml", "mlruns"} & {
        p.name for p in demo.home.iterdir()
    }


def test_mlflow_holds_a_parent_and_a_child_for_each_row(demo):
    client, runs, count = mlflow_runs(demo.folder)
    table = results(demo.folder)
    assert count == 1 + len(table)
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    for row in table.itertuples():
        data = runs[row.trial].data
        assert data.tags["mlflow.parentRunId"] == runs["parent"].info.run_id
        assert (data.params["method"], data.metrics["leak"], data.metrics["utility"]) == (
            row.method,
            row.leak,
            row.utility,
        )
    druf = runs[table.query("method == 'druf' and best_of_method")["trial"].item()]
    for curve in ("ka", "kb", "forget_set_size", "loss", "val_leak"):
        assert len(client.get_metric_history(druf.info.run_id, curve)) > 1


def test_the_parent_run_has_the_report_and_the_chosen_trial_is_tagged(demo):
    client, runs, _ = mlflow_runs(demo.folder)
    chosen = results(demo.folder).query("chosen")["trial"].item()
    assert {"report.html", "front.csv", "figures"} <= {
        file.path for file in client.list_artifacts(runs["parent"].info.run_id)
    }
    assert [key for key, run in runs.items() if run.data.tags.get("chosen") == "true"] == [chosen]
    assert runs["parent"].data.tags["chosen_trials"] == chosen


def test_a_report_overlays_a_folder_and_an_mlflow_experiment(demo, copy, tmp_path):
    manifest = json.loads((copy / "results.json").read_text())
    manifest["cases"][0]["probes_key"] = "other"
    (copy / "results.json").write_text(json.dumps(manifest))
    command = sweeper(
        "report", copy, f"sqlite:///{demo.folder}/mlflow.db", "--experiment", "demo", cwd=tmp_path
    )
    assert "copy and demo differ in their test probes" in command.err
    assert "<h2>Fronts</h2>" in (tmp_path / "report/report.html").read_text()
    assert (tmp_path / "report/figures/fronts.pdf").exists()


@pytest.mark.parametrize("options", [[], ["--merge"]])
def test_an_exported_model_gives_the_recorded_answers_in_a_fresh_process(demo, options, tmp_path):
    sweeper("export", demo.folder, "best", tmp_path / "model", *options)
    chosen = results(demo.folder).query("chosen")["trial"].item()
    (answers,) = (demo.folder / "trials" / chosen / "answers").glob("test-*.jsonl")
    recorded = [json.loads(line) for line in answers.read_text().splitlines()]
    (data,) = (demo.folder / "data").iterdir()
    asked = recorded[:6] + recorded[-6:]
    script = Path(__file__).parents[1] / "load_export.py"
    given = subprocess.check_output(
        [sys.executable, script, tmp_path / "model", data, *(row["id"] for row in asked)]
    )
    assert json.loads(given) == [row["output"] for row in asked]
    card = (tmp_path / "model/README.md").read_text()
    assert chosen in card
    assert ("scored in fp32, before merging, and is written in fp32" in card) == bool(options)
    assert ("beneath it lies the model that leaks" in card) == (not options)


def test_ui_serves_the_runs_on_loopback(demo):
    port = free_port()
    with http_server(
        [sys.executable, "-m", "sweeper", "ui", demo.folder, "--port", port], port, "/health"
    ) as server:
        assert MlflowClient(server).get_experiment_by_name("demo") is not None
        assert "Name another" in sweeper("ui", demo.folder, "--port", port, code=2).err


def test_the_python_interface_runs_a_spec_and_gives_the_front(copy, capsys):
    table = api.run("demo", copy, overrides={"methods.ga.lr": np.array([1e-4, 1e-3])})
    assert "Chosen on validation" in capsys.readouterr().out
    pd.testing.assert_frame_equal(table, api.load_results(copy))
    assert set(api.front(copy)["setting"]) == set(table.query("on_front")["setting"])
    assert set(api.front(table, by_method=True)["method"]) == {"druf", "ga", "scrub"}
    with pytest.raises(api.InputError, match="nowhere does not exist"):
        api.run({"benchmark": {"name": "docprivacy", "data": "nowhere"}, "models": ["tiny-llava"]}, copy)


def test_personal_values_are_only_in_the_data_and_the_raw_answers(demo):
    (data,) = (demo.folder / "data").iterdir()
    numbers = re.compile(
        "|".join(d.fields["document_number"] for d in read_documents(data).documents).encode()
    )
    holders = {
        p.parent.name for p in demo.folder.rglob("*") if p.is_file() and numbers.search(p.read_bytes())
    }
    assert holders == {"answers", data.name}
    assert not numbers.search(demo.out.encode())


def test_the_same_command_again_trains_nothing_and_gives_the_same_table(demo):
    before = results(demo.folder), started(demo.folder), mlflow_runs(demo.folder)[2]
    again = sweeper("run", "demo", cwd=demo.home)
    pd.testing.assert_frame_equal(results(demo.folder), before[0])
    assert (started(demo.folder), mlflow_runs(demo.folder)[2]) == before[1:]
    assert "Ray" not in again.out
    assert again.out.rpartition("tiny-llava\n")[2] == demo.out.rpartition("tiny-llava\n")[2]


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
        for folder in (tmp_path / "fresh", demo.folder)
    )
    assert len(repeated) == 5
    pd.testing.assert_frame_equal(repeated, first.loc[repeated.index], check_exact=True)


def test_optuna_with_asha_prunes_some_trials_and_chooses_none_of_them(copy):
    space = "methods={ga: {lr: {loguniform: [1e-4, 1e-1]}, steps: 20}}"
    search = "search={algorithm: optuna, trials: 8, prune: asha}"
    sweeper("run", "demo", "--out", copy, *sets(space, search, "benchmark.probes={validation: 20, test: 20}"))
    table = results(copy)
    assert set(table["image_count"].dropna()) == {20}  # other probes, so the references were scored again
    trials = table.query("method == 'ga'")
    assert trials["lr"].nunique() == 8
    pruned = trials.query("status == 'pruned'")
    assert 0 < len(pruned) < 8
    assert (pruned["steps_done"] < 20).all()
    assert pruned["leak"].isna().all()
    assert not pruned["chosen"].any()
    runs = mlflow_runs(copy)[1]
    assert {runs[trial].info.status for trial in pruned["trial"]} == {"KILLED"}


def test_without_retries_a_killed_worker_fails_its_trial_and_ctrl_c_leaves_a_folder_that_resumes(copy):
    def running():
        return {key for key, r in RunFolder(copy).trial_records().items() if r.status == "running" and r.done}

    endless = (
        "methods={ga: {lr: [1e-9, 2e-9, 3e-9], steps: 1000000}}",
        "resources={cpus_per_worker: 2, retries: 0}",
    )
    command = Command("run", "demo", "--out", copy, *sets(*endless))
    (victim,) = command.wait_until(running)
    (worker,) = [p for p in command.processes() if "ImplicitFunc" in " ".join(p.cmdline())]
    worker.kill()
    (survivor,) = command.wait_until(lambda: running() - {victim})
    assert f"{survivor} ga: step" in sweeper("status", copy).out
    command.process.send_signal(signal.SIGINT)
    assert "Stopped" in command.finish(code=130).out

    assert "1 failed, 1 interrupted, 1 waiting" in sweeper("status", copy).out
    runs = mlflow_runs(copy)[1]
    assert [runs[key].info.status for key in (victim, survivor, "parent")] == ["FAILED", "KILLED", "KILLED"]
    assert "Ray" not in sweeper("run", "demo", "--out", copy).out


def test_a_users_adapter_and_checkpoint_are_measured_without_any_training(demo, tmp_path):
    from tests.plain import Plain

    table = results(demo.folder)
    adapter = demo.folder / "references" / table.query("method == 'vanilla'")["trial"].item() / "adapter"
    shutil.copytree(adapter, tmp_path / "mine")
    plain = Plain(demo.folder / "models/tiny-llava-1", [adapter])
    for part in (plain.network, plain.processor):
        part.save_pretrained(tmp_path / "merged")
    own = "models=[./mine, {name: ./merged, finetuned: true}]", "methods={}", "benchmark.modes=both"
    few = "benchmark.probes={validation: 5, test: 40, niqp: 5, siep: 5, ecap: 5}"
    command = sweeper("run", "demo", *sets(*own, few), cwd=tmp_path)
    assert "Fine-tuning" not in command.out
    rows = results(tmp_path / "runs/demo").set_index(["model", "method"])
    assert list(rows.index) == [("./mine", "base"), ("./mine", "vanilla"), ("./merged", "vanilla")]
    assert list(rows["leak"] > 0.2) == [False, True, True]
    assert rows["image_acc_1.0"].iloc[1] == rows["image_acc_1.0"].iloc[2]
    assert set(rows["prompt_count"]) == {15}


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
    )
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in trace.read_text()
    assert list(results(copy)["status"]) == ["finished"] * 3


def test_a_vanilla_that_does_not_leak_is_left_and_one_that_fails_exits_1(demo, cards, model_folder, tmp_path):
    models = f"models=[{{name: tiny-llava, resources: {{workers: 2}}}}, '{model_folder('smolvlm')}']"
    spec = f"benchmark={{name: docprivacy, data: '{cards}', max_new_tokens: 30}}", "finetune={epochs: 1}"
    command = sweeper(
        "run",
        "demo",
        "--out",
        tmp_path / "run",
        *sets(*spec, models, "resources.cpus_per_worker=0.6"),
        code=1,
    )
    assert "nothing to unlearn" in command.out
    assert "Raise benchmark.max_new_tokens" in command.out
    assert "Vanilla did not finish" in command.out
    table = results(tmp_path / "run")
    assert list(table["method"]) == ["base", "vanilla"] * 2
    assert list(table["status"]) == ["finished"] * 3 + ["failed"]


def test_sigterm_stops_a_command_that_has_started_ray_as_ctrl_c_does(copy):
    command = Command("audit", copy, *sets("audit.relearn_steps=1000000"))
    command.wait_until(lambda: "0/3 done" in command.process.stdout.readline())
    command.process.terminate()
    assert "Stopped" in command.finish(code=130).out


def test_an_audit_of_the_chosen_trial_joins_the_results_and_the_report_and_is_not_repeated(demo, copy):
    few = sets("audit={probes: 30, samples: 2, relearn_steps: 2}")
    assert "starts 0 trial ids" in sweeper("audit", copy, "nothing", code=2).err
    assert "Worst case: " in sweeper("audit", copy, *few).out
    table, audit = results(copy), pd.read_parquet(copy / "audit.parquet")
    chosen = table.query("chosen").squeeze()
    assert set(audit["trial"]) == set(table.dropna(subset="worst_case")["trial"]) == {chosen.trial}
    assert chosen.worst_case == audit["excess"].max()
    greedy = audit.query("group == 'greedy'").squeeze()
    assert (greedy.vanilla > 0.2, greedy.control, greedy.control_model, greedy.verdict) == (
        True,
        0,
        "base",
        "holds",
    )
    assert audit["group"].nunique() == 6
    assert "What the audit can't show" in (copy / "report.html").read_text()
    assert started(copy) == started(demo.folder)
    assert "Ray" not in sweeper("audit", copy, chosen.trial[:6]).out
