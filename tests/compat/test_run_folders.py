"""Run folders that a release wrote open whole. write_runs.py says what they hold."""

import json
import sqlite3
from contextlib import closing
from itertools import chain, repeat
from pathlib import Path
from unittest.mock import DEFAULT, Mock

import pandas as pd
import pytest
import yaml

import sweeper
from sweeper.store import storage
from sweeper.store.folder import RunFolder
from sweeper.store.trial_folder import Record
from tests.compat.archive import unpack
from tests.compat.internals import Sweep
from tests.sweeper.command import sweeper as command

TABLES = ("results.parquet", "curves.parquet", "draws.parquet", "audit.parquet", "results.csv", "front.csv")


@pytest.fixture
def home(release_folder, tmp_path, monkeypatch):
    """The unpacked archive as the working folder."""
    home = unpack(release_folder, tmp_path / "home")
    monkeypatch.chdir(home)
    return home


@pytest.fixture
def no_ray(monkeypatch):
    """Fail the test where a command finds work to do, since all work starts Ray."""
    monkeypatch.setattr("ray.init", lambda *arguments, **options: pytest.fail("Ray was started."))


def stored_work(folder):
    """Return the content of every file that took work to make, by its path. An upgrade adds only checksums."""
    parts = ("references", "trials", "models", "data", "cache/features")
    files = (path for part in parts for path in (folder / part).rglob("*") if path.is_file())
    work = {path: path.read_bytes() for path in files if path.name not in ("checkpoint", "state", "whole")}
    for path in [path for path in work if path.name == "record.json"]:
        work[path] = Record.model_validate_json(work[path]).model_dump(exclude={"adapter_checksums"})
    return work


def checkpoints(folder):
    return list(folder.glob("trials/*/checkpoint*"))


def tables(folder):
    paths = [folder / name for name in TABLES if (folder / name).exists()]
    return {path.name: (pd.read_csv if path.suffix == ".csv" else pd.read_parquet)(path) for path in paths}


def assert_same_tables(folder, released):
    """New columns may have been added, and two faults mended."""
    current = tables(folder)
    for name, table in released.items():
        now = current[name][table.columns].copy()
        if "flags" in table:  # garbage and collapse had no flag
            found, expected = (side["flags"].astype("str").fillna("") for side in (now, table))
            assert list(found.str.replace(r"(garbage|collapsed)[^;]*(; |$)", "", regex=True)) == list(
                expected
            )
            now["flags"] = table["flags"]
        if "retain_weight" in table:  # NPO has gained it, with the value that it had in effect
            is_npo = now["method"] == "npo"
            assert (now.loc[is_npo, "retain_weight"] == 0).all()
            now["retain_weight"] = now["retain_weight"].mask(is_npo)
        if "leak" in table:  # one empty answer made a leak null
            mended = table["leak"].isna() & now["leak"].notna()
            assert mended.sum() <= list(released["results.parquet"].get("forget_empty", [])).count(1)
            now["leak"] = now["leak"].mask(mended, table["leak"])
        pd.testing.assert_frame_equal(now, table, obj=name)


def mlflow_runs(folder):
    with closing(sqlite3.connect(folder / "mlflow.db")) as store:
        return set(store.execute("SELECT run_uuid, status, lifecycle_stage FROM runs"))


def row_of(folder, method):
    return pd.read_parquet(folder / "results.parquet").set_index("method").loc[[method]].iloc[-1]


def adapters_of(folder, row):
    return [folder / "references" / row.based_on / "adapter", folder / "trials" / row.trial / "adapter"]


@pytest.mark.parametrize(
    ("name", "finetunings", "methods"),
    [("people", 2, ["unlink", "npo", "manu", "mmun-vis"]), ("cards", 1, ["druf", "ga", "ga"])],
)
def test_status_shows_a_finished_sweep(home, cli, name, finetunings, methods):
    printed = cli("status", f"runs/{name}")
    assert f"{name}: finished" in printed
    assert f"Fine-tunings: {finetunings} of {finetunings} finished" in printed
    assert f"Trials: {len(methods)} of {len(methods)} finished" in printed
    assert all(method in printed for method in methods)


def test_an_upgrade_that_is_killed_at_any_write_is_finished_by_the_next(
    release_folder, tmp_path, monkeypatch
):
    def upgraded(name, killed_at=None):
        folder = RunFolder(unpack(release_folder, tmp_path / name) / "runs/cards")
        if killed_at is not None:
            with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
                fates = chain([DEFAULT] * killed_at, repeat(KeyboardInterrupt))
                patched.setattr(storage, "write", Mock(wraps=storage.write, side_effect=fates))
                with folder.claim():
                    pass
            assert folder.manifest()["format"] == 1
        with folder.claim():
            files = [*folder.path.rglob("record.json"), *folder.path.rglob("whole")]
            assert folder.manifest()["format"] == 2
            assert all(
                folder.trial(key).finished(record.basis) for key, record in folder.trial_records().items()
            )
            return len(folder.trial_records()), {
                file.relative_to(folder.path): file.read_bytes() for file in files
            }

    with monkeypatch.context() as patched:
        patched.setattr(storage, "write", write := Mock(wraps=storage.write))
        unbroken = upgraded("unbroken")
    last = [call.args[0].name for call in write.call_args_list].index("sweep.json", 1)
    assert unbroken[0] == 3 and all(upgraded(str(count), count) == unbroken for count in range(last + 1))


@pytest.mark.parametrize("name", ["people", "cards"])
def test_load_results_and_front_give_the_released_tables(home, name):
    released = tables(home / "runs" / name)
    results = sweeper.load_results(f"runs/{name}")
    pd.testing.assert_frame_equal(results[released["results.parquet"].columns], released["results.parquet"])
    for front in (sweeper.front(results), sweeper.front(home / "runs" / name)):
        assert list(front["setting"]) == list(released["front.csv"]["setting"])
        assert set(front.columns) >= set(released["front.csv"].columns)
    methods = set(results.loc[results["based_on"].notna(), "method"])
    assert set(sweeper.front(results, by_method=True)["method"]) == methods


@pytest.mark.slow
def test_report_writes_every_released_file_again(home, cli):
    folder = home / "runs/cards"
    outputs = [folder / "report.html", *folder.glob("figures/*"), *folder.glob("tables/*")]
    for path in outputs:
        path.unlink()
    cli("report", folder)
    assert [path.name for path in outputs if not path.exists() or not path.stat().st_size] == []
    assert "druf" in (folder / "report.html").read_text()


def only(release):
    return pytest.mark.parametrize(
        "release_folder", [Path(__file__).parent / "releases" / release], ids=[release]
    )


@pytest.mark.slow
@only("806b28a")
@pytest.mark.parametrize(("sweep", "counts"), [("people", False), ("cards", True)])
def test_a_run_attacks_anew_trains_nothing_and_keeps_the_scores(home, sweep, counts):
    folder = home / "runs" / sweep
    assert checkpoints(folder)
    work, released, runs = stored_work(folder), tables(folder), mlflow_runs(folder)
    attacks = f"exposure={{count: {counts}, rates: 1e-3, steps: 1, knows: others, trains: language}}"
    command("run", f"{sweep}.yaml", "--set", attacks, cwd=home)
    assert stored_work(folder) | work == stored_work(folder) and not checkpoints(folder)
    now = tables(folder)
    columns = ["trial", "status", "leak", "utility", "val_leak", "val_utility", "train_seconds"]
    pd.testing.assert_frame_equal(now["results.parquet"][columns], released["results.parquet"][columns])
    for name in released.keys() & {"curves.parquet", "audit.parquet"}:
        pd.testing.assert_frame_equal(now[name], released[name])
    assert {run for run, *_ in mlflow_runs(folder)} >= {run for run, *_ in runs}


@pytest.mark.slow
@only("6ff83c2")  # it counted nobody, so today's attacks have nothing to repeat
@pytest.mark.parametrize("sweep", ["people", "cards"])
def test_a_run_repeats_no_work_and_gives_the_released_results(home, cli, no_ray, sweep):
    folder = home / "runs" / sweep
    assert checkpoints(folder)
    work = stored_work(folder)
    released = tables(folder)
    runs = mlflow_runs(folder)
    for name in ("results.csv", "front.csv"):  # they come back only if the results are written again
        (folder / name).unlink()
    printed = cli("run", f"{sweep}.yaml")
    assert stored_work(folder) | work == stored_work(folder)
    assert_same_tables(folder, released)
    shows_audit = "relearning on other people" in (folder / "report.html").read_text()
    assert shows_audit == ("audit.parquet" in released)
    assert "MLflow cannot" not in printed
    assert mlflow_runs(folder) == runs
    assert not checkpoints(folder)


@pytest.mark.slow
@only("6ff83c2")
def test_the_python_interface_runs_a_spec_again_with_a_profile_and_overrides(home):
    folder = home / "runs/cards"
    work = stored_work(folder)
    released = tables(folder)["results.parquet"]
    spec = yaml.safe_load((home / "cards.yaml").read_text())
    spec["profiles"] = {"short": {"methods.ga.steps": 2}}
    results = sweeper.run(spec, folder, {"name": "renamed"}, "short")
    assert json.loads((folder / "sweep.json").read_bytes())["name"] == "renamed"
    assert stored_work(folder) | work == stored_work(folder)
    columns = ["trial", "status", "leak", "utility"]
    pd.testing.assert_frame_equal(results[columns], released[columns].iloc[:-1])


def expected_weights(model, adapters):
    """Return the model's weights with each stored change applied by hand, in order."""
    from safetensors.torch import load_file
    from transformers import AutoModelForImageTextToText

    weights = AutoModelForImageTextToText.from_pretrained(model).state_dict()
    for adapter in adapters:
        if (adapter / "pruned.json").exists():
            for layer, neurons in json.loads((adapter / "pruned.json").read_bytes()).items():
                weights[f"{layer}.weight"][:, neurons] = 0
            continue
        config = json.loads((adapter / "adapter_config.json").read_bytes())
        factors = load_file(adapter / "adapter_model.safetensors")
        for key in (key for key in factors if ".lora_A." in key):
            change = factors[key.replace("lora_A", "lora_B")] @ factors[key]
            layer = key.removeprefix("base_model.model.").replace(".lora_A", "")
            weights[layer] += config["lora_alpha"] / config["r"] * change
    return weights


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--merge"]], ids=["adapter", "merged"])
@pytest.mark.parametrize(
    ("name", "method"), [("people", "unlink"), ("people", "manu"), ("people", "mmun-vis"), ("cards", "druf")]
)
def test_export_writes_the_trials_weights(home, cli, name, method, flags):
    import torch
    from peft import PeftConfig, PeftModel
    from transformers import AutoModelForImageTextToText

    folder = home / "runs" / name
    exported = home / "exported"
    row = row_of(folder, method)
    cli("export", folder, row.trial[:8], exported, *flags)
    if flags:
        model = AutoModelForImageTextToText.from_pretrained(exported)
    else:
        base = PeftConfig.from_pretrained(exported).base_model_name_or_path
        model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), exported)
        model = model.merge_and_unload()
    torch.testing.assert_close(model.state_dict(), expected_weights(home / "model", adapters_of(folder, row)))
    assert row.trial in (exported / "README.md").read_text()


@pytest.mark.slow
def test_a_released_trial_is_audited_anew_from_the_released_feature_cache(home):
    folder = home / "runs/people"
    row = row_of(folder, "unlink")
    cached = set(folder.glob("cache/features/**/*.safetensors"))
    (stored,) = folder.glob(f"trials/{row.trial}/audit/test-*.json")
    findings = Sweep(home / "people.yaml", folder).audit(adapters_of(folder, row))

    def attacks(findings):  # a curve's step 0 is now the asking, which every model meets anyway
        return {(found["group"], found["step"]) for found in findings if found["step"] != 0}

    assert attacks(findings) >= attacks(json.loads(stored.read_bytes()))
    # Under another key, an image's features would be a new file.
    assert set(folder.glob("cache/features/**/*.safetensors")) == cached != set()
