"""When `sweeper erase` trains again, by which recipe, and what it says that costs."""

import json
import pickle
import shutil
import zipfile
from argparse import Namespace
from unittest.mock import Mock

import peft
import pytest
import torch
import transformers

import sweeper
from sweeper.erasing import run
from sweeper.erasing.coverage import Coverage
from sweeper.erasing.options import Options
from sweeper.erasing.recipe import lengths, recipe_for
from sweeper.erasing.request import read_request
from sweeper.erasing.retraining import Retraining, plan_retraining
from sweeper.erasing.trainer_record import TrainerRecord
from sweeper.store.folder import RunFolder
from tests.erase.desk import row, text_of
from tests.erase.folders import evidence, flags, person
from tests.sweeper.command import in_process
from trainables.benchmarks.erase.ledger import Ledger, Request
from trainables.methods.retrain import RetrainTrial

ROWS = 21  # of the desk


def trained(folder, rows, epochs=3, batch=2, summary=True):
    """Leave what a Trainer leaves beside a model."""
    history = [{"learning_rate": 3e-4, "step": 1}, {"learning_rate": 1e-4, "step": 9}]
    if summary:
        speed = round(rows * epochs / 7.3, 3)
        history.append({"train_runtime": 7.3, "train_samples_per_second": speed, "epoch": epochs})
    state = {"epoch": epochs, "global_step": epochs * -(-rows // batch), "train_batch_size": batch}
    (folder / "trainer_state.json").write_text(json.dumps(state | {"log_history": history}))


def planned(desk, forget="c1", **options):
    desk.write()
    pending = read_request(Options([forget], **options), desk.folder / "erased")
    spec = pending.spec_before_saving()
    (task,) = spec.benchmark.tasks(desk.folder / "train.jsonl")
    return plan_retraining(pending, spec, task)


@pytest.mark.parametrize(
    ("record", "options", "turn", "why_not"),
    [
        ({"rows": ROWS}, {}, "first", None),
        ({"rows": ROWS, "epochs": 900}, {}, "first", None),  # however much more than an edit that costs
        (None, {"overrides": ["benchmark.whole_data=true"]}, "first", None),
        # In all of these the model may have learnt more.
        (None, {"eval": "eval.jsonl"}, "first", None),
        ({"rows": ROWS, "summary": False}, {"eval": "eval.jsonl"}, "first", None),
        (None, {}, "never", "no held-out row would show a loss"),
        ({"rows": 500}, {"eval": "eval.jsonl"}, "never", "21 rows, and the trainer has recorded 500"),
        ({"rows": 500, "summary": False}, {"eval": "eval.jsonl"}, "never", "has recorded 499 or more"),
        ({"rows": ROWS}, {"retrain": False}, "never", "turned off"),
        ({"rows": ROWS}, {"overrides": ["benchmark.auto_retrain=false"]}, "never", "turned off"),
        ({"rows": ROWS}, {"base": None}, "never", "base is not known"),
        ({"rows": 500}, {"retrain": True}, "only", None),
    ],
)
def test_it_retrains_by_itself_only_where_the_data_may_be_whole(desk, first, record, options, turn, why_not):
    if record:
        trained(desk.folder / "tuned", **record)
    retraining = planned(desk, **first | options)
    assert retraining.turn == turn
    assert why_not in retraining.why_not if why_not else retraining.why_not is None
    ladders = [list(methods) for methods in retraining.attempts({"rewrite": {}})]
    assert (
        ladders
        == {
            "first": [["retrain"], ["rewrite"]],
            "never": [["rewrite"]],
            "only": [["retrain"]],
        }[turn]
    )


# Who is exposed, the utility on all rows, and the trial that keeps the floor on those that choose.
HOLDS, LEAKS, WEAK, NONE = ((), 1.0, "a"), (("c1",), 1.0, "b"), ((), 0.9, "c"), (("c1",), 1.0, None)


@pytest.mark.parametrize(
    ("turn", "ends", "swept"),
    [
        ("first", [HOLDS], [[3, 10]]),
        ("first", [LEAKS], [[3, 10]]),
        ("first", [NONE, HOLDS], [[3, 10], "edit"]),
        ("first", [WEAK, WEAK], [[3, 10], [10]]),
        ("first", [WEAK, NONE], [[3, 10], [10]]),
        ("only", [NONE], [[3, 10]]),
        ("never", [LEAKS], ["edit"]),
    ],
)
def test_an_edit_follows_only_a_retraining_that_has_given_no_model(monkeypatch, turn, ends, swept):
    ends = iter(ends)

    def sweep(pending, methods, folder, display):
        exposed, utility, trial = next(ends)
        epochs = methods.get("retrain", {}).get("epochs", [None])[0]
        after = Mock(exposed=exposed, failed=[], unit=Mock(params={"epochs": epochs}))
        findings = Mock(after=after, utility=lambda: {"after": utility})
        return run._Outcome(methods, Mock(**{"run.spec.select.utility_floor": 0.95}), trial, findings)

    monkeypatch.setattr(run, "_sweep", sweep)
    retraining = Retraining(turn, Coverage("whole"), recipe={"epochs": [3, 10]})
    outcomes = run._search(Mock(edits={"rewrite": {}}), retraining, None, Mock())
    assert [each.methods.get("retrain", {"epochs": "edit"})["epochs"] for each in outcomes] == swept


def test_people_of_the_table_without_rows_suggest_that_rows_are_missing(desk, first):
    desk.people.append(["c7", "Nora Weiss", "AT611904300234573201", "Enns"])  # only a held-out row has it
    assert "no row on 1 of the table's 6 people" in planned(desk, **first, eval="eval.jsonl").why_not


def test_a_later_request_goes_by_what_the_last_one_trained_on(desk, erased):
    pending = read_request(Options(), erased)
    pending.request.kind, pending.request.epochs, pending.request.clear_rows = "retrained", 7, ROWS - 4
    pending.save()
    desk.train = [each for each in desk.train if "Brandl" not in str(each) and "c1.png" not in str(each)]
    later = planned(desk, "c2")
    assert (later.turn, later.recipe["epochs"], later.cost.rows_an_epoch) == ("first", [7, 21], ROWS - 7)
    del desk.train[:2]
    assert (
        "15 rows, and request 1 left 17"
        in planned(desk, "c2", overrides=["benchmark.whole_data=true"]).why_not
    )


def test_it_learns_neither_an_unsure_row_nor_an_earlier_person_s(desk):
    desk.train.append(row("Did Mr Haddad ring?", "About his debts."))
    desk.close("c1")
    del desk.people[0]
    task = desk.task("c2")
    learnt = text_of(RetrainTrial().examples(task))
    assert task.withheld == 1 and "Tanaka" in learnt
    assert not any(word in learnt for word in ("Brandl", "0532", "Haddad", "debts"))


def test_the_dry_run_says_what_it_would_cost(desk, first):
    trained(desk.folder / "tuned", 500)
    command = "erase", *flags(first), "--forget=c1", "--dry-run"
    printed = in_process(*command).out
    assert "would cost 3 epochs of 17 answers: 27 steps" in printed and "at most 108 steps" in printed
    assert "will not train again" in printed and "will end `incomplete`" in printed
    assert "`incomplete`" not in in_process(*command, "--no-retrain").out
    printed = in_process(*command, "--retrain").out
    assert "edit nothing" in printed and "will lack the rest" in printed and "rewrite" not in printed


def test_an_edit_without_a_base_is_warned_of_before_it_runs(first):
    del first["base"]
    printed = in_process("erase", *flags(first), "--forget=c1", "--dry-run").out
    assert "Give --base, or the request will end `incomplete`" in " ".join(printed.split())


def test_retraining_without_a_base_is_refused_before_anything_is_written(desk, first):
    del first["base"]
    assert "Give it as --base" in in_process("erase", *flags(first), "--forget=c1", "--retrain", code=2).err
    with pytest.raises(sweeper.InputError, match="--retrain needs"):
        sweeper.erase("erased", "c1", retrain=True, **first)
    assert not (desk.folder / "erased").exists()


def test_retraining_a_request_whose_starting_model_is_gone_is_refused(desk, erased):
    pending = read_request(Options(), erased)
    (erased / "evidence.json").write_text(json.dumps({"model_sha256": pending.request.model_after}))
    shutil.rmtree(desk.folder / "tuned")
    assert "give a new --reference" in in_process("erase", "--out", erased, "--retrain", code=2).err


def test_an_edit_on_record_as_erased_stands_only_where_it_was_accepted(desk, erased):
    pending = read_request(Options(), erased)
    pending.request.spec_key = pending.spec_key
    pending.save()
    recorded = evidence(person("c1"), kind="edited", model_sha256=pending.request.model_after)
    (erased / "evidence.json").write_text(json.dumps(recorded))
    assert "Request 1: erase c1" in in_process("erase", "--out", erased, "--dry-run").out
    shutil.rmtree(desk.folder / "tuned")
    assert "can leave a trace" in in_process("erase", "--out", erased, "--dry-run", code=1).out
    assert "can leave a trace" not in in_process("erase", "--out", erased, "--dry-run", "--no-retrain").out


def test_a_retraining_that_misses_the_floor_leaves_a_closed_request_as_it_was(erased, monkeypatch):
    RunFolder(erased).update_manifest(id="0", request=1)
    swept = []

    def sweep(pending, methods, folder, display):
        pending.save()
        swept.append(list(methods))
        findings = Mock(after=Mock(exposed={}, failed=[]), utility=lambda: {"after": 0.5})
        return run._Outcome(methods, Mock(**{"run.spec.select.utility_floor": 0.95}), None, findings)

    monkeypatch.setattr(run, "_sweep", sweep)
    assert "The model and its evidence stay" in in_process("erase", "--out", erased, "--retrain", code=2).err
    assert swept == [["retrain"], ["rewrite"]]
    assert not read_request(Options(), erased).only_retrains


def test_a_base_is_never_taken_from_the_models_name(desk, first):
    with pytest.raises(sweeper.InputError, match="its base as `base`"):
        planned(desk, **first, overrides=["models.0.adapter=tuned"])


def test_asking_holds_for_one_request_and_turning_it_off_for_all(erased):
    read_request(Options(["c2"], retrain=True), erased).save()
    pending = read_request(Options(), erased)
    assert pending.only_retrains
    pending.request.status, pending.request.model_after = "erased", pending.request.model_before
    pending.save()
    pending = read_request(Options(["c3"]), erased)
    assert not pending.only_retrains and pending.spec_before_saving().benchmark.auto_retrain
    read_request(Options(["c3"], retrain=False), erased).save()
    assert not read_request(Options(), erased).spec_before_saving().benchmark.auto_retrain


def test_the_recipe_has_the_adapter_s_shape_and_the_trainer_s_settings(model_folder, load_model, tmp_path):
    network = transformers.AutoModelForImageTextToText.from_pretrained(model_folder())
    targets = r".*language_model.*\.(q_proj|down_proj)|.*vision_tower.*\.fc1"
    config = peft.LoraConfig(r=4, lora_alpha=6, lora_dropout=0.1, use_rslora=True, target_modules=targets)
    tuned = peft.get_peft_model(network, config)
    tuned.save_pretrained(tmp_path)
    assert "epochs" not in recipe_for(tmp_path, str(model_folder()))
    arguments = {"learning_rate": 7e-4, "num_train_epochs": 5, "max_steps": -1}
    arguments |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4}
    torch.save(Namespace(**arguments), tmp_path / "training_args.bin")

    recipe = recipe_for(tmp_path, str(model_folder()))
    assert recipe.pop("epochs") == [5, 15]
    method = RetrainTrial(**recipe)
    assert (method.lr, method.batch_size, method.lora_dropout) == (7e-4, 12, 0.1)
    assert (method.lora_rank, method.lora_alpha / method.lora_rank) == (4, 3)
    assert sorted(method.layers(load_model().family)) == sorted(tuned.targeted_module_names)


class Planted:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return self.marker.touch, ()


def test_the_trainer_s_pickle_is_never_loaded(tmp_path):
    with zipfile.ZipFile(tmp_path / "training_args.bin", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps({"learning_rate": 0.01, "x": Planted(tmp_path / "ran")}))
    assert TrainerRecord.read(tmp_path).lr == 0.01 and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("text", ["", "[1]", '{"epoch": "3", "global_step": NaN, "log_history": [3, {}]}'])
def test_a_damaged_record_tells_nothing(tmp_path, text):
    for name in ("trainer_state.json", "training_args.bin", "all_results.json"):
        (tmp_path / name).write_text(text)
    assert TrainerRecord.read(tmp_path) == TrainerRecord()


def test_the_last_checkpoint_tells_where_the_folder_itself_does_not(tmp_path):
    for step, epochs in ((90, 1), (180, 2)):
        (tmp_path / f"checkpoint-{step}").mkdir()
        trained(tmp_path / f"checkpoint-{step}", 180, epochs, summary=False)
    assert TrainerRecord.read(tmp_path) == TrainerRecord(2, 3e-4, 2, None, 179)


@pytest.mark.parametrize(("steps", "epochs"), [(1, [100, 300]), (20, [10, 30, 100]), (5000, [3, 10, 30])])
def test_without_a_record_the_lengths_have_a_limit(steps, epochs):
    assert lengths(steps, None) == epochs


def test_someone_is_clean_by_construction_only_from_a_retraining_since_their_last_request():
    history = [("edited", ["c1", "c2"]), ("retrained", ["c3"]), ("edited", ["c2", "c4"])]
    requests = [Request(number=n, date="", people=ids, kind=kind) for n, (kind, ids) in enumerate(history, 1)]
    ledger = Ledger(requests=requests)
    assert list(filter(ledger.never_learnt, ledger.people)) == ["c1", "c3"]
