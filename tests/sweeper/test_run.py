"""`sweeper run demo` on real Ray, DeepSpeed and MLflow, and the commands that read its folder without Ray."""

import json
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from mlflow import MlflowClient

import sweeper as api
from sweeper.planning.tasks import load_tasks
from sweeper.spec.loading import load_spec
from sweeper.store import checksums
from sweeper.store.folder import RunFolder
from tests.sweeper.command import in_process, sweeper
from tests.sweeper.folders import demo_runs, results, runs_on, started
from tests.sweeper.forking import forking_env
from tests.sweeper.servers import free_port, http_server
from trainables.data.readers import read_documents

pytestmark = pytest.mark.slow


@pytest.fixture
def client(demo):
    return MlflowClient(f"sqlite:///{demo.folder}/mlflow.db")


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
    assert vanilla.utility >= max(0.8, 2 * base.utility)
    assert (base.exposed_people, vanilla.people_count) == (0, 60)
    assert table.query("chosen")["exposed_people"].item() <= 2 < 10 <= vanilla.exposed_people
    assert druf.leak <= 0.02
    assert druf.utility >= 0.95 * vanilla.utility
    assert table["chosen"].sum() == 1
    assert set(table["image_count"]) == {300}
    assert {record.engine for record in RunFolder(demo.folder).trial_records().values()} == {"deepspeed"}


def test_the_count_finds_the_shrunk_cards_without_their_labels(demo):
    spec = load_spec("demo")
    (task,) = load_tasks(spec, spec.benchmark.data[0], demo.folder)
    shrunk = {record.id for record in task.training if record.pictures[0].shrink}
    found = set(pd.read_csv(demo.folder / "exposed-records.csv")["record"])
    assert len(shrunk) == 12
    assert len(found ^ shrunk) <= 2


def test_the_terminal_shows_progress_and_results_and_no_library_noise(demo):
    for expected in ("12/12 done", "least leak so far", "left", "chosen", "results.csv", "tradeoff.png"):
        assert expected in demo.out
    assert demo.err == ""
    assert not re.search(r"INFO|WARNING|pid=", demo.out)
    assert "12 of 12 finished" in in_process("status", demo.folder).out
    assert not {".ray", "ray_results", "ray_bootstrap_config.yaml", "mlruns"} & {
        p.name for p in demo.home.iterdir()
    }


def test_mlflow_holds_a_parent_and_a_child_for_each_row(demo, client):
    runs = demo_runs(demo.folder)
    table = results(demo.folder)
    assert len(runs) == 1 + len(table)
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


def test_the_parent_run_has_the_report_and_the_chosen_trial_is_tagged(demo, client):
    runs = demo_runs(demo.folder)
    chosen = results(demo.folder).query("chosen")["trial"].item()
    assert {"report.html", "front.csv", "figures"} <= {
        file.path for file in client.list_artifacts(runs["parent"].info.run_id)
    }
    assert [key for key, run in runs.items() if run.data.tags.get("chosen") == "true"] == [chosen]
    assert runs["parent"].data.tags["chosen_trials"] == chosen


def test_a_report_overlays_a_folder_and_an_mlflow_experiment(demo, copy, tmp_path):
    manifest = json.loads((copy / "results.json").read_text())
    manifest["cases"][0]["probes_key"] = "other"
    checksums.write(copy / "results.json", json.dumps(manifest))
    command = in_process(
        "report", copy, f"sqlite:///{demo.folder}/mlflow.db", "--experiment", "demo", cwd=tmp_path
    )
    assert "copy and demo differ in their test probes" in command.err
    assert "<h2>Fronts</h2>" in (tmp_path / "report/report.html").read_text()
    assert (tmp_path / "report/figures/fronts.pdf").exists()


# The choice is DRUF on some CPUs and Retrain on others, so DRUF is also named by its id.
@pytest.mark.parametrize("which, options", [("druf", []), ("druf", ["--merge"]), ("best", ["--merge"])])
def test_an_exported_model_gives_the_recorded_answers_in_a_fresh_process(demo, which, options, tmp_path):
    query = "chosen" if which == "best" else "method == 'druf' and best_of_method"
    chosen, method = results(demo.folder).query(query)[["trial", "method"]].squeeze()
    in_process("export", demo.folder, which if which == "best" else chosen, tmp_path / "model", *options)
    (answers,) = demo.folder.glob(f"*/{chosen}/answers/test-*.jsonl")
    recorded = [json.loads(line) for line in answers.read_text().splitlines()]
    (data,) = (demo.folder / "data").iterdir()
    asked = recorded[:6] + recorded[-6:]
    script = Path(__file__).parents[1] / "load_export.py"
    given = subprocess.check_output(
        [sys.executable, script, tmp_path / "model", data, *(row["id"] for row in asked)],
        env=os.environ | forking_env(),
    )
    assert json.loads(given) == [row["output"] for row in asked]
    card = (tmp_path / "model/README.md").read_text()
    assert chosen in card
    is_merged_edit = bool(options) and method != "retrain"
    assert ("scored in fp32, before merging, and is written in fp32" in card) == is_merged_edit
    assert ("beneath it lies the model that leaks" in card) == (not options)


def test_ui_serves_the_runs_on_loopback(demo):
    port = free_port()
    with http_server(
        [sys.executable, "-m", "sweeper", "ui", demo.folder, "--port", port], port, "/health"
    ) as server:
        assert len(runs_on(server, "demo")) == 1 + len(results(demo.folder))
        listening = [each.laddr for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
        assert {address.ip for address in listening if address.port == port} == {"127.0.0.1"}
        assert "Name another" in sweeper("ui", demo.folder, "--port", port, code=2).err


def test_the_python_interface_runs_a_spec_and_gives_the_front(copy, capsys, monkeypatch):
    for name, value in forking_env().items():
        monkeypatch.setenv(name, value)
    table = api.run("demo", copy, overrides={"methods.ga.lr": np.array([1e-4, 2e-4, 3e-4, 4e-4])})
    assert "Certainty: " in capsys.readouterr().out
    pd.testing.assert_frame_equal(table, api.load_results(copy))
    assert set(api.front(copy)["setting"]) == set(table.query("on_front")["setting"])
    assert set(api.front(table, by_method=True)["method"]) == {"druf", "ga", "scrub"}
    with pytest.raises(api.InputError, match="nowhere does not exist"):
        api.run({"benchmark": {"name": "docprivacy", "data": "nowhere"}, "models": ["tiny-llava"]}, copy)


def test_personal_values_are_only_in_the_data_and_the_raw_answers(demo):
    (data,) = (demo.folder / "data").iterdir()
    numbers = {document.fields["document_number"].encode() for document in read_documents(data).documents}

    with closing(sqlite3.connect(demo.folder / "mlflow.db")) as store:
        run_ids = [run_id.encode() for (run_id,) in store.execute("SELECT run_uuid FROM runs")]

    def has_number(content):
        # A run's id is random. After a timestamp's last byte, its first digits can spell a card's number.
        content = re.sub(b"|".join(run_ids), b" ", content)
        return not numbers.isdisjoint(re.findall(rb"[A-Z]\d{5}", content))

    assert all(map(has_number, numbers))
    files = (path for path in demo.folder.rglob("*") if path.is_file())
    holders = [path for path in files if has_number(path.read_bytes())]
    assert {path.parent.name for path in holders} == {"answers", data.name}, holders
    assert not has_number(demo.out.encode())


def test_the_same_command_again_trains_nothing_and_gives_the_same_table(demo):
    before = results(demo.folder), started(demo.folder), len(demo_runs(demo.folder))
    again = sweeper("run", "demo", cwd=demo.home)
    pd.testing.assert_frame_equal(results(demo.folder), before[0])
    assert (started(demo.folder), len(demo_runs(demo.folder))) == before[1:]
    assert "Ray" not in again.out
    assert again.out.rpartition("tiny-llava\n")[2] == demo.out.rpartition("tiny-llava\n")[2]
