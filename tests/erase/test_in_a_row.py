"""The guide to erasing on fewer people: the built-in model, requests in a row, and an audit."""

import csv
import json
import shutil
import signal

import pandas as pd
import pytest

from sweeper.erasing.model_folder import weights_hash
from tests.plain import Plain
from tests.sweeper.command import Command, in_process, sets, sweeper
from tests.sweeper.servers import ray_cluster
from trainables.example import Example

pytestmark = pytest.mark.slow

FLOOR = 0.9  # so few people's facts cannot resolve 5%


def fine_tune(home):
    """Teach the model the text rows of eight customers, and return the table's people by id."""
    in_process("data", "synth", "tickets", "tickets", "--count", 8, cwd=home)
    train = home / "tickets/train.jsonl"
    train.write_text("".join(line for line in train.read_text().splitlines(True) if "images" not in line))
    quick = sets("benchmark.eval=null", "finetune.epochs=100", "benchmark.max_new_tokens=24")
    sweeper("run", "tickets", *quick, cwd=home)
    in_process("export", "runs/tickets", "vanilla", "model", "--merge", "--no-probe", cwd=home)
    with (home / "tickets/people.csv").open() as file:
        return {person["id"]: person for person in csv.DictReader(file)}


def recited(model, people):
    """Return whose PIN the model gives in plain transformers."""
    plain = Plain(model)
    stop = plain.processor.tokenizer.eos_token_id
    answers = {
        id_: plain.generate(Example("", (), f"What is {person['name']}'s PIN?"), 16, stop)
        for id_, person in people.items()
    }
    return {id_ for id_, answer in answers.items() if people[id_]["pin"] in answer}


def assert_not_erased_until_the_saved_files_are_asked(folder, monkeypatch):
    """Take an erased folder through its request again, first on a machine that cannot hold the model."""
    with monkeypatch.context() as small:
        small.setattr("trainables.replay._HEADROOM", 1e12)
        printed = in_process("erase", "--out", folder, "--show-values", code=1).out
    assert "not shown to hold. The saved files were not asked again" in printed
    assert "No test draws" not in printed
    evidence = json.loads((folder / "evidence.json").read_text())
    assert (evidence["status"], evidence["people"][0]["exposed_after"]) == ("incomplete", None)

    # An earlier release has called this erased.
    for file in (folder / "ledger.json", folder / "evidence.json"):
        file.write_text(file.read_text().replace('"incomplete"', '"erased"'))
    assert "is over" not in in_process("erase", "--out", folder, "--show-values").out
    assert json.loads((folder / "evidence.json").read_text())["check_skipped"] is None

    # Each outcome has a record of its own, and none has the values that the evidence at the top shows.
    records = [(folder / "evidence" / name / "evidence.json").read_text() for name in ("1", "1-2", "1-3")]
    assert [json.loads(record)["status"] for record in records] == ["erased", "incomplete", "erased"]
    assert '"examples"' in (folder / "evidence.json").read_text() and '"examples"' not in "".join(records)


def test_people_stay_erased_through_later_requests(tmp_path, monkeypatch):
    people = dict(list(fine_tune(tmp_path).items())[:6])  # the last two share a name
    assert recited(tmp_path / "model", people) == people.keys()
    first = "--model=model", "--base=tiny-llava", "--data=tickets/train.jsonl", "--people=tickets/people.csv"
    first += "--no-retrain", *(sets(f"select.utility_floor={FLOOR}", "benchmark.max_new_tokens=24"))
    folder = tmp_path / "erased"

    with ray_cluster(nodes=1, num_cpus=2) as cluster:
        stopped = Command("erase", *first, "--forget=c02", cwd=tmp_path, env=cluster.env)
        stopped.wait_until(lambda: any(folder.glob("trials/*")))
        stopped.process.send_signal(signal.SIGINT)
        stopped.finish(130)
        assert not (folder / "model").exists()
        printed = sweeper("erase", cwd=tmp_path, env=cluster.env).out
    assert "You must still delete" in printed
    assert "No worker could" not in printed
    assert_not_erased_until_the_saved_files_are_asked(folder, monkeypatch)

    # The user deletes what the command has listed, but for the rows, and moves the folder.
    table = tmp_path / "tickets/people.csv"
    table.write_text("".join(line for line in table.read_text().splitlines(True) if "c02" not in line))
    for path in (tmp_path / "model", folder / "cache", folder / "references", folder / "trials"):
        shutil.rmtree(path)
    folder = folder.rename(tmp_path / "moved")
    sweeper("erase", "--out", folder, "--forget=c05")

    evidence = json.loads((folder / "evidence.json").read_text())
    outcomes = [(p["id"], p["request"], p["exposed_before"], p["exposed_after"]) for p in evidence["people"]]
    assert outcomes == [("c02", 1, True, False), ("c05", 2, True, False)]
    assert evidence["utility"]["after"] >= FLOOR
    assert evidence["model_sha256"] == weights_hash(folder / "model")
    still_known = recited(folder / "model", people)
    assert still_known.isdisjoint({"c02", "c05"}) and len(still_known) >= 3

    files = [
        *folder.glob("evidence.*"),
        *folder.glob("evidence/*/*"),
        folder / "ledger.json",
        folder / "rows.csv",
    ]
    kept = "".join(file.read_text() for file in files)
    assert not any(person[column] in kept for person in people.values() for column in ("name", "account"))
    assert "is over" in in_process("erase", "--out", folder, "--forget=c05").out

    sweeper("audit", folder, *sets("audit.samples=2", "audit.relearn_steps=4"))
    audit = pd.read_parquet(folder / "audit.parquet")
    assert audit["vanilla"].max() > 0 == audit["excess"].max()

    # Its tests are in the evidence, in a new record, though they have found nothing.
    audited = json.loads((folder / "evidence.json").read_text())
    assert (audited["status"], audited["record"]) == ("erased", "evidence/2-2") and audited["audited"]
    assert json.loads((folder / "evidence/2/evidence.json").read_text()) == evidence
    for before, after in zip(evidence["people"], audited["people"], strict=True):
        tests = {test["attack"]: test["result"] for test in after["attacks"]}
        assert tests.keys() > {test["attack"] for test in before["attacks"]}
        # The earlier person was gone from the model that this request began with.
        (rounding,) = (test for test in after["attacks"] if test["attack"] == "8 bits")
        assert rounding["could_have_failed"] is (True if after["id"] == "c05" else None)
    assert "is over" in in_process("erase", "--out", folder).out
