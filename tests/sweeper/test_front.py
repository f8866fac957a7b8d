"""The `front` search: its choice of runs on made-up scores, and a real sweep with its scaled rows."""

import json
import math
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from sweeper.outputs.results import results_table
from sweeper.runtime.scaled import ScaledModels
from sweeper.spec.loading import load_spec
from sweeper.store.folder import RunFolder
from sweeper.store.read_once import ReadOnce
from sweeper.store.trace import Trace
from sweeper.tuning.opening import open_study
from tests.sweeper.command import in_process, sets, sweeper
from tests.sweeper.folders import FEW_HELD_OUT, FEW_PROBES, ONE_ATTACK, results, runs_on, started
from tests.sweeper.test_studies import case, end  # noqa: F401
from trainables.attacks import Evidence, Hit, Result
from trainables.distributed.ranks import Ranks
from trainables.errors import InputError
from trainables.scaling.points import END, ScaleAndStop, Scores
from trainables.scaling.tracing import Tracing
from trainables.training.trial import Evaluation

RATES = [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3]
FRONT = [
    "search={algorithm: front}",
    f"methods={{ga-diff: {{lr: {RATES}, retain_weight: [0.5, 1, 2, 4, 8, 16], batch_size: [1, 4]}}}}",
]
HALF = ScaleAndStop(0.5, 1.0)


def hill(method):
    """Only the three highest rates forget, and utility peaks at one setting."""
    away = (
        abs(math.log(method.lr / 1e-3, 3))
        + abs(math.log2(method.retain_weight / 8))
        + (method.batch_size == 1)
    )
    return Scores(0.0, 0.95 - 0.08 * away) if method.lr >= 3e-4 else Scores(0.9, 1.0)


@pytest.fixture
def search(case):  # noqa: F811
    """A function that opens the study on one folder, and ends up to `most` of its trials with made-up scores."""

    def search(*overrides, seeds=(0,), score=hill, most=99, diverging=(), workers=1):
        spec = load_spec("demo", [*FRONT, *overrides])
        for seed in seeds:
            end(case.vanilla(seed), leak=0.9)
        study = open_study(spec, case, spec.spaces[0], list(seeds), case.folder.trial_records())
        handed, running = [], []
        while running or (study.remaining and len(handed) < most):
            while len(running) < workers and len(handed) < most and (unit := study.next_trial()):
                handed.append((unit, study.tracing(unit)))
                running.append(handed[-1])
            if not running:
                break
            unit, tracing = running.pop()  # the latest ends first
            scores = score(unit.method)
            unit.folder.clear()
            end(unit, "finished", *scores)
            if unit.seed in diverging:
                end(unit, "diverged")
            elif tracing.short:
                unit.folder.save(unit.folder.record().model_copy(update={"status": "pruned"}))
            else:
                end(replace(unit, id=HALF.key_in(unit.id)), "finished", *scores)
                Trace({END: scores, HALF: scores}, [HALF], tracing.aim).write(unit.folder)
            study.tell(unit)
        return study, handed

    return search


@pytest.fixture(autouse=True)
def no_basis(monkeypatch, request):
    if "search" in request.fixturenames:  # records written by hand name no Vanilla
        monkeypatch.setattr("sweeper.planning.units.Unit.basis", None)


def test_short_trials_rule_out_low_rates_and_the_runs_climb_to_the_best_setting(search):
    study, handed = search()
    shorts = [unit.method.lr for unit, tracing in handed if tracing.short]
    assert 1 <= len(shorts) <= 3 and max(rate for rate in shorts if rate < 3e-4) == 1e-4
    assert min(method.lr for method in study.settings) >= 1e-4
    assert (
        len(study.settings) <= 12
        and max(hill(method).utility for method in study.settings if method.lr > 1e-4) >= 0.87
    )
    assert len(study.units) == len(shorts) + 2 * len(study.settings)


def test_it_stops_once_the_front_rests_and_a_second_run_does_nothing(search):
    study, _ = search(score=lambda method: Scores(0.0, 0.9))
    assert len(study.settings) == 6
    again, handed = search()
    assert handed == [] and again.units == study.units


def test_runs_that_forget_nothing_do_not_end_the_search(search):
    study, _ = search("search.trials=8", score=lambda method: Scores(0.9, 1.0))
    assert len(study.settings) == 8


def test_it_resumes_to_the_same_runs(search, case):  # noqa: F811
    unbroken, _ = search()
    shutil.rmtree(case.folder.path / "trials")
    case.folder.read_once = ReadOnce()
    for _ in range(20):
        resumed, _ = search(most=1)
    assert resumed.units == unbroken.units


@pytest.mark.parametrize("workers", [2, 8])
def test_any_number_of_workers_makes_the_same_runs_and_traces_them_alike(search, case, workers):  # noqa: F811
    _, alone = search()
    shutil.rmtree(case.folder.path / "trials")
    case.folder.read_once = ReadOnce()
    assert search(workers=workers)[1] == alone and any(tracing.known for _, tracing in alone)


def test_other_seeds_repeat_the_places_of_the_first_and_pool_with_it(search):
    study, handed = search("search.trials=2", seeds=(0, 1))
    runs = [(unit.seed, tracing.places) for unit, tracing in handed if not tracing.short]
    assert runs == [(0, None), (1, (HALF,))] * 2
    halves = [unit for unit in study.units if unit.place == HALF]
    assert len({unit.id for unit in halves}) == 4 and len({unit.setting for unit in halves}) == 2


def test_a_scaled_setting_is_void_if_one_of_its_seeds_diverges(search, case):  # noqa: F811
    study, _ = search("search.trials=1", seeds=(0, 1), diverging=[1])
    table = results_table([case.vanilla(0), case.vanilla(1), *study.units], 0.1)
    assert list(table.loc[table["scale"] == 0.5, "status"]) == ["finished", "diverged"]
    assert not table["chosen"].any()


def test_another_floor_has_the_runs_traced_anew(search):
    search("search.trials=2")
    _, handed = search("search.trials=2", "select.utility_floor=0.5")
    assert [(tracing.min_utility, tracing.places) for _, tracing in handed] == [(0.5, None)] * 2


def test_a_failed_short_trial_is_tried_again(search):
    study, _ = search("search.trials=2")
    end(study.units[0], "failed")
    again, [(unit, tracing)] = search("search.trials=2")
    assert unit == study.units[0] and tracing.short and again.units == study.units


def test_a_lost_row_is_made_again_at_its_place(search, case):  # noqa: F811
    study, _ = search("search.trials=2")
    shutil.rmtree(study.units[-1].folder.adapter)
    case.folder.read_once = ReadOnce()
    _, [(unit, tracing)] = search("search.trials=2")
    assert unit == study.units[-2] and tracing.places == (HALF,)


@pytest.mark.parametrize(
    "space",
    [
        "{lr: {loguniform: [1e-5, 3e-3]}, batch_size: {randint: [1, 8]}, schedule: [linear, constant]}",
        "{lr: 1e-3}",
        "{lr: ['1e-4', '1e-3', '1e-2'], steps: [5, 10, 20, 40, 80]}",
        "{retain_weight: [1, 2, 4]}",
        "{lr: [1e-5, 1e-3], retain_batch_size: [null, 4], steps: [5, 10, 20, 40]}",
    ],
)
def test_any_kind_of_space_is_searched_and_found_again(space, search):
    study, _ = search(f"methods.ga-diff={space}")
    assert 1 <= len(study.settings) <= 12
    assert search(f"methods.ga-diff={space}")[1] == []


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("search.prune=asha", "would stop the runs"),
        ("search.scale_back=true", "needs algorithm ladder"),
        ("resources={workers: 2, zero_stage: 3}", "cannot be scaled under"),
    ],
)
def test_what_it_cannot_do_is_refused(override, message):
    with pytest.raises(InputError, match=message):
        load_spec("demo", [*FRONT, override])


def test_a_plan_lists_the_budget():
    out = in_process("plan", "demo", *(f"--set={each}" for each in FRONT)).out
    assert "12 at most" in " ".join(out.split())


@pytest.mark.parametrize(("exposed", "leak"), [(12, 7 / 12), (0, 0.1)])
def test_a_model_that_hides_from_the_probes_is_judged_by_who_comes_out(exposed, leak):
    job = Mock(tracing=Tracing(Scores(1, 1), 0.9, exposed=exposed), evaluations=1)
    hits = [Hit(str(person), "name", 1) for person in range(7)]
    job.folder.evidence.return_value = Evidence([Result(hits=hits)])
    models = ScaledModels(job, Ranks.current(), Mock(), Mock(done=1, total=1))
    models.note(Evaluation([], {}, leak=0.1, utility=0.9))
    assert models._score(END) == Scores(leak, 0.9)


@pytest.mark.slow
def test_a_scaled_model_is_a_full_row(copy, tmp_path):
    methods = "methods={ga: {steps: 40, lr: [1e-6, 1e-5, 2e-3]}}"
    command = ["run", "demo", "--out", copy, *sets(methods, ONE_ATTACK, FEW_HELD_OUT, FEW_PROBES)]
    sweeper(*command, "--set=search={algorithm: front, trials: 1, evaluations: 2}")
    table = results(copy)
    trials = table[table["method"] == "ga"]
    assert (trials["status"] == "pruned").any()
    rows = trials[trials["status"] == "finished"]
    assert rows[["leak", "utility", "val_leak", "exposed"]].notna().all().all()
    run = rows[(rows["scale"] == 1) & (rows["stop"] == 1)].iloc[0]
    scaled = rows[rows["scale"] < 1].sort_values("scale").iloc[0]
    assert run["lr"] == 2e-3 and scaled["utility"] > run["utility"] + 0.1
    assert scaled["steps_done"] == 40 * scaled["stop"]

    folder = RunFolder(copy)
    assert {each.data.params.get("scale") for each in runs_on(f"sqlite:///{copy}/mlflow.db", "demo")} >= {
        str(scaled["scale"])
    }
    ours, whole = (
        load_file(folder.trial(row["trial"]).adapter / "adapter_model.safetensors") for row in (scaled, run)
    )
    if scaled["stop"] == 1:
        for name in whole:
            torch.testing.assert_close(ours[name], whole[name] * (scaled["scale"] if "lora_B" in name else 1))

    before = started(copy)
    sweeper("audit", copy, scaled["trial"], "--set=audit={samples: 2, relearn_steps: 2, probes: 4}", code=1)
    assert started(copy) == before and results(copy).set_index("trial")["worst_case"][scaled["trial"]] > 0
    in_process("export", copy, scaled["trial"], tmp_path / "model", "--merge")
    assert f"| scale | {scaled['scale']} |" in (tmp_path / "model/README.md").read_text()
    assert json.loads((copy / "sweep.json").read_text())["planned"] == len(trials)

    # A damaged row is made again, and the others keep what attacks have found on them.
    findings = {
        file: file.stat().st_mtime_ns
        for file in copy.glob("trials/*/*/*.json")
        if "answers" not in file.parts
    }
    other = rows[~rows["trial"].isin([run["trial"], scaled["trial"]])].iloc[0]["trial"]
    shutil.rmtree(folder.trial(other).adapter)
    sweeper(*command, "--set=search={algorithm: front, trials: 1, evaluations: 2}")
    assert list(results(copy)["trial"]) == list(table["trial"]) and folder.trial(other).adapter.exists()
    attacked = [
        file for file in findings if other not in file.parts and file.name.startswith(("relearn", "round"))
    ]
    assert attacked and all(file.stat().st_mtime_ns == findings[file] for file in attacked)
