"""A full disk gets one plain line, in whichever form it is reported. /dev/full gives the libraries' real errors."""

import errno
import os
import pickle
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from safetensors import SafetensorError

import sweeper
from sweeper.runtime.failures import to_job_error
from sweeper.runtime.pool import Outcome
from sweeper.store.log import open_log
from tests.sweeper.command import in_process
from trainables.disk import DiskFullError, full_disk
from trainables.errors import InputError

FULL = Path("/dev/full")
pytestmark = pytest.mark.skipif(not FULL.exists(), reason="It needs /dev/full.")


def python_fails(*arguments, **options):
    FULL.write_bytes(b"x")


def parquet_fails(*arguments, **options):
    with FULL.open("wb", buffering=0) as file:
        pd.DataFrame({"a": [1]}).to_parquet(file)


def sqlite_fails(*arguments, **options):
    with closing(sqlite3.connect(":memory:")) as store:
        store.executescript("PRAGMA max_page_count = 1; CREATE TABLE runs (id)")


def safetensors_fails(*arguments, **options):  # it writes beside the file that it is given
    raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")


def quota_ends(*arguments, **options):
    raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))


def hub_fails(*arguments, **options):
    try:
        python_fails()
    except OSError:
        raise InputError("The model cannot be fetched. Check the network.") from None


def is_plain(message, place):
    return message.splitlines() == [f"Error: {DiskFullError(place)}"]


@pytest.mark.parametrize(
    "fault", [python_fails, parquet_fails, sqlite_fails, safetensors_fails, quota_ends, hub_fails]
)
def test_an_export_names_the_place_and_leaves_nothing(finished, monkeypatch, fault):
    monkeypatch.setattr("trainables.models.export.merged.save_file", fault)
    ended = in_process("export", "runs/people", "best", "to/model", "--merge", code=1)
    assert is_plain(ended.err, finished / "to")
    with pytest.raises(OSError, match="the same command goes on") as raised:
        sweeper.export("runs/people", "best", "to/model", merge=True)
    assert raised.value.errno == errno.ENOSPC
    assert not list((finished / "to").iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stopped_export_says_so_and_leaves_nothing(finished, monkeypatch, number):
    monkeypatch.setattr(
        "trainables.models.export.merged.save_file", lambda *_, **__: signal.raise_signal(number)
    )
    before = signal.signal(number, signal.default_int_handler if number == signal.SIGINT else lambda *_: None)
    try:
        ended = in_process("export", "runs/people", "best", "to/model", "--merge", code=130)
    finally:
        signal.signal(number, before)
    assert "Stopped" in ended.out and not list((finished / "to").iterdir())


def test_a_run_ends_when_its_own_mlflow_store_is_full(finished, monkeypatch):
    monkeypatch.setattr("mlflow.MlflowClient.update_run", sqlite_fails)
    ended = in_process("run", "people.yaml", code=1)
    assert is_plain(ended.err, finished / "runs/people") and "MLflow" not in ended.out


def test_an_mlflow_store_that_a_full_disk_cut_short_is_not_kept(finished, monkeypatch):
    database = finished / "runs/people/mlflow.db"
    database.unlink()
    monkeypatch.setattr("alembic.command.upgrade", sqlite_fails)
    assert is_plain(in_process("run", "people.yaml", code=1).err, database.parent)
    assert not list(database.parent.glob("*mlflow.db*"))


def test_a_folder_that_cannot_be_claimed_is_no_bad_input(finished, monkeypatch):
    monkeypatch.setattr("sweeper.store.lock.acquire", python_fails)
    assert is_plain(in_process("run", "people.yaml", code=1).err, finished / "runs/people")


def test_output_that_goes_to_a_full_disk(finished):
    command = [sys.executable, "-m", "sweeper", "status", "runs/people"]
    with FULL.open("w") as output:
        ended = subprocess.run(
            command,
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONUNBUFFERED": ""},
        )
    assert ended.returncode == 1 and is_plain(ended.stderr, "this command's output")


def test_the_log_drops_lines_only_while_the_disk_is_full(tmp_path):
    with open_log(FULL) as full, open_log(tmp_path / "log") as log:
        print("é", file=full)
        print("é", file=log)
        assert (tmp_path / "log").read_text(encoding="utf-8") == "é\n"


def test_a_workers_error_reaches_the_driver_with_its_place(tmp_path):
    with pytest.raises(SafetensorError) as raised:
        safetensors_fails()
    failure = pickle.loads(pickle.dumps(to_job_error(raised.value, tmp_path)))
    with pytest.raises(DiskFullError) as told:
        Outcome(failure=failure.reason).unless_disk_full()
    assert pickle.loads(pickle.dumps(told.value)).filename == str(tmp_path)


def test_the_place_is_the_one_without_room(tmp_path, monkeypatch):
    def usage(place):
        return SimpleNamespace(total=2**30, free=0 if place.name == "full" else 2**29)

    monkeypatch.setattr("shutil.disk_usage", usage)
    error = OSError(errno.ENOSPC, "No space left on device")
    assert full_disk(error, tmp_path, tmp_path / "full").filename == str(tmp_path / "full")
    timeout = RuntimeError("The node did not start.")
    assert full_disk(timeout, tmp_path / "full") and not full_disk(timeout, tmp_path)
    assert not full_disk(OSError(errno.EROFS, "Read-only file system"), tmp_path / "full")


def test_other_errors_are_left_alone():
    assert full_disk(InputError("Row 3 has the role 'No space left on device'.")) is None
    assert full_disk(PermissionError(errno.EACCES, "Permission denied")) is None
