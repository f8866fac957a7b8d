"""Faults and deployment files that need no cluster."""

import errno
import json
import resource
import zipfile
from dataclasses import replace
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
import torch
import yaml

from sweeper.outputs import tracking
from sweeper.planning.units import Case, UsersVanilla
from sweeper.runtime import job as jobs
from sweeper.runtime.cluster import nodes
from sweeper.runtime.cluster.placement import Node, place
from sweeper.runtime.dispatch import Dispatch
from sweeper.runtime.request import Setup
from sweeper.spec.loading import load_spec
from sweeper.spec.schema import Resources
from sweeper.store import storage
from sweeper.store.checkpoints import Snapshot
from sweeper.store.folder import RunFolder
from sweeper.store.trial_folder import Record
from tests.sweeper.command import in_process
from tests.sweeper.folders import runs_on
from tests.sweeper.servers import ROOT, free_port, mlflow_server
from tests.trainables.training import short
from trainables.disk import DiskFullError
from trainables.errors import InputError
from trainables.methods.finetune import Finetune
from trainables.models.memory import BatchTooLargeError
from trainables.models.source import Source
from trainables.training.trial import TrialRunner


@pytest.fixture
def run(people_task, load_model, tmp_path, monkeypatch):
    """Runs a trial's job in this process, which stands in for the worker, and gives the trial."""
    folder, runner = RunFolder(tmp_path / "run"), TrialRunner(load_model(), people_task)
    folder.update_manifest(id="1")
    case = Case("people", people_task, Source("m", "v"), Finetune(), folder, given=UsersVanilla("m"))
    placement = place(Resources(checkpoint_interval=0), [Node(1, 0)])
    monkeypatch.setattr("sweeper.runtime.training.runner_for", lambda setup, training: runner)
    monkeypatch.setattr(
        Dispatch, "setup", lambda _, case: Setup("", case.source, None, folder, (), placement)
    )

    def run(fault=None, successor=None, **changes):
        def report(values):
            if fault:
                raise fault

        unit = replace(case).trial(short("ga", **{"steps": 4} | changes), seed=0)
        longer = successor and case.trial(short("ga", **changes | successor), seed=0)
        jobs.run_job(Dispatch({}, True, 0).job(unit, evaluations=2, successor=longer), report)
        return unit

    return run


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), "out of memory. Lower"),
        (ValueError("Ann Lee"), "ValueError"),
    ],
)
def test_a_fault_marks_its_trial_which_later_goes_on_from_its_checkpoint(run, fault, reason):
    unit = run(fault)
    assert (unit.folder.record().reason[: len(reason)], unit.trained) == (reason, False)
    assert run(lr=0.5).trained
    assert (run().folder.record().resumed_at, unit.folder.checkpoints.exists()) == ([1], False)


def test_a_full_disk_ends_the_command_and_its_trial_has_not_failed(run, tmp_path):
    with pytest.raises(DiskFullError, match=r"full at .*run"):
        run(OSError(errno.ENOSPC, "No space left on device"))
    assert [record.status for record in RunFolder(tmp_path / "run").trial_records().values()] == ["running"]
    assert run().folder.record().resumed_at == [1]


def test_a_longer_trial_goes_on_from_a_shorter_ones_end_to_the_weights_of_a_run_of_its_own(run):
    alone = run(schedule="constant", steps=7).folder
    expected = alone.record()
    storage.remove(alone.path)
    run(schedule="constant", successor={"steps": 7})
    record = run(schedule="constant", steps=7).folder.record()
    assert (record.shared_steps, expected.shared_steps, record.resumed_at) == (4, 0, [])
    assert (record.adapter_key, record.params) == (expected.adapter_key, expected.params)
    assert [point["loss"] for point in record.curves] == [point["loss"] for point in expected.curves]


def test_a_torn_checkpoint_adapter_or_answer_file_is_never_used(run):
    def tear(file):
        file.write_bytes(file.read_bytes()[:-20])

    tear(run(ValueError()).folder.checkpoint)
    unit = run()
    assert (unit.folder.record().resumed_at, unit.folder.finished()) == ([], True)
    tear(unit.folder.adapter / "adapter_model.safetensors")
    for file in (unit.folder.path / "answers").iterdir():
        tear(file)
    assert (unit.folder.finished(), unit.metrics("validation"), unit.outputs("validation")) == (
        False,
        None,
        None,
    )


def test_a_checkpoint_of_another_layout_or_of_the_earlier_release_is_dropped(run):
    slot = run(ValueError()).folder
    snapshot = Snapshot.read(slot.checkpoint)
    replace(snapshot, layout=(2, *snapshot.layout[1:])).write(slot.checkpoint)
    snapshot.write(slot.path / "checkpoint")
    assert (run().folder.record().resumed_at, slot.finished()) == ([], True)
    assert storage.names(slot.path) == ["adapter", "answers", "record.json"]


def test_a_batch_that_stays_too_large_is_halved_down_to_one_row_and_then_fails(run, monkeypatch):
    limits = []

    def too_large(_, method, seed, adapters, references, evaluations, strategy, resume, left_out):
        limits.append(strategy.max_micro_batch_size)
        raise BatchTooLargeError(max(2, strategy.max_micro_batch_size or 5))

    monkeypatch.setattr(TrialRunner, "run", too_large)
    assert run().folder.record().reason.startswith("out of memory")
    assert limits == [None, 3, 2, 1]


def test_a_write_that_fills_the_disk_leaves_the_earlier_file(tmp_path):
    storage.write(tmp_path / "record.json", "whole")
    with pytest.raises(OSError, match="No space"), storage.atomic_path(tmp_path / "record.json") as draft:
        draft.write_text("to")
        Path("/dev/full").write_text("rn")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("record.json", "whole")]


def test_a_record_whose_write_stops_halfway_leaves_the_earlier_record(tmp_path):
    trial = RunFolder(tmp_path).trial("a")
    earlier = Record(method="ga", params={}, seed=0, started=0)
    trial.save(earlier)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (100, limits[1])
    )  # the system takes 100 bytes, and then refuses
    try:
        with pytest.raises(OSError, match="File too large"):
            trial.save(earlier.model_copy(update={"done": 1}))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (trial.record(), storage.names(trial.path)) == (earlier, ["record.json"])


def test_a_node_names_what_it_cannot_see(tmp_path):
    folder = RunFolder(tmp_path)
    folder.update_manifest(run="now")
    assert nodes._missing_here(folder, "now", [tmp_path], ["json"]) == []
    lacking = nodes._missing_here(folder, "a later run", [tmp_path / "cards"], ["no_such.module"])
    assert lacking == [f"the run folder {tmp_path}", str(tmp_path / "cards"), "the plugin no_such.module"]


@pytest.mark.parametrize(
    "place", [["--out", "s3://key:s3cret@b/run"], ["--set", "benchmark.data=s3://key:s3c/ret@b"]]
)
def test_credentials_in_an_address_are_refused_and_not_repeated(place, tmp_path):
    error = in_process("run", "demo", *place, cwd=tmp_path, code=2).err
    assert ("credentials" in error, "s3c" in error) == (True, False)


def test_resources_can_differ_by_model():
    spec = load_spec(
        "demo", ["models=[tiny-llava, {name: a/b, resources: {workers: 4}}]", "resources.zero_stage=3"]
    )
    assert [(each.workers, each.zero_stage) for each in map(spec.resources_for, spec.models)] == [
        (1, 3),
        (4, 3),
    ]
    with pytest.raises(InputError, match=r"models\.0\.resources\.worker: unknown key"):
        load_spec("demo", ["models=[{name: a/b, resources: {worker: 4}}]"])


@pytest.mark.slow
def test_mlflow_catches_up_once_its_server_is_back(run, tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "_RETRY_AFTER_S", 0)
    port, warnings, units = free_port(), [], [run(lr=lr) for lr in (0.1, 0.2, 0.3)]
    spec = load_spec("demo", [f"mlflow.uri=http://127.0.0.1:{port}"])
    tracker = tracking.Tracker(spec, units[0].case.folder, warnings.append)
    tracker.open()
    tracker.follow(units[0])
    with mlflow_server(tmp_path, port):
        tracker.follow(units[1])
    tracker.follow(units[2])
    assert len(warnings) == 2
    with mlflow_server(tmp_path, port) as server:
        tracker.follow(units[1])
        tracker.close("FINISHED")
        runs = runs_on(server, "demo")
    assert sorted((run.data.params.get("lr", ""), run.info.status) for run in runs) == [
        (lr, "FINISHED") for lr in ("", "0.1", "0.2", "0.3")
    ]


def test_the_cluster_file_fits_rays_schema_and_both_examples_keep_authentication_on():
    schema = json.loads((resources.files("ray") / "autoscaler/ray-schema.json").read_text())
    cluster = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    jsonschema.validate(cluster, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(cluster | {"max_worker": 1}, schema)
    assert "RAY_AUTH_MODE=token" in " ".join(cluster["setup_commands"])
    job = yaml.safe_load((ROOT / "deploy/rayjob.yaml").read_text())
    assert job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}


def test_a_jobs_upload_leaves_out_venvs_data_and_runs(tmp_path):
    from ray._private.runtime_env.packaging import create_package

    job = tmp_path / "job"
    storage.write(job / ".rayignore", (ROOT / ".rayignore").read_text())
    with RunFolder(job / "elsewhere").claim():
        for name in (
            "spec.yaml",
            ".venv/lib.py",
            "runs/a/results.csv",
            "data/metadata.csv",
            "elsewhere/trials/a.jsonl",
        ):
            storage.write(job / name, "x")
    create_package(str(job), tmp_path / "upload.zip", include_gitignore=True)
    with zipfile.ZipFile(tmp_path / "upload.zip") as upload:
        assert {entry.filename for entry in upload.infolist() if not entry.is_dir()} == {
            ".rayignore",
            "spec.yaml",
        }
