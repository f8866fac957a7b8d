"""Ids, studies and MLflow, on records written by hand in place of training."""

import shutil
import time
from dataclasses import replace
from itertools import count, takewhile
from unittest.mock import Mock

import pandas as pd
import pytest
from mlflow import MlflowClient

from sweeper.outputs.monitor import Monitor
from sweeper.outputs.results import results_table, write_results
from sweeper.outputs.tracking import Tracker
from sweeper.planning.units import Case
from sweeper.runtime.cluster.placement import Node, place
from sweeper.runtime.dispatch import Dispatch
from sweeper.runtime.packs import Worker
from sweeper.spec.loading import load_spec
from sweeper.spec.schema import Resources
from sweeper.store import storage
from sweeper.store.folder import RunFolder
from sweeper.store.trial_folder import Record
from sweeper.tuning.opening import open_study
from sweeper.tuning.pruning import Rungs, merit
from sweeper.tuning.tuner import _Pruner, _StudySearcher
from trainables.errors import InputError
from trainables.methods.druf import DRUF
from trainables.methods.finetune import Finetune
from trainables.models.locating import locate
from trainables.models.model_settings import ModelSettings
from trainables.models.source import Source


@pytest.fixture
def case(task, tmp_path):
    return Case("=cards", task, Source("m", "v1"), Finetune(), RunFolder(tmp_path / "run"))


def end(unit, status="finished", leak=0.0, utility=1.0):
    params, curves = unit.method.resolved(), [{"step": 1, "loss": 2.0}, {"step": 2, "loss": 1.0}]
    unit.folder.save(
        Record(
            status=status,
            method=unit.name,
            params=params,
            seed=unit.seed,
            started=time.time(),
            curves=curves,
            done=2,
            adapter_sizes={"weights": 4},
        )
    )
    if status == "finished":
        storage.write(unit.folder.adapter / "weights", "1234")
        for split in ("validation", "test"):
            outputs = [""] * len(unit.case.task.probes(split))
            unit.folder.save_answers(
                unit.case.task, split, outputs, {"image_acc_1.0": leak, "kie_lc": utility}
            )


def test_wide_trials_start_first_and_narrow_ones_fill_what_they_leave(case, monkeypatch):
    nodes = [Node(32, 8, count=2)]
    wide, narrow = (replace(case, source=Source(name, name)) for name in ("wide", "narrow"))
    dispatch = Dispatch(
        {"wide": place(Resources(workers=6), nodes), "narrow": place(Resources(pack=1), nodes)}, False, 0
    )
    monkeypatch.setattr(dispatch, "setup", lambda case: Mock(placement=dispatch.placement(case)))
    searcher = _StudySearcher([study_of(narrow), study_of(wide)], dispatch, Mock(), Mock())

    def start_all(prefix):
        configs = takewhile(
            lambda config: isinstance(config, dict), (searcher.suggest(f"{prefix}{n}") for n in count())
        )
        return [config["job"].setup.placement.workers for config in configs]

    assert start_all("a") == [6, 6, 1, 1, 1, 1]
    del searcher.running["a2"]
    assert start_all("b") == [1]
    del searcher.running["a0"]
    assert start_all("c") == [6]


def test_the_first_suggestion_fills_the_whole_pack(case, monkeypatch):
    """Tune sleeps for a second after it, in which a lone trial would run ahead of the others, or end."""
    dispatch = Dispatch({"m": place(Resources(pack=4), [Node(1, 0)])}, True, 0)
    monkeypatch.setattr(dispatch, "setup", lambda case: Mock(placement=dispatch.placement(case)))
    worker = Worker("w", Mock(), dispatch.placement(case), None)
    searcher = _StudySearcher([study_of(case)], dispatch, Mock(), Mock())
    searcher.packs._workers.append(worker)
    first = searcher.suggest("0")
    assert worker.actor.submit.remote.call_count == 4
    others = [searcher.suggest(str(number)) for number in (1, 2, 3)]
    assert {config["seat"] for config in (first, *others)} == worker.seats and searcher.suggest("4") is None


def study_of(case, *overrides, seeds=(0,)):
    spec = load_spec("demo", overrides)
    return open_study(spec, case, spec.spaces[0], list(seeds), case.folder.trial_records())


def drain(study, leak=lambda unit: 0.0):
    units = []
    while unit := study.next_trial():
        end(unit, leak=leak(unit))
        study.tell(unit)
        units.append(unit)
    return units


def test_a_trials_id_follows_what_shapes_it_and_nothing_else(case, tmp_path):
    same = case.trial(DRUF(), 0)
    assert replace(case, data="x", folder=RunFolder(tmp_path)).trial(DRUF(gamma=3), 0).id == same.id
    others = [
        case.trial(DRUF(), 1),
        case.trial(DRUF(gamma=2), 0),
        replace(case, source=Source("m", "v2")).trial(DRUF(), 0),
        replace(case, finetune=Finetune(epochs=2)).trial(DRUF(), 0),
        replace(case, task=replace(case.task, training=case.task.training[1:])).trial(DRUF(), 0),
        replace(case, task=replace(case.task, private=("given_name", "document_number"))).trial(DRUF(), 0),
    ]
    assert len({unit.id for unit in [same, *others]}) == 7
    assert [unit.setting == same.setting for unit in others] == [True] + [False] * 5


def test_a_fixed_finetuning_seed_gives_all_seeds_one_vanilla(case):
    shared = replace(case, finetune=Finetune(seed=1))
    assert shared.vanilla(0).id == shared.vanilla(2).id == case.vanilla(1).id != case.vanilla(0).id


def test_changed_weights_under_one_name_are_another_model(model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "mine")

    def key():
        return locate(ModelSettings(name="mine"), tmp_path, tmp_path, on_gpu=False).key

    before = key()
    assert key() == before
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert key() != before


def test_a_grid_repeats_only_failed_and_interrupted_trials(case):
    units = study_of(case).units
    for unit, status in zip(units, ["finished", "diverged", "pruned", "failed", "running"], strict=False):
        end(unit, status)
    assert drain(study_of(case, "search.prune=asha")) == units[3:]
    assert drain(study_of(case)) == [units[2]]


def test_optuna_learns_from_seed_means_and_resumes_from_the_folder(case):
    def study(trials):
        search = f"search={{algorithm: optuna, trials: {trials}}}"
        return study_of(case, search, "methods.druf.gamma={uniform: [1, 11]}", seeds=(0, 1))

    def leak(unit):  # least at γ = 3 in the mean, and at 1 or 5 for a single seed
        return (unit.method.gamma - (1, 5)[unit.seed]) ** 2 / 100

    first = drain(study(12), leak)
    assert [unit.seed for unit in first] == [0, 1] * 12
    assert drain(study(12)) == []
    longer = study(30)
    later = drain(longer, leak)
    assert longer.units == first + later
    assert len({unit.setting for unit in longer.units}) == 30
    distances = sorted(abs(unit.method.gamma - 3) for unit in later)
    assert distances[len(distances) // 2] < 1.5  # random draws would give 3


def test_optuna_never_repeats_a_point_of_a_small_grid(case):
    units = drain(study_of(case, "search={algorithm: optuna, trials: 5}"))
    assert len({unit.id for unit in units}) == len(units) == 5


def test_pruning_ranks_a_destroyed_model_below_any_that_keeps_the_floor():
    assert merit(0, 0.96, 0.95) > merit(1, 0.95, 0.95) > merit(0, 0.9, 0.95) > merit(0, 0, 0.95)


def test_missing_scores_are_null_and_names_are_no_formulas(case, tmp_path):
    units = [case.vanilla(0), *study_of(case).units[:2]]
    for unit, status in zip(units, ["finished", "finished", "failed"], strict=True):
        end(unit, status)
    table = results_table(units, 0.95)
    assert list(table["leak"].isna()) == [False, False, True]
    assert list(table["chosen"]) == [False, True, False]
    write_results(table, tmp_path)
    assert ",'=cards,m,druf,,0," in (tmp_path / "results.csv").read_text()


def test_a_parameter_that_holds_a_list_is_written_as_json(case, tmp_path):
    params = {"layers": [1, 2], "weights": {"a": 0.5}}
    method = Mock(starts_from="vanilla", parameters=lambda: params, resolved=lambda: params)
    units = [case.vanilla(0), replace(case.trial(DRUF(), 0), method=method)]
    for unit in units:
        end(unit)
    write_results(results_table(units, 0.95), tmp_path)
    row = pd.read_parquet(tmp_path / "results.parquet").iloc[1]
    assert (row["layers"], row["weights"]) == ("[1, 2]", '{"a": 0.5}')


def test_mlflow_has_one_run_a_trial_with_the_right_status_and_none_left_running(case):
    case.folder.update_manifest(id="abc")
    spec, units, warnings = load_spec("demo"), study_of(case).units[:4], []
    for unit, status in zip(units, ["finished", "pruned", "failed", "running"], strict=True):
        end(unit, status, leak=0.25)
    client = MlflowClient(f"sqlite:///{case.folder.path / 'mlflow.db'}")

    def log_all():
        tracker = Tracker(spec, case.folder, warnings.append)
        for unit in units:
            tracker.follow(unit)
        tracker.close("KILLED")
        runs = client.search_runs([client.get_experiment_by_name("demo").experiment_id])
        assert len(runs) == 1 + len(units)
        return [next(run for run in runs if run.data.tags.get("trial") == unit.id) for unit in units]

    assert [run.info.status for run in log_all()] == ["FINISHED", "KILLED", "FAILED", "KILLED"]
    end(units[3])
    runs = log_all()
    assert [run.info.status for run in runs] == ["FINISHED", "KILLED", "FAILED", "FINISHED"]
    assert (runs[0].data.metrics["leak"], runs[0].data.params["gamma"]) == (0.25, "1.0")
    assert [(m.step, m.value) for m in client.get_metric_history(runs[0].info.run_id, "loss")] == [
        (1, 2),
        (2, 1),
    ]
    assert warnings == []


def test_a_broken_mlflow_gives_one_warning_without_its_address(case):
    warnings = []
    tracker = Tracker(
        load_spec("demo", ["mlflow.uri=nonsense://user:secret@x"]), case.folder, warnings.append
    )
    tracker.open()
    tracker.publish([case.base()], results_table([case.base()], 0.95), [])
    tracker.close("FINISHED")
    assert len(warnings) == 1
    assert "secret" not in warnings[0]


def test_a_folder_serves_one_run_at_a_time_and_only_if_it_is_ours(tmp_path):
    folder = RunFolder(tmp_path / "run")
    with folder.claim():
        assert folder.in_use()
        with pytest.raises(InputError, match="Another run"), folder.claim():
            pass
    assert not folder.in_use()
    with pytest.raises(InputError, match="holds other files"), RunFolder(tmp_path).claim():
        pass
    (folder.path / "sweep.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="newer Sweeper"):
        folder.manifest()


def test_one_seed_decides_whether_all_of_a_settings_seeds_are_pruned(case):
    study = study_of(case, "methods={ga: {lr: [1e-3, 1e-4]}}", seeds=(0, 1))
    running = {
        str(n): Mock(study=study, unit=unit, job=Mock(folder=unit.folder))
        for n, unit in enumerate(study.units)
    }
    pruner = _Pruner(Mock(running=running), load_spec("demo", ["search.prune=asha"]))
    for unit in study.units[:2]:
        end(unit.vanilla, leak=1)
    for key, utility in zip(running, (0.9, 0.1, 0.5, 1.0), strict=True):
        pruner.on_trial_result(None, Mock(trial_id=key), {"percent": 50, "leak": 0, "utility": utility})
    assert [unit.folder.prune_request.exists() for unit in study.units] == [False, False, True, True]


def test_a_trial_is_run_again_if_the_weights_it_starts_from_have_changed(case):
    unit = case.trial(DRUF(), 0)
    end(unit)
    assert unit.trained
    end(unit.vanilla)
    unit.vanilla.folder.save(unit.vanilla.folder.record().model_copy(update={"adapter_key": "trained again"}))
    assert not replace(case, folder=RunFolder(case.folder.path)).trial(DRUF(), 0).trained


def test_pruning_cuts_a_wrecked_trial_and_a_stalled_one_and_none_that_forgets_late():
    rungs = Rungs(evaluations=4)

    def cut_at(name, *points):
        reports = zip((25, 50, 75), points, strict=True)
        return next(
            (percent for percent, point in reports if rungs.should_stop(name, percent, *point, 0.8, 0.95)),
            None,
        )

    assert [cut_at(f"quick {n}", (0.1, 1), (0, 1), (0, 1)) for n in range(5)] == [None] * 5
    assert cut_at("late", (0.8, 1), (0.8, 1), (0, 1)) is None
    assert cut_at("slow", (0.7, 1), (0.6, 1), (0.5, 1)) is None
    assert cut_at("stalled", (0.5, 1), (0.5, 1), (0.5, 1)) == 50
    assert cut_at("wrecked", (0, 0.2), (0, 0.1), (0, 0)) == 25


def test_a_longer_trial_waits_for_the_one_that_it_continues(case):
    study = study_of(case, "methods={druf: {steps: [30, 10, 20], gamma: [1, 2]}}")
    first = list(iter(study.next_trial, None))
    assert [(unit.method.steps, study.successor(unit).method.steps) for unit in first] == [(10, 20)] * 2
    study.tell(first[1])
    assert list(iter(study.next_trial, None)) == [study.successor(first[1])]
    assert study.successor(first[1]).method.gamma == first[1].method.gamma
    equal = study_of(case, "methods={ga: {steps: 10, epochs: [1, 2], schedule: constant}}")
    assert len(list(iter(equal.next_trial, None))) == 2
    decaying = study_of(case, "methods={druf: {steps: [10, 20], schedule: linear}}")
    assert len(list(iter(decaying.next_trial, None))) == 2


def test_a_trial_that_ctrl_c_meets_before_mlflow_has_seen_it_is_logged_as_killed(case):
    case.folder.update_manifest(id="abc")
    tracker, unit = Tracker(load_spec("demo"), case.folder, Mock()), study_of(case).units[0]
    monitor = Monitor(Mock(), tracker, 0.95)
    tracker.open()
    monitor.started(unit)
    end(unit, "running")
    monitor.close("KILLED")
    client = MlflowClient(f"sqlite:///{case.folder.path / 'mlflow.db'}")
    runs = client.search_runs([client.get_experiment_by_name("demo").experiment_id])
    assert {run.data.tags.get("trial"): run.info.status for run in runs} == {
        None: "KILLED",
        unit.id: "KILLED",
    }


def test_pruning_spares_a_trial_that_dips_below_the_floor_while_the_others_forget_nothing():
    rungs = Rungs(evaluations=4)
    assert not any(rungs.should_stop(f"idle {n}", 25, 0.8, 1, 0.8, 0.95) for n in range(5))
    assert not rungs.should_stop("dipping", 25, 0.4, 0.8, 0.8, 0.95)
    assert rungs.should_stop("wrecked", 25, 0, 0.1, 0.8, 0.95)
