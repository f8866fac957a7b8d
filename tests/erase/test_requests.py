"""What `sweeper erase` does before it trains, and with the folder that it keeps."""

import hashlib
import json
import shutil

import pytest
import yaml

from sweeper.erasing.model_folder import weights_hash
from sweeper.erasing.options import Options, parse_budget
from sweeper.erasing.request import read_request
from sweeper.erasing.words import next_steps
from tests.erase.desk import IBAN
from tests.erase.folders import changed_copy, flags
from tests.sweeper.command import in_process
from trainables.benchmarks.erase.ledger import RULES
from trainables.errors import InputError


def test_a_dry_run_shows_the_matches_without_values_and_writes_nothing(desk, first):
    printed = in_process("erase", *flags(first), "--forget", "c1, c3", "--eval=eval.jsonl", "--dry-run")
    assert "erase c1, c3" in printed.out and "iban 2, city 1" in printed.out and "retrain" in printed.out
    assert "0 rows are unsure" in printed.out and "`sweeper data show` lists those" in printed.out
    assert IBAN["c1"] not in printed.out + printed.err and "Brandl" not in printed.out + printed.err
    assert not (desk.folder / "erased").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"forget": "c9"}, "'c9' is not an id"),
        ({"forget": ","}, "names nobody"),
        ({"people": None}, "first request needs --people"),
        ({"model": "./gone"}, "does not exist"),
        ({"data": "gone.jsonl"}, "does not exist"),
        ({"eval": "gone.jsonl"}, "gone.jsonl"),
        ({"secrets": "ibn"}, "Did you mean 'iban'"),
        ({"budget": "soon"}, "--budget is 'soon'"),
        ({"dtype": "int4"}, "--dtype is 'int4'"),
        ({"ledger-key": "erased/secret.key"}, "is inside"),
        ({"ledger-key": "."}, "is no file"),
        ({"ledger-key": "working_dir_files/new.key"}, "which Ray deletes"),
        ({"set": "methods.rewrite.stepz=3"}, "stepz"),
        ({"out": "s3://bucket/erased"}, "a folder on a disk"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_written(desk, first, change, message):
    options = {name: value for name, value in (first | {"forget": "c1"} | change).items() if value}
    assert message in in_process("erase", *flags(options), code=2).err
    assert not (desk.folder / "erased").exists()


def test_the_folder_of_a_sweep_is_not_taken_over(desk, first):
    (desk.folder / "erased").mkdir()
    (desk.folder / "erased/sweep.json").write_text(json.dumps({"format": 1, "id": "1"}))
    assert "another sweep" in in_process("erase", *flags(first), "--forget=c1", code=2).err


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("6", {"trials": 6}),
        ("1 run", {"trials": 1}),
        ("90s", {"seconds": 90}),
        ("1h 30min", {"seconds": 5400}),
    ],
)
def test_a_budget_is_runs_or_time(text, keys):
    assert parse_budget(text) == keys


@pytest.mark.parametrize("text", ["0", "-3", "0m", "1.5", "2 weeks", "30 months", ""])
def test_other_budgets_are_refused(text):
    with pytest.raises(InputError, match="--budget"):
        parse_budget(text)


def test_a_later_request_starts_from_the_last_model_and_keeps_the_edited_spec(first, erased):
    document = yaml.safe_load((erased / "erase.yaml").read_text())
    document["methods"]["rewrite"]["steps"] = 7
    (erased / "erase.yaml").write_text(yaml.safe_dump(document))
    for options in ({}, first):  # the first command's --model does not lead back to the model that knows c1
        pending = read_request(Options(["c2", "c1"], **options), erased)
        spec = pending.spec_before_saving()
        assert (spec.benchmark.forget, spec.benchmark.request) == (["c2"], 2)
        assert (spec.models[0].adapter, spec.models[0].name) == (str(erased / "model"), first["base"])
        assert spec.spaces[0].fixed["steps"] == 7 and spec.search.trials == 3


def test_a_later_request_needs_the_very_model_that_the_last_one_wrote(desk, erased):
    shipped = (erased / "model").rename(desk.folder / "shipped")
    shutil.copytree(desk.folder / "tuned", erased / "model")
    with pytest.raises(InputError, match="is not the model that request 1 wrote"):
        read_request(Options(["c2"]), erased)
    assert read_request(Options(["c2"], model="shipped"), erased).start == shipped
    other = changed_copy(shipped, desk.folder / "other", 1)
    with pytest.raises(InputError, match="requests on another model"):
        read_request(Options(["c2"], model=str(other)), erased)


def test_a_request_without_a_model_is_not_lost_to_the_next(erased):
    read_request(Options(["c2"]), erased).save()
    ledger = read_request(Options(["c3"]), erased).ledger
    assert [request.people for request in ledger.requests] == [["c1"], ["c2", "c3"]]


def test_only_those_who_remain_are_erased_again(desk, erased):
    pending = read_request(Options(["c2", "c3"]), erased)
    pending.request.hashes = desk.task("c2", "c3").hashes
    pending.request.status, pending.request.remaining = "incomplete", ["c3"]
    pending.request.rules = RULES
    pending.request.model_after = weights_hash(erased / "model")
    pending.save()
    assert read_request(Options(["c2", "c3"]), erased).request.people == ["c3"]


def test_a_value_that_was_never_looked_for_is_not_erased_already(desk, erased):
    assert read_request(Options(["c1"]), erased).notices == ["Erased already: c1."]
    table = desk.folder / "people.csv"
    table.write_text(table.read_text().replace("city", "city,phone").replace("Graz", "Graz,0664 1234567", 1))
    pending = read_request(Options(["c1"]), erased)
    assert (pending.request.number, pending.request.people) == (2, ["c1"]) and "phone" in pending.notices[0]


def test_a_corrected_common_value_is_not_erased_already(desk, erased):
    desk.people[0][3] = "Enns"
    desk.write()
    assert read_request(Options(["c1"]), erased).request.number == 2


def test_an_id_that_went_to_someone_else_is_not_erased_already(desk, erased):
    desk.people[0] = ["c1", "Nora Weiss", "AT611904300234573201", "Enns"]
    desk.write()
    assert "other values under that id" in in_process("erase", "--forget=c1", code=2).err


def test_the_first_model_is_known_by_its_weights(desk, erased):
    assert read_request(Options(), erased).has_start
    shutil.copy(erased / "model/model.safetensors", desk.folder / "tuned")
    assert not read_request(Options(), erased).has_start


def test_a_stopped_request_goes_on_with_the_copy_that_it_was_given(desk, erased):
    (erased / "model").rename(desk.folder / "shipped")
    pending = read_request(Options(["c2"], model="shipped"), erased)
    shutil.copytree(pending.start, pending.kept_start)
    pending.save()
    assert read_request(Options(["c2"], model="shipped"), erased).start == pending.kept_start


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"passed_choice": False}, "raise --budget"),
        ({"attack_failed": True}, "try the attack again"),
        ({"check_skipped": "the memory ran out"}, "To ask the saved files"),
        ({"utility": {"after": 0.9, "floor": 0.95}}, "gentler setting"),
        (
            {"people": [{"id": "c1", "exposed_after": True, "not_at_hand": [], "repeated": True}]},
            "--forget c1",
        ),
        (
            {"people": [{"id": "c1", "exposed_after": None, "untested": ["no end"], "repeated": True}]},
            "--forget c1",
        ),
    ],
)
def test_the_advice_fits_the_cause(tmp_path, change, advice):
    evidence = {"status": "incomplete", "passed_choice": True, "attack_failed": False, "people": []}
    (step,) = next_steps(evidence | {"utility": {"after": 1, "floor": 0.95}} | change, tmp_path)
    assert advice in step


def test_a_lost_ledger_does_not_start_afresh(erased):
    (erased / "ledger.json").unlink()
    with pytest.raises(InputError, match="missing or damaged"):
        read_request(Options(["c2"]), erased)


def test_the_hash_of_weights_is_that_of_their_files_one_after_another(tmp_path):
    files = {"2.safetensors": b"b", "1.safetensors": b"a", "non_lora_trainables.bin": b"c"}
    for name, content in (files | {"training_args.bin": b"no weights"}).items():
        (tmp_path / name).write_bytes(content)
    assert weights_hash(tmp_path) == hashlib.sha256(b"abc").hexdigest()


def test_the_precision_is_remembered(first, erased):
    read_request(Options(["c2"], dtype="bf16"), erased).save()
    assert read_request(Options(), erased).spec_before_saving().benchmark.dtype == "bf16"


def test_people_who_join_a_request_keep_their_own_reference(erased):
    read_request(Options(["c2"], reference="T-2"), erased).save()
    read_request(Options(["c3"], reference="T-3"), erased).save()
    request = read_request(Options(["c4"]), erased).request
    assert list(map(request.reference, request.people)) == ["T-2", "T-3", "2"]


def test_a_closed_request_keeps_its_reference(erased):
    pending = read_request(Options(reference="T-9"), erased)
    assert pending.request.reference("c1") == "1" and "--reference is not used" in pending.notices[0]


def test_a_new_reference_is_a_new_request_for_someone_who_is_erased(erased):
    assert read_request(Options(["c1"], reference="1"), erased).notices == ["Erased already: c1."]
    request = read_request(Options(["c1"], reference="T-9"), erased).request
    assert (request.number, request.reference("c1")) == (2, "T-9")
