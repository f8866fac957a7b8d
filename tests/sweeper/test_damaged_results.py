"""A damaged file of a run folder gives a message that says what to do, and doing that mends it."""

import io
import json

import pandas as pd
import pytest

import sweeper
from sweeper.store.folder import RunFolder
from sweeper.store.migrate import is_from_6ff83c2
from tests.sweeper.command import in_process
from tests.sweeper.folders import runs_on, started

ADVICE = "Run the sweep"
TABLES = ["results.parquet", "curves.parquet", "draws.parquet", "audit.parquet"]


def damages(file):
    whole = file.read_bytes()
    yield from (b"", whole[: len(whole) // 2], b"\0" * 100, b"[]", b"{}", b"null", b"[" * 5000)
    if file.suffix == ".parquet":
        yield whole[:20] + whole[-20:]
        yield pd.read_parquet(io.BytesIO(whole)).iloc[:, 1:].to_parquet()
    if file.suffix == ".json":
        yield json.dumps(dict.fromkeys(json.loads(whole), 3)).encode()


@pytest.mark.parametrize("name", ["results.json", *TABLES])
def test_every_reader_of_the_results_names_the_damaged_file(finished, name):
    file = finished / "runs/people" / name
    commands = [["status"], ["report"], ["audit"], ["answers", "best"], ["export", "best", "out"]]
    calls = [sweeper.answers, sweeper.audit, lambda folder: sweeper.export(folder, "best", "out")]
    if name == "results.parquet":
        calls += [sweeper.load_results, sweeper.front]
    for data in list(damages(file)):
        file.write_bytes(data)
        for command, *rest in commands:
            message = in_process(command, "runs/people", *rest, code=2).err
            assert name in message and ADVICE in message
        for call in calls:
            with pytest.raises(sweeper.InputError, match=f"{name}.*{ADVICE}"):
                call("runs/people")


@pytest.mark.parametrize("name", ["results.json", "draws.parquet"])
def test_a_file_of_another_sweep_is_refused(finished, name):
    (finished / "runs/people" / name).write_bytes((finished / "runs/cards" / name).read_bytes())
    assert name in in_process("status", "runs/people", code=2).err


def test_a_damaged_spec_stops_an_audit_and_leaves_the_answers_without_their_questions(finished):
    file = finished / "runs/people/spec-as-given.json"
    trial = sweeper.load_results("runs/people")["trial"].iloc[-1]
    shapeless = {"home": ".", "spec": dict.fromkeys(["name", "benchmark", "models"], 3)}
    for data in [*damages(file), json.dumps(shapeless).encode()]:
        file.write_bytes(data)
        assert ADVICE in in_process("audit", "runs/people", code=2).err
        assert ADVICE in in_process("answers", "runs/people", trial).err


@pytest.mark.parametrize("split", ["test", "validation"])
def test_damaged_answers_are_named(finished, split):
    trial = sweeper.load_results("runs/cards")["trial"].iloc[-1]
    for file in finished.glob(f"runs/cards/trials/{trial}/answers/{split}-*.jsonl"):
        for data in (b"", b"[1]\n", b'{"id": 1, "output": null}\n', file.read_bytes()[:-9]):
            file.write_bytes(data)
            assert ADVICE in in_process("answers", "runs/cards", trial, "--split", split, code=2).err


def test_a_damaged_mlflow_database_is_named(finished):
    file = finished / "runs/cards/mlflow.db"
    for data in list(damages(file)):
        file.write_bytes(data)
        assert ADVICE in in_process("ui", "runs/cards", code=2).err
        assert ADVICE in in_process("report", f"sqlite:///{file}", "--experiment", "cards", code=2).err


@pytest.mark.parametrize("entry", [{"trials": 3}, {"references": [None]}, {"state": None}, {"planned": "3"}])
def test_status_refuses_a_manifest_of_another_shape(finished, entry):
    file = finished / "runs/cards/sweep.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | entry))
    assert ADVICE in in_process("status", "runs/cards", code=2).err


def test_a_damaged_manifest_is_written_anew_and_keeps_the_sweeps_id(finished):
    folder = RunFolder.at("runs/cards")
    sweep = folder.manifest()["id"]
    (folder.path / ".gitignore").write_text("mine")
    for data in list(damages(folder.path / "sweep.json"))[:-1]:
        (folder.path / "sweep.json").write_bytes(data)
        assert ADVICE in in_process("status", "runs/cards", code=2).err
        with folder.claim():
            assert (folder.manifest()["id"], is_from_6ff83c2(folder.manifest())) == (sweep, True)
    assert (folder.path / ".gitignore").read_text() == "mine\n*\n"


@pytest.mark.slow
def test_running_again_mends_them_all_without_training(finished):
    folder = finished / "runs/people"
    trainings = started(folder)
    # A released audit's lost rows would take its attacks again, which test_damage.py covers.
    for name in {"results.json", "spec-as-given.json", "mlflow.db", *TABLES} - {"audit.parquet"}:
        (folder / name).write_bytes((folder / name).read_bytes()[:200])
    assert "mlflow.db is damaged" in in_process("run", "people.yaml").out
    assert started(folder) == trainings
    assert "finished" in in_process("status", folder).out
    assert len(runs_on(f"sqlite:///{folder}/mlflow.db", "people")) == 1 + len(sweeper.load_results(folder))
    assert json.loads((folder / "spec-as-given.json").read_bytes())["spec"]["name"] == "people"
