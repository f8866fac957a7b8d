"""An erasure folder outlasts a kill, and notices when the user's old model has changed."""

import os
import shutil
from itertools import count

import pytest

from sweeper.erasing.closing import closing, finish_stopped
from sweeper.erasing.model_folder import files_hash, keep_copy, weights_hash
from sweeper.erasing.options import Options
from sweeper.erasing.records import add_record, write_summary
from sweeper.erasing.request import read_request
from sweeper.store import storage
from tests.erase.folders import changed_copy, contents, evidence, person
from tests.sweeper.command import in_process
from trainables.errors import InputError


def close_second(pending):
    """Write a second request's results as the command does."""
    request = pending.request
    with closing(pending.path) as draft:
        changed_copy(pending.kept_start, draft / "model", 0.01)
        request.status, request.model_after = "erased", weights_hash(draft / "model")
        found = evidence(person("c1"), person("c2", 2), request=2, model_sha256=request.model_after)
        add_record(found, request, pending.path, draft)
        write_summary(found, draft)
        storage.write(draft / "ledger.json", pending.ledger.sealed())


def begin_second(folder):
    pending = read_request(Options(["c2"]), folder)
    keep_copy(pending.start, pending.kept_start)
    pending.save()
    return pending


class Killed(BaseException):
    pass


def kill_after(changes, patched):
    """Let so many files be moved or removed. After that nothing is, not even by a clean-up."""
    done = count()

    def limited(function):
        def call(*arguments, **options):
            if next(done) >= changes:
                raise Killed
            return function(*arguments, **options)

        return call

    for name in ("rename", "replace", "unlink", "rmdir"):
        patched.setattr(os, name, limited(getattr(os, name)))


def test_a_request_that_is_killed_at_any_step_goes_on_without_its_cache(erased, monkeypatch):
    outcomes = set()
    for changes in count():
        folder = shutil.copytree(erased, erased.with_name(f"killed-{changes}"))
        pending = begin_second(folder)
        try:
            with monkeypatch.context() as patched:
                kill_after(changes, patched)
                close_second(pending)
            break
        except Killed:
            shutil.rmtree(folder / "cache")
        finish_stopped(folder, dry_run=False)
        pending = read_request(Options(), folder)
        outcomes.add(pending.request.status)
        if pending.request.status == "open":
            assert pending.start == folder / "model" and not (folder / "evidence").exists()
        else:
            assert pending.has_its_model() and (folder / "evidence/2/c2.html").exists()
        assert list(folder.rglob("*.safetensors")) == [folder / "model/model.safetensors"]
    assert outcomes == {"open", "erased"}


def test_a_failed_export_leaves_the_folder_as_it_was(erased):
    before = contents(erased)
    with pytest.raises(OSError), closing(erased) as draft:
        changed_copy(erased / "model", draft / "model", 1)
        raise OSError
    assert contents(erased) == before


def test_a_dry_run_does_not_finish_a_killed_request(erased):
    storage.write(erased / "closing/ledger.json", (erased / "ledger.json").read_bytes())
    before = contents(erased)
    assert "not yet in place" in in_process("erase", "--forget=c2", "--dry-run", code=2).err
    assert contents(erased) == before


def test_a_ledger_from_before_the_request_closed_goes_on_from_its_model(erased):
    pending = begin_second(erased)
    backup = (erased / "ledger.json").read_bytes()
    close_second(pending)
    (erased / "ledger.json").write_bytes(backup)
    shutil.rmtree(erased / "cache")
    assert read_request(Options(), erased).start == erased / "model"


@pytest.fixture
def over(desk, erased):
    """The erased folder with its evidence, and a function that gives it another first model."""
    write_summary(evidence(person("c1"), model_sha256=weights_hash(erased / "model")), erased)

    def with_first_model(files, recorded=None):
        shutil.rmtree(desk.folder / "tuned")
        for name, content in files.items():
            storage.write(desk.folder / "tuned" / name, content)
        pending = read_request(Options(), erased)
        pending.request.model_before = (recorded or weights_hash)(desk.folder / "tuned")
        pending.save_ledger()

    return with_first_model


def listed_for_deletion(printed):
    return printed.out.partition("must still delete")[2]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["model.safetensors"], "model.safetensors"),
        (["adapter_model.safetensors"], "adapter_model.safetensors"),
        (["adapter_model.bin"], "adapter_model.bin"),
        (["adapter_model.safetensors", "non_lora_trainables.bin"], "non_lora_trainables.bin"),
    ],
)
def test_new_weights_at_the_first_path_are_neither_called_erased_nor_listed(desk, over, old, new):
    over(dict.fromkeys(old, b"old"))
    assert read_request(Options(["c2"], model="tuned"), desk.folder / "erased").request.number == 2
    (desk.folder / "tuned" / new).write_bytes(b"new")
    for id_ in ("c1", "c2"):
        refused = in_process("erase", "--model=tuned", f"--forget={id_}", code=2)
        assert "now holds other weights" in refused.err and "Erased already" not in refused.out + refused.err
    printed = in_process("erase", "--forget=c1")
    assert "now holds other weights" in printed.out and "tuned" not in listed_for_deletion(printed)


def test_the_erased_model_at_the_first_path_is_not_listed(desk, erased, over):
    shutil.copy(erased / "model/model.safetensors", desk.folder / "tuned")
    printed = in_process("erase", "--model=tuned", "--forget=c1")
    assert "other weights" not in printed.out and "tuned" not in listed_for_deletion(printed)


def test_pickled_weights_that_an_old_ledger_left_out_are_not_called_new(desk, erased, over):
    over({"adapter_model.bin": b"old"}, lambda folder: None)
    printed = in_process("erase", "--model=tuned", "--forget=c1")
    assert "has no hash of" in printed.out and "tuned" not in listed_for_deletion(printed)
    files = {"adapter_model.safetensors": b"a", "mm_projector.bin": b"b"}
    over(files, lambda folder: files_hash([folder / "adapter_model.safetensors"]))
    assert read_request(Options(model="tuned"), erased).has_start


def test_the_old_model_is_refused_as_a_start(desk, erased):
    shutil.rmtree(erased / "model")
    with pytest.raises(InputError, match="is not the model that request 1 wrote"):
        read_request(Options(["c2"], model="tuned"), erased)
