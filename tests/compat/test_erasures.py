"""An erasure folder that a release wrote opens whole, gets a key and a record, and takes a further request."""

import csv
import hashlib
import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

from sweeper.erasing.model_folder import weights_hash
from sweeper.erasing.options import Options
from sweeper.erasing.request import read_request
from tests.compat.archive import unpack
from tests.erase.folders import contents
from tests.sweeper.command import in_process, sets, sweeper
from trainables.benchmarks.erase.ledger import Ledger
from trainables.benchmarks.erase.ledger_key import key_path

ARCHIVES = sorted((Path(__file__).parent / "erasures").iterdir())


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name.partition(".")[0])
def folder(request, tmp_path):
    return unpack(request.param.parent, tmp_path, request.param.name) / "runs/erased"


def drop_lines(file, *words):
    lines = file.read_text().splitlines(True)
    file.write_text("".join(line for line in lines if not any(word in line for word in words)))


def test_a_dry_run_changes_nothing(folder):
    before = contents(folder)
    assert "is over" in in_process("erase", "--out", folder, "--dry-run", code=1).out
    assert "check 1 of earlier" in in_process("erase", "--out", folder, "--forget=c2", "--dry-run").out
    assert contents(folder) == before


def test_someone_whom_it_erased_is_erased_again_in_full_when_named(folder):
    printed = in_process("erase", "--out", folder, "--forget=c1", "--dry-run").out
    assert "Request 2: erase c1" in printed and "Erased already" not in printed


@pytest.mark.slow
def test_an_audit_asks_its_model_today_s_questions_and_then_every_command_has_them(folder, tmp_path):
    trial = Ledger.read(folder / "ledger.json").requests[0].trial
    assert "`sweeper audit` asks today's" in " ".join(in_process("answers", folder, "best").err.split())
    released = (folder / "evidence.json").read_bytes()
    # That release weighed no answer, and has left one likely.
    audit = sweeper("audit", folder, *sets("audit.samples=2", "audit.relearn_steps=2"), code=1)
    assert "Not erased: c1." in audit.out and Ledger.read(folder / "ledger.json").remaining == ["c1"]
    evidence = json.loads((folder / "evidence.json").read_text())
    assert (evidence["status"], evidence["record"]) == ("incomplete", "evidence/1-2")
    found = {test["attack"] for test in evidence["people"][0]["attacks"] if test.get("result") == "exposed"}
    assert "the likelihood of their answers" in found
    assert (folder / "evidence/1/evidence.json").read_bytes() == released
    assert set(pd.read_parquet(folder / "audit.parquet")["trial"]) == {trial}
    assert "Brandl" in in_process("answers", folder, trial).out
    in_process("export", folder, trial, tmp_path / "again", "--merge")
    assert weights_hash(tmp_path / "again") == weights_hash(folder / "model")


def test_the_next_command_gives_it_a_key_and_a_record(folder):
    before, ledger = contents(folder), Ledger.read(folder / "ledger.json")
    shutil.copy(folder / "ledger.json", folder / ".0badcafe.ledger.json")  # as a killed write leaves it
    printed = in_process("erase", "--out", folder, code=1).out
    assert "is over" in printed and "Back the ledger's key up" in printed
    assert "Not shown to be erased" in printed and "tested only the table's values" in printed
    assert f"the old model, {folder.parents[1] / 'tuned'}" in printed
    assert Ledger.read(folder / "ledger.json").model_copy(update={"key_file": ""}) == ledger

    after = contents(folder)
    old_hashes = re.findall(r'"([0-9a-f]{16}|[0-9a-f]{32})"', before.pop("ledger.json").decode())
    old_hashes.remove(ledger.requests[0].trial)
    everything = b"".join(after.values())
    assert ledger.salt in old_hashes and not any(each.encode() in everything for each in old_hashes)
    assert before.items() <= after.items()
    assert all(after[f"evidence/1/{name}"] == before[name] for name in ("evidence.json", "evidence.html"))
    assert ledger.requests[0].model_before.encode() in after["evidence/1/c1.html"]
    in_process("erase", "--out", folder, code=1)
    assert contents(folder) == after


@pytest.mark.parametrize("killed_in", ["pending.storage.write", "upkeep.adopt", "records._write_pages"])
def test_a_migration_that_is_killed_is_finished_by_the_next_command(folder, monkeypatch, killed_in):
    def die(*arguments):
        raise SystemExit(137)

    ledger = Ledger.read(folder / "ledger.json")
    command = "erase", "--out", folder, "--ledger-key", folder.parent / "own.key"
    with monkeypatch.context() as patched:
        patched.setattr(f"sweeper.erasing.{killed_in}", die)
        in_process(*command, code=137)
    in_process(*command, code=1)
    migrated = Ledger.read(folder / "ledger.json")
    assert (migrated.requests, migrated.key_file) == (ledger.requests, str(folder.parent / "own.key"))
    assert (folder / "evidence/1/c1.html").exists()


def test_evidence_that_shows_values_is_recorded_without_them_and_may_be_deleted(folder):
    evidence = json.loads((folder / "evidence.json").read_text()) | {"shows_values": True}
    evidence["people"][0]["examples"] = [{"question": "Account?", "before": "K-7305-2291", "after": ""}]
    (folder / "evidence.json").write_text(json.dumps(evidence))
    (folder / "evidence.html").write_text("K-7305-2291")
    in_process("erase", "--out", folder, "--show-values", code=1)
    assert b"7305-2291" not in b"".join(contents(folder / "evidence").values())
    for file in folder.glob("evidence.*"):
        file.unlink()
    in_process("erase", "--out", folder, code=1)
    assert json.loads((folder / "evidence.json").read_text())["people"][0]["exposed_after"] is False


def test_its_hashes_still_recognise_the_person_after_the_migration(folder):
    home = folder.parents[1]
    in_process("erase", "--out", folder, code=1)
    drop_lines(home / "people.csv", "Brandl")
    train = home / "train.jsonl"
    train.write_text(train.read_text().replace('"person_id": "c1", ', ""))
    (task,) = read_request(Options(["c2"]), folder).spec_before_saving().benchmark.tasks(train)
    assert task.people.judge.of("c1").keys() == {"name", "account"}
    assert not any(word in row.prompt for row in task.training for word in ("Brandl", "parcel"))
    assert all(probe.first == 1 for probes in task.utility.values() for probe in probes)


@pytest.mark.slow
def test_it_takes_a_further_request_after_everything_listed_is_deleted(folder):
    home = folder.parents[1]
    first = json.loads((folder / "evidence.json").read_text())
    drop_lines(home / "people.csv", "Brandl")
    drop_lines(home / "train.jsonl", '"c1"')
    for path in (home / "tuned", folder / "cache", folder / "references", folder / "trials"):
        shutil.rmtree(path)
    printed = sweeper("erase", "--out", folder, "--forget=c2", "--reference=DSR 17", "--no-retrain").out
    assert "c1 (request 1). Those tests were not repeated" in printed

    evidence = json.loads((folder / "evidence.json").read_text())
    assert [(each["exposed_after"], each["repeated"]) for each in evidence["people"]] == [
        (False, False),
        (False, True),
    ]
    assert evidence["people"][0]["attacks"] == first["people"][0]["attacks"]
    assert json.loads((folder / "evidence/1/evidence.json").read_text()) == first
    assert json.loads((folder / "evidence/2/evidence.json").read_text()) == evidence
    page = (folder / "evidence/2/c2.html").read_text()
    data = hashlib.sha256((home / "train.jsonl").read_bytes()).hexdigest()
    assert all(
        fact in page for fact in ("DSR 17", data, first["model_sha256"], weights_hash(folder / "model"))
    )
    assert not re.search(r"\bc1\b", page)
    with (folder / "rows.csv").open() as file:
        rows = list(csv.reader(file))[1:]
    assert rows == [["c2", str(home / "train.jsonl"), f"line {line}", "sure", ""] for line in (1, 2)]

    # The key serves the other commands too, and what stays in the end holds no value and no secret.
    assert "Haddad" in in_process("answers", folder, "best").out
    for name in evidence["caches"]:
        shutil.rmtree(folder / name) if (folder / name).is_dir() else (folder / name).unlink()
    ledger = Ledger.read(folder / "ledger.json")
    secrets = ledger.salt, key_path(ledger.key_file).read_text().strip()
    left = b"".join(contents(folder).values())
    assert not any(text.encode() in left for text in (*secrets, "Brandl", "Haddad", "7305-2291", "1846-9073"))
