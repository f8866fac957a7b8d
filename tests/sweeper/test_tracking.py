"""The names of MLflow's runs and the fronts' series, on scores written by hand."""

import re
import shlex
import subprocess

import pandas as pd
import pytest
from mlflow import MlflowClient

from sweeper.outputs import mlflow_store
from sweeper.outputs.front_series import front_points
from sweeper.outputs.results import results_table
from sweeper.outputs.tracking import Tracker
from sweeper.planning.units import Case
from sweeper.spec.loading import load_spec
from sweeper.store.folder import RunFolder
from tests.analysis.made_up import sweep_of, trial
from tests.sweeper.servers import BIN
from tests.sweeper.test_studies import end
from trainables.methods.druf import DRUF
from trainables.methods.finetune import Finetune
from trainables.models.source import Source


def series(results):
    by_name = {}
    for name, step, value in front_points(results):
        by_name.setdefault(name, {})[step] = value
    return by_name


def stairs(*corners):
    return {step: utility for start, utility in corners for step in range(start, 101)}


def test_a_front_is_the_best_utility_at_each_percent_and_a_small_leak_is_not_0():
    results = sweep_of(
        trial("druf", 0.003, 0.5), trial("druf", 0.07, 0.9), trial("druf", 0.5, 0.6), trial("ga", 0, 0.2)
    ).results
    assert series(results) == {
        "front_by_leak/druf": stairs((1, 0.5), (7, 0.9)),
        "front_by_leak/ga": stairs((0, 0.2)),
        "front_by_leak/all methods": stairs((0, 0.2), (1, 0.5), (7, 0.9)),
    }


def test_exposure_has_its_own_front_without_the_settings_that_were_not_counted():
    results = sweep_of(trial("druf", 0, 0.9), trial("druf", 0, 0.8), trial("ga", 0, 1)).results
    found = series(results.assign(val_exposed=[0, 1, 0.75, 0.25, None]))
    assert found["front_by_exposure/druf"] == stairs((25, 0.8), (75, 0.9))
    assert "front_by_exposure/ga" not in found


def test_cases_are_named_by_what_sets_them_apart():
    models = {"/a/m": 0.5, "?a?m": 0.75}
    tables = [sweep_of(trial("ga", 0, utility), model=model).results for model, utility in models.items()]
    found = series(pd.concat(tables, ignore_index=True))
    assert (found["front_by_leak _a_m/ga"][0], found["front_by_leak _a_m 2/ga"][0]) == (0.5, 0.75)


@pytest.mark.slow
def test_runs_are_named_by_their_settings_and_the_parent_holds_only_the_latest_front(
    task, tmp_path, monkeypatch
):
    case = Case("cards", task, Source("m", "v1"), Finetune(), RunFolder(tmp_path))
    case.folder.update_manifest(id="abc")
    client = MlflowClient(f"sqlite:///{tmp_path / 'mlflow.db'}")
    vanilla, first, second = case.vanilla(0), case.trial(DRUF(gamma=3), 0), case.trial(DRUF(gamma=0.5), 0)
    for unit, leak, utility in ((vanilla, 0.9, 1), (first, 0.25, 0.5), (second, 0.1, 0.75)):
        end(unit, leak=leak, utility=utility)
    (tmp_path / "report.html").write_text("the report")
    warnings = []

    def publish(units, *overrides):
        spec = load_spec("demo", ["name=two", "seeds=[0]", *overrides])
        tracker = Tracker(spec, case.folder, warnings.append)
        tracker.publish(units, results_table(units, 0.95), [tmp_path / "report.html"])
        tracker.close("FINISHED")
        runs = client.search_runs([client.get_experiment_by_name("two").experiment_id])
        (parent,) = (run for run in runs if "sweep" in run.data.tags)
        children = [run for run in runs if run is not parent]
        assert {run.data.tags["mlflow.parentRunId"] for run in children} == {parent.info.run_id}
        history = client.get_metric_history(parent.info.run_id, "front_by_leak/druf")
        return parent, {run.info.run_name for run in children}, sorted((m.step, m.value) for m in history)

    parent, names, front = publish([vanilla, first], "methods={druf: {gamma: 3}}")
    assert (names, dict(front)) == ({"vanilla", "druf"}, stairs((25, 0.5)))
    client.set_tag(parent.info.run_id, "mlflow.note.content", "mine")

    grid = "methods={druf: {gamma: [3, 0.5]}}"
    same_parent, names, same_front = publish([vanilla, first], grid, "seeds=[0, 1]")
    assert (same_parent.info.run_id, same_front) == (parent.info.run_id, front)
    assert names == {"vanilla seed=0", "druf gamma=3 seed=0"}
    assert warnings == []

    # The first attempt to replace the parent breaks off, and leaves two.
    take_over, attempts = Tracker._take_over, []

    def break_off_once(tracker, former_parent):
        attempts.append(former_parent)
        if len(attempts) == 1:
            raise ConnectionError
        take_over(tracker, former_parent)

    monkeypatch.setattr(Tracker, "_take_over", break_off_once)
    publish([vanilla, first, second], grid)
    parent, names, front = publish([vanilla, first, second], grid)
    assert len(warnings) == 1
    assert names == {"vanilla", "druf gamma=3", "druf gamma=0.5"}
    assert front == sorted(stairs((10, 0.75)).items())
    assert (parent.info.run_name, parent.data.tags["mlflow.note.content"]) == (
        f"two ({tmp_path.name})",
        "mine",
    )
    assert [file.path for file in client.list_artifacts(parent.info.run_id)] == ["report.html"]


@pytest.fixture
def vanilla(task, tmp_path):
    case = Case("cards", task, Source("m", "v1"), Finetune(), RunFolder(tmp_path / "my run"))
    case.folder.update_manifest(id="abc")
    end(case.vanilla(0), leak=0.9, utility=1)
    return case.vanilla(0)


def tracked(unit, *overrides):
    """Return the warnings at a sweep's start, and the later ones."""
    warnings = []
    tracker = Tracker(load_spec("demo", overrides), unit.case.folder, warnings.append)
    tracker.open()
    early = len(warnings)
    tracker.publish([unit], results_table([unit], 0.95), [])
    tracker.close("FINISHED")
    return warnings[:early], warnings[early:]


@pytest.mark.slow
def test_a_deleted_experiment_is_named_at_the_start_and_both_ways_out_work(vanilla):
    database = vanilla.case.folder.local / "mlflow.db"
    client = MlflowClient(f"sqlite:///{database}")
    deleted = client.create_experiment("demo")
    client.delete_experiment(deleted)
    (warning,), later = tracked(vanilla)
    assert "'demo' has been deleted" in warning and "mlflow.experiment" in warning and not later
    assert mlflow_store.latest_experiment(database) != int(deleted)

    assert tracked(vanilla, "mlflow.experiment=other") == ([], [])
    variable, program, *arguments = shlex.split(re.search("`(.*)`", warning)[1])
    subprocess.run(["env", variable, BIN / program, *arguments], check=True)
    assert tracked(vanilla) == ([], [])
    for name in ("other", "demo"):
        runs = client.search_runs([client.get_experiment_by_name(name).experiment_id])
        assert "vanilla" in {run.info.run_name for run in runs}


@pytest.mark.slow
def test_an_experiment_deleted_amid_a_sweep_is_named_without_the_servers_address(vanilla, tmp_path):
    uri, warnings = f"sqlite:///{tmp_path}/s3cret.db", []
    tracker = Tracker(load_spec("demo", [f"mlflow.uri={uri}"]), vanilla.case.folder, warnings.append)
    tracker.open()
    client = MlflowClient(uri)
    client.delete_experiment(client.get_experiment_by_name("demo").experiment_id)
    tracker.follow(vanilla)
    tracker.close("FINISHED")
    assert "'demo' has been deleted" in warnings[-1] and "s3cret" not in " ".join(warnings)
