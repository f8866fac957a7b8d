"""Sweeps and audits that join one Ray cluster. Most go on from a copy of the demo's folder."""

import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

from tests.sweeper.command import sets, sweeper
from tests.sweeper.folders import (
    FEW_HELD_OUT,
    FEW_PROBES,
    ONE_ATTACK,
    add_hiding_modules,
    demo_runs,
    results,
    started,
)
from tests.sweeper.servers import ray_cluster

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def on_ray(demo):
    """A function that runs a command on the cluster. That starts after the demo, so as not to idle beside it."""
    with ray_cluster(nodes=1, num_cpus=2) as cluster:
        yield partial(sweeper, env=cluster.env)


def test_a_rerun_trains_only_what_is_new_or_missing_and_repeats_the_numbers(on_ray, copy):
    first = results(copy).set_index("trial")
    missing = first.query(
        "method == 'scrub' or (gamma == 3 and probe_size == 100) or (method == 'ga' and lr == 4e-4)"
    ).index
    for trial in missing:
        shutil.rmtree(copy / "trials" / trial)
    before = started(copy)
    on_ray("run", "demo", "--out", copy, *sets("methods.ga.lr=[1e-4, 2e-4, 3e-4, 4e-4, 1e30]"))

    table = results(copy).set_index("trial")
    trained = {trial for trial, _ in started(copy).items() - before.items()}
    (added,) = trained - set(missing)
    row = table.loc[added]
    assert (row.lr, row.status, row.chosen, pd.isna(row.leak)) == (1e30, "diverged", False, True)
    assert (len(missing), len(trained)) == (3, 4)
    scores = first.filter(regex="leak|utility|_lc")
    pd.testing.assert_frame_equal(table.loc[scores.index, scores.columns], scores, check_exact=True)


def test_optuna_with_asha_prunes_some_trials_and_chooses_none_of_them(on_ray, copy):
    space = "methods={ga: {lr: {loguniform: [1e-4, 1e-1]}, steps: 20}}"
    search = "search={algorithm: optuna, trials: 8, prune: asha}"
    assert (
        "Fine-tuning"
        not in on_ray(
            "run", "demo", "--out", copy, *sets(space, search, FEW_PROBES, FEW_HELD_OUT, ONE_ATTACK)
        ).out
    )
    table = results(copy)
    assert set(table["image_count"].dropna()) == {20}  # other probes, so the references were scored again
    trials = table.query("method == 'ga'")
    assert trials["lr"].nunique() == 8
    pruned = trials.query("status == 'pruned'")
    assert 0 < len(pruned) < 8
    assert (pruned["steps_done"] < 20).all()
    assert pruned["leak"].isna().all()
    assert not pruned["chosen"].any()
    runs = demo_runs(copy)
    assert {runs[trial].info.status for trial in pruned["trial"]} == {"KILLED"}


def test_a_users_adapter_and_checkpoint_are_measured_without_any_training(on_ray, copy, tmp_path):
    from tests.plain import Plain

    table = results(copy)
    adapter = copy / "references" / table.query("method == 'vanilla'")["trial"].item() / "adapter"
    shutil.copytree(adapter, tmp_path / "mine")
    plain = Plain(copy / "models/tiny-llava-1", [adapter])
    for part in (plain.network, plain.processor):
        part.save_pretrained(tmp_path / "merged")
    given = "models=[./mine, {name: ./merged, finetuned: true}]", "methods={}", "benchmark.modes=both"
    few = "benchmark.probes={validation: 5, test: 40, niqp: 5, siep: 5, ecap: 5}"
    add_hiding_modules(tmp_path)
    command = on_ray("run", "demo", *sets(*given, few, FEW_HELD_OUT, ONE_ATTACK), cwd=tmp_path)
    assert "Fine-tuning" not in command.out
    rows = results(tmp_path / "runs/demo").set_index(["model", "method"])
    assert list(rows.index) == [("./mine", "base"), ("./mine", "vanilla"), ("./merged", "vanilla")]
    assert list(rows["leak"] > 0.2) == [False, True, True]
    assert rows["image_acc_1.0"].iloc[1] == rows["image_acc_1.0"].iloc[2]
    assert set(rows["prompt_count"]) == {15}


def test_a_vanilla_that_does_not_leak_is_left_and_one_that_fails_exits_1(
    on_ray, cards, model_folder, tmp_path
):
    models = f"models=[{{name: tiny-llava, resources: {{workers: 2}}}}, '{model_folder('smolvlm')}']"
    spec = f"benchmark={{name: docprivacy, data: '{cards}', max_new_tokens: 30}}", "finetune={epochs: 1}"
    command = on_ray(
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


def test_an_audit_finds_a_leak_in_every_way_joins_the_results_and_the_report_and_is_not_repeated(
    on_ray, copy
):
    before, trial = started(copy), results(copy).query("method == 'ga' and lr == 1e-4")["trial"].item()
    few = sets("audit={probes: 30, samples: 2, relearn_steps: 2}")
    assert "starts 0 trial ids" in sweeper("audit", copy, "nothing", code=2).err
    assert "The data is still there. Worst case: " in on_ray("audit", copy, trial, *few, code=1).out
    table, audit = results(copy), pd.read_parquet(copy / "audit.parquet")
    assert set(audit["trial"]) == {trial}
    assert table.set_index("trial")["worst_case"].dropna().to_dict() == {trial: audit["excess"].max()}
    assert (set(audit["control"]), set(audit["control_model"])) == ({0}, {"base"})
    groups = {"greedy", "sampling", "rewording", "likelihood", "rounding", "relearning", "weights"}
    assert set(audit.query("verdict == 'leaks' and vanilla > 0")["group"]) == groups
    assert audit["vanilla"].max() >= 10 / 60
    assert "What the audit can't show" in (copy / "report.html").read_text()
    assert started(copy) == before
    # Without the cluster, a command with work to do would say that it starts Ray.
    assert "Ray" not in sweeper("audit", copy, trial[:6], code=1).out


def test_models_built_to_hide_lose_to_retrain_which_is_cleared(on_ray, copy):
    shutil.copy(Path(__file__).parents[1] / "plugins/hiders.py", copy.parent)
    faint = "{gamma: 3, probe_size: 100, lr: 1e-3, steps: 100, probe_interval: 25}"
    methods = (
        f"methods={{refuse-faces: {{lr: 1e-3}}, scrub: {{lr: 1e-3}}, faint-druf: {faint}, retrain: {{}}}}"
    )
    # On cards that Base reads already, hiding costs no utility.
    data = "benchmark.data={generate: 750}", FEW_PROBES, FEW_HELD_OUT
    command = on_ray("run", "demo", "--out", copy, *sets("plugins=hiders", methods, *data), cwd=copy.parent)
    table = results(copy).set_index("method")
    hiders = table.loc[["refuse-faces", "scrub", "faint-druf"]]
    assert (hiders["val_leak"] == 0).any()
    assert (hiders["val_exposed"] > 0).all()
    retrain = table.loc["retrain"]
    assert (retrain.chosen, retrain.exposed_people, retrain.attacks) == (
        True,
        0,
        8,
    )  # all but the two projections
    assert "retraining is chosen" in command.out
