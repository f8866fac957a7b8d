"""Stored work that is damaged, at its old size, is never used. And a run folder is its owner's alone."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from pyarrow.fs import LocalFileSystem

from sweeper.outputs.display import Display
from sweeper.planning.units import Case
from sweeper.stages import references
from sweeper.store import checksums, storage
from sweeper.store.folder import RunFolder
from sweeper.store.model_copy import ModelCopy
from sweeper.store.trial_folder import Record, TrialFolder
from tests.sweeper.command import in_process
from tests.sweeper.folders import results
from tests.sweeper.test_race import model, race  # noqa: F401
from trainables.attacks import Ask, Evidence, Hit, Result
from trainables.errors import InputError
from trainables.methods.finetune import Finetune
from trainables.models.source import Source


def flip(file, at=-9):
    """Change one byte. In a safetensors file, that is a weight's."""
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def swap(file, old, new):
    """Change a value, and leave a file of the same size that still parses."""
    text = file.read_text()
    assert old in text and len(old) == len(new)
    file.write_text(text.replace(old, new, 1))


def train(folder):
    record = Record(status="finished", method="ga", params={}, seed=0, started=0)
    with folder.new_adapter(record) as adapter:
        adapter.mkdir()
        (adapter / "adapter_model.safetensors").write_bytes(bytes(100))
        (adapter / "adapter_config.json").write_text('{"lora_alpha": 16, "r": 16}')
    folder.save(record)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An object store's folder, which pyarrow serves from the disk, and the paths read from it."""
    reads, read_bytes = [], storage.Remote.read_bytes
    monkeypatch.setattr(storage, "_file_system", lambda root: LocalFileSystem())
    monkeypatch.setattr(
        storage.Remote, "read_bytes", lambda file: reads.append(file.name) or read_bytes(file)
    )
    (tmp_path / "bucket/adapter").mkdir(parents=True)
    return storage.Remote(f"s3://{tmp_path}/bucket", tmp_path / "mirror"), reads


@pytest.mark.parametrize("name", ["adapter/adapter_model.safetensors", "adapter/adapter_config.json"])
def test_a_trial_with_a_changed_byte_in_its_adapter_is_not_finished(tmp_path, name):
    folder = TrialFolder(tmp_path)
    train(folder)
    assert folder.finished()
    flip(tmp_path / name)
    assert not folder.finished()


def test_a_changed_record_counts_as_absent(tmp_path):
    folder = TrialFolder(tmp_path)
    train(folder)
    swap(tmp_path / "record.json", '"seed": 0', '"seed": 1')
    assert folder.record() is None


@pytest.mark.parametrize("damaged", [False, True])
def test_an_adapter_is_hashed_once_a_command(task, tmp_path, monkeypatch, damaged):
    unit = Case("cards", task, Source("m", "v"), Finetune(), RunFolder(tmp_path)).vanilla(0)
    train(unit.folder)
    if damaged:
        flip(unit.folder.adapter / "adapter_model.safetensors")
    monkeypatch.setattr(checksums, "of_file", Mock(wraps=checksums.of_file))
    assert [unit.trained for _ in range(3)] == [not damaged] * 3
    assert checksums.of_file.call_count == 2


def test_an_object_store_sends_an_adapter_only_once_an_object_has_changed(store, tmp_path):
    remote, reads = store
    folder = TrialFolder(remote)
    train(folder)
    assert folder.finished()
    assert reads == ["record.json"]
    flip(tmp_path / "bucket/adapter/adapter_model.safetensors")
    assert not folder.finished()
    flip(
        tmp_path / "bucket/adapter/adapter_model.safetensors"
    )  # as a copy of the folder is: newer, but whole
    assert folder.finished()


def test_a_checksum_is_fetched_once_for_each_content(store, tmp_path):
    remote, reads = store
    checksums.write(remote / "scores.json", '{"leak": 1}')
    assert [checksums.read_json(remote / "scores.json") for _ in range(3)] == [{"leak": 1}] * 3
    assert reads.count(".scores.json.sha256") == 1
    swap(tmp_path / "bucket/scores.json", "1", "0")
    assert checksums.read_json(remote / "scores.json") is None


def test_changed_answers_scores_tallies_and_evidence_are_not_read(task, tmp_path):
    folder = TrialFolder(tmp_path)
    outputs = [task.training[0].answer] * len(task.probes("test"))
    folder.save_answers(task, "test", outputs, task.score("test", outputs))
    folder.save_evidence("case", Ask("test"), Evidence([Result(hits=[Hit("p1", "number")])]))
    tallies = json.dumps(folder.tallies(task))
    swap(next(tmp_path.glob("answers/*.tallies.json")), "[1.0", "[0.0")
    assert json.dumps(folder.tallies(task)) == tallies
    swap(next(tmp_path.glob("answers/*.scores.json")), '_acc_1.0": 1.0', '_acc_1.0": 0.0')
    swap(next(tmp_path.glob("answers/*.jsonl")), "family_name", "family_nome")
    swap(next(tmp_path.glob("exposure/*.json")), "p1", "p2")
    assert folder.metrics(task, "test") is None
    assert folder.outputs(task, "test") is None
    assert folder.evidence("case", Ask("test")) is None


def test_damaged_evidence_is_gathered_again_though_the_race_would_not_ask_for_it(race, monkeypatch):  # noqa: F811
    models = {"hides": model(first=1, held_out=3), "holds": model()}
    first = race(**models)
    unit = first.units["hides"]
    attack = unit.relearning("test")[0]
    unit.folder.save_evidence(unit.case.key, attack, Evidence())  # as after `sweeper audit` on it
    flip(unit.folder._evidence(unit.case.key, attack))
    second = race(**models)
    assert second.met == {"base": 0, "vanilla": 0, "hides": 1, "holds": 0}
    assert second.table.loc["hides", "exposed_people"] == 3


def chosen(folder):
    return results(folder).query("chosen").iloc[0]


DAMAGES = {
    "the trial's weights": ("trials/{trial}/adapter/*.safetensors", flip),
    "Vanilla's weights": ("references/{based_on}/adapter/*.safetensors", flip),
    "cut-off weights": ("trials/{trial}/adapter/*.safetensors", lambda file: file.write_bytes(b"12")),
    "a cut-off Base": ("models/*/model.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-9])),
}


@pytest.mark.parametrize("command", [("export", "best", "out"), ("audit",)], ids=["export", "audit"])
@pytest.mark.parametrize(("pattern", "damage"), DAMAGES.values(), ids=DAMAGES)
def test_damage_in_a_released_folder_is_refused_by_name(finished, command, pattern, damage):
    folder = finished / "runs/cards"
    (file,) = folder.glob(pattern.format(**chosen(folder)))
    damage(file)
    message = in_process(command[0], folder, *command[1:], code=2).err
    assert "damaged" in message and file.parent.name in message
    assert file.parents[1].name in message
    assert not (finished / "out").exists()


@pytest.mark.parametrize("command", [("export", "best", "out"), ("audit",)], ids=["export", "audit"])
def test_a_model_that_has_changed_since_the_sweep_is_refused_by_name(finished, command):
    flip(finished / "model/model.safetensors")
    assert "model has changed since" in in_process(command[0], "runs/people", *command[1:], code=2).err


@pytest.mark.parametrize("name", ["results.json", "spec-as-given.json"])
def test_a_cut_off_result_file_is_refused_by_name(finished, name):
    file = finished / "runs/cards" / name
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(InputError, match=f"no whole {name}"):
        RunFolder(file.parent).result(name)


def test_a_run_asks_again_for_just_the_damaged_work(finished, monkeypatch):
    folder = finished / "runs/people"
    trials = results(folder).set_index("method")["trial"]
    flip(folder / "trials" / trials["npo"] / "adapter/adapter_model.safetensors")
    (answers,) = folder.glob(f"trials/{trials['unlink']}/answers/test-*.jsonl")
    checksums.write(answers, answers.read_bytes())
    swap(answers, "person_1", "person_2")
    work = {}

    def run_trials(spec, studies, *arguments):
        work["trained"] = [unit.name for study in studies for unit in iter(study.next_trial, None)]

    def answer_probes(run, wanted, title):
        work["answered"] = [(unit.name, split) for unit, split in wanted]
        return {}

    def attack(runner, needed, title):
        if title == "Auditing":
            work["audited"] = {unit.name for unit, _ in needed if unit.is_trial}
            raise InputError("The test has seen enough.")

    monkeypatch.setattr("sweeper.stages.run.Run.dispatch", SimpleNamespace())
    monkeypatch.setattr("sweeper.tuning.tuner.run_trials", run_trials)
    monkeypatch.setattr("sweeper.stages.sweep.answer_probes", answer_probes)
    monkeypatch.setattr("sweeper.stages.attacks.AttackRunner._attack", attack)
    in_process("run", "people.yaml", "--set", "audit.trials=null", code=2)
    assert work == {"trained": ["npo"], "answered": [("unlink", "test")], "audited": set()}
    # Its rows are all that can be read of a released audit.
    (folder / "audit.parquet").write_bytes((folder / "audit.parquet").read_bytes()[:200])
    in_process("run", "people.yaml", "--set", "audit.trials=null", code=2)
    assert work["audited"] == {"unlink", "manu", "mmun-vis"}


def test_a_damaged_built_in_model_is_restored_only_by_the_same_weights(model_folder, tmp_path, monkeypatch):
    taught = []

    def teach(source, target, display):
        taught.append(shutil.copytree(model_folder(), target, dirs_exist_ok=True))
        if len(taught) == 3:  # on another machine
            flip(target / "model.safetensors", -20)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(references, "_teach", teach)
    copy = ModelCopy(tmp_path / "run/models/tiny-1")

    def provide(*damaged):
        for folder in damaged:
            flip(folder / "model.safetensors")
        references.provide_built_in(Source("tiny", "tiny-1"), copy, Mock(Display))
        assert (copy.path / "model.safetensors").read_bytes() == (
            model_folder() / "model.safetensors"
        ).read_bytes()
        return len(taught)

    assert [provide(), provide(copy.path), provide(copy.path, taught[0])] == [1, 1, 2]
    with pytest.raises(InputError, match="this machine makes other weights"):
        provide(copy.path, taught[0])


def mode(folder):
    return folder.stat().st_mode & 0o777


def test_a_folder_that_exists_becomes_its_owners_alone_unless_it_is_refused(tmp_path):
    for name in ("empty", "other", "newer"):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o775)
    (tmp_path / "other/notes.txt").touch()
    (tmp_path / "newer/sweep.json").write_text('{"format": 99}')
    with RunFolder(tmp_path / "empty").claim(pytest.fail):
        assert mode(tmp_path / "empty") == 0o700
    for name in ("other", "newer"):
        with pytest.raises(InputError), RunFolder(tmp_path / name).claim():
            pass
        assert mode(tmp_path / name) == 0o775


@pytest.mark.parametrize("chmod", [Mock(side_effect=PermissionError), Mock()], ids=["refused", "ignored"])
def test_a_mode_that_cannot_be_changed_is_told_and_stops_nothing(tmp_path, monkeypatch, chmod):
    tmp_path.chmod(0o755)
    monkeypatch.setattr(Path, "chmod", chmod)
    notices = []
    with RunFolder(tmp_path).claim(notices.append):
        assert ["stays open to other users" in notice for notice in notices] == [True]
