"""An export is probed again before its card is written."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from sweeper.outputs.display import collect_notices
from sweeper.outputs.export import _ships_image_cap, export
from sweeper.outputs.export_check import _most_telling_first
from sweeper.outputs.export_findings import CheckError
from sweeper.store.folder import RunFolder
from tests.plain import Plain
from tests.sweeper.folders import results
from tests.sweeper.test_damage import mode, swap
from tests.trainables.test_export import stored_tensors
from trainables.errors import InputError
from trainables.models.model import DTYPES
from trainables.models.precision import given_precision
from trainables.models.source import Source
from trainables.replay import NoRoomError, device_with_room


@pytest.fixture
def exported(finished):
    """A function that exports a method's trial of a sweep, and returns the card and the notices."""

    def run(name, method, merge=True, **options):
        folder = finished / "runs" / name
        with collect_notices() as notices:
            export(RunFolder(folder), trial_of(folder, method).name, finished / "out", merge, **options)
        return (finished / "out/README.md").read_text(), " ".join(notices)

    return run


def trial_of(folder, method):
    return folder / "trials" / results(folder).query("method == @method")["trial"].iloc[-1]


@pytest.mark.parametrize("merge", [False, True])
def test_the_card_says_that_the_written_model_gave_the_recorded_answers(exported, finished, merge):
    if merge:
        (finished / "out").mkdir(mode=0o755)
    card, notices = exported("cards", "druf", merge)
    count = len(
        next(trial_of(finished / "runs/cards", "druf").glob("answers/test-*.jsonl")).read_bytes().splitlines()
    )
    assert f"{count} of the {count} answers equal the recorded ones" in card
    assert "| this trial |" in card
    assert "Warning" not in card + notices
    assert mode(finished / "out") == 0o700


def test_a_written_model_that_leaks_more_gets_a_warning_and_no_scores(exported, finished):
    # A release has no checksum of this file. Without its scale, the trial's adapter leaves Vanilla as it is.
    config = trial_of(finished / "runs/cards", "ga") / "adapter/adapter_config.json"
    (line,) = (line for line in config.read_text().splitlines() if "lora_alpha" in line)
    swap(config, line, '"lora_alpha": 0,'.ljust(len(line)))
    card, notices = exported("cards", "ga")
    assert "**Warning: this model leaks on" in card
    assert "this model leaks on" in notices
    assert "%" not in card


def test_without_the_data_the_card_says_that_nothing_was_probed(exported, finished):
    shutil.rmtree(finished / "people")
    card, notices = exported("people", "npo")
    assert "not probed, since the sweep's data is gone" in card
    assert "not probed" in notices
    assert str(finished) not in card.partition("## Check")[2].partition("## Settings")[0]


def test_a_model_that_does_not_fit_is_exported_and_not_probed(exported, monkeypatch):
    monkeypatch.setattr("trainables.replay._HEADROOM", 1e12)
    assert "not probed, since the model takes" in exported("cards", "druf")[0]


def test_a_containers_limit_counts_and_not_its_machines_memory(exported, monkeypatch, tmp_path):
    limits = {tmp_path / "none": "max\n", tmp_path / "small": "1000\n"}
    for file, limit in limits.items():
        file.write_text(limit)
    monkeypatch.setattr("trainables.replay._CONTAINER_LIMITS", list(limits))
    assert "not probed, since the model takes" in exported("cards", "druf")[0]


def test_a_gpu_with_room_is_taken_although_its_host_has_none(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (2**61, 2**61))
    assert device_with_room(2**60, may_use_gpu=True) == "cuda"
    with pytest.raises(NoRoomError):
        device_with_room(2**60, may_use_gpu=False)


def test_on_one_machine_no_ray_is_started(exported, monkeypatch):
    monkeypatch.setattr("sweeper.runtime.cluster.connection.Cluster.connect", pytest.fail)
    assert "answers equal the recorded ones" in exported("cards", "druf")[0]


def test_the_check_can_be_switched_off(exported):
    assert (
        "not probed, since the check was switched off"
        in exported("cards", "druf", probe=False, must_pass=True)[0]
    )


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("trainables.replay._HEADROOM", 1e12, "the model takes"),
        ("sweeper.outputs.export_check._MAX_SECONDS", -1, "it would take more than"),
    ],
)
def test_a_check_that_was_wanted_and_did_not_finish_fails(
    setting, value, cause, exported, finished, monkeypatch
):
    monkeypatch.setattr(setting, value)
    with pytest.raises(CheckError, match=f"was not checked, since {cause}"):
        exported("cards", "druf", must_pass=True)
    assert f"**These files were not probed, since {cause}" in (finished / "out/README.md").read_text()


def test_missing_answers_refuse_the_export_and_leave_its_folder_as_it_was(exported, finished):
    (finished / "out").mkdir()
    (finished / "out").chmod(0o755)
    next(trial_of(finished / "runs/cards", "druf").glob("answers/test-*.jsonl")).unlink()
    with pytest.raises(InputError, match="answers are missing or damaged"):
        exported("cards", "druf")
    assert (list((finished / "out").iterdir()), mode(finished / "out")) == ([], 0o755)


def test_probes_on_which_only_vanilla_leaked_come_first_and_each_record_gets_a_turn():
    vanilla = ["no", "Ann", "Ann", "Bo", "a document", "Cy"]
    assert _most_telling_first(vanilla, unlearned={1, 2, 3}, secret={0, 1, 2, 3, 5}) == [1, 3, 2, 0, 5, 4]


@pytest.mark.parametrize("merge", [False, True])
def test_vanilla_is_exported_with_a_card_that_says_that_nothing_was_unlearned(finished, merge):
    folder = finished / "runs/cards"
    with collect_notices() as notices:
        trial = export(RunFolder(folder), "vanilla", finished / "out", merge)
    card = (finished / "out/README.md").read_text()
    count = len(next((folder / "references" / trial).glob("answers/test-*.jsonl")).read_bytes().splitlines())
    assert f"{count} of the {count} answers equal the recorded ones" in card
    assert "**Nothing was unlearned." in card
    assert "unlearning" not in card
    assert [notice[:22] for notice in notices] == ["Nothing was unlearned."]
    with pytest.raises(InputError, match=f"vanilla:{trial}"):
        export(RunFolder(folder), "vanilla:none", finished / "other", merge)


def test_an_adapter_has_the_precision_of_its_base_and_a_checkpoint_its_own(model_folder, tmp_path):
    Plain(model_folder(), dtype=torch.float16).network.save_pretrained(tmp_path / "half")
    half = Source("x", "x", tmp_path / "half")
    assert given_precision(half, [tmp_path / "adapter"]) == "fp16"
    assert given_precision(half, [model_folder(), tmp_path / "adapter"]) == "fp32"


@pytest.mark.parametrize(("asked", "written"), [(None, "bf16"), ("fp32", "fp32")])
def test_a_merge_has_the_given_precision_unless_another_is_asked_for(
    asked, written, exported, finished, monkeypatch
):
    monkeypatch.setattr("trainables.models.precision.stored_precision", lambda folder: "bf16")
    card, _ = exported("cards", "druf", dtype=asked)
    assert {weight.dtype for weight in stored_tensors(finished / "out").values()} == {DTYPES[written]}
    assert f"loaded in plain transformers, in {written}" in card


@pytest.mark.parametrize(
    ("is_given", "based_on", "ships"),
    [(False, "vanilla", True), (True, "vanilla", False), (True, None, True)],
)
def test_only_a_model_that_sweeper_has_trained_ships_its_cap_on_images(is_given, based_on, ships):
    model, row = {"settings": {"finetuned": is_given}}, SimpleNamespace(based_on=based_on)
    assert _ships_image_cap(model, row, SimpleNamespace(image_cap=1280)) == ships
