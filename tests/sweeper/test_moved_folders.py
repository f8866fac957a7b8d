"""A run folder that was moved or copied uses its new place alone."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import sweeper
from sweeper.spec.saved import find_home
from tests.sweeper.command import in_process


def state(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def addresses(database):
    query = "SELECT artifact_uri FROM runs UNION SELECT artifact_location FROM experiments WHERE name != 'Default'"
    with closing(sqlite3.connect(database)) as store:
        return [address for (address,) in store.execute(query)]


@pytest.mark.slow
def test_a_copy_of_a_released_folder_is_written_and_read_in_its_new_place(finished, tmp_path):
    from mlflow import MlflowClient

    old = finished / "runs/people"
    before = state(old)
    copy = shutil.copytree(old, tmp_path / "100% é" / "copy")
    assert "MLflow cannot" not in in_process("run", "people.yaml", "--out", copy).out
    assert state(old) == before
    client = MlflowClient(f"sqlite:///{copy}/mlflow.db")
    (parent,) = client.search_runs(["1"], "tags.sweep != ''")
    page = Path(client.download_artifacts(parent.info.run_id, "report.html", tmp_path))
    assert page.read_bytes() == (copy / "report.html").read_bytes()

    moved = copy.rename(tmp_path / "moved")
    in_process("report", f"sqlite:///{moved}/mlflow.db", "--experiment", "people", "--out", tmp_path / "out")
    assert (tmp_path / "out/report.html").exists()
    assert not copy.exists()


@pytest.mark.parametrize("writable", [True, False])
def test_ui_serves_the_artifacts_of_the_new_place(finished, tmp_path, monkeypatch, writable):
    moved = (finished / "runs/cards").rename(tmp_path / "new place")
    commands = []
    monkeypatch.setattr(os, "execve", lambda _, command, __: commands.append(command))
    monkeypatch.setattr(os, "access", lambda *_: writable)  # root may write anywhere
    in_process("ui", moved)
    (command,) = commands
    database = Path(command[command.index("--backend-store-uri") + 1].removeprefix("sqlite:///"))
    assert (database.parent == moved) == writable
    assert {address.partition("/mlflow-artifacts")[0] for address in addresses(database)} == {moved.as_uri()}


def test_a_copied_project_reads_its_own_data(finished, tmp_path, monkeypatch):
    copy = shutil.copytree(finished, tmp_path / "copy")
    (finished / "people/dataset/person_1/bench_VQA.json").write_text("spoilt")
    monkeypatch.chdir(tmp_path)
    trial = sweeper.load_results(copy / "runs/people")["trial"].iloc[-1]
    assert sweeper.answers(copy / "runs/people", trial)["question"].notna().all()


def test_export_finds_the_model_that_moved_with_its_run_folder(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = finished.rename(tmp_path / "moved") / "runs/people"
    trial = sweeper.load_results(folder)["trial"].iloc[-1]
    in_process("export", folder, trial, "out", "--no-probe")
    assert str(tmp_path / "moved/model") in (tmp_path / "out/adapter_config.json").read_text()


def test_paths_start_where_the_specs_files_are(tmp_path):
    document = {"benchmark": {"data": [{"path": "../cards"}]}, "models": ["x" * 5000]}
    for name in ("old/specs", "old/cards", "new/specs", "new/cards", "alone/specs"):
        (tmp_path / name).mkdir(parents=True)

    def home_of(folder):
        return find_home(document, tmp_path / "old/specs", tmp_path / folder, str(tmp_path / "old/out/a"))

    assert home_of("new/out/b") == tmp_path / "new/specs"
    assert home_of("old/out/b") == home_of("alone/out/a") == home_of("b") == tmp_path / "old/specs"
