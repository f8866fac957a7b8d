"""A folder that the user names is written whole, and a killed writer leaves no copy behind."""

import shutil
import signal
import subprocess
import sys

import pytest

from tests.sweeper.command import until
from trainables.errors import InputError
from trainables.files import new_folder

WRITER = """
import pathlib, signal, sys
from trainables import files
if sys.argv[2] == "machine":
    files._REMOVE_AFTER_US = ""  # it stops with the machine
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
with files.new_folder(pathlib.Path(sys.argv[1])) as staging:
    (staging / "model.safetensors").write_text("weights")
    (staging / "config.json").write_text("{}")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(params=["new", "empty"])
def target(request, tmp_path):
    target = tmp_path / "my $model [1]"
    if request.param == "empty":
        target.mkdir()
    return target


@pytest.fixture
def writer(target, stops):
    """A process that has written a model, and not yet put it in its place."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, target, stops], **pipes) as process:
        assert process.stdout.readline()
        yield process


@pytest.mark.parametrize("stops", ["process"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_killed_writer_leaves_nothing(writer, target, tmp_path, number):
    assert list(tmp_path.rglob("model.safetensors"))
    writer.send_signal(number)
    until(lambda: not [*tmp_path.glob("*.unfinished-*"), *target.glob("*.unfinished-*")], seconds=60)
    assert list(tmp_path.rglob("*")) in ([], [target])


@pytest.mark.parametrize("stops", ["machine"])
def test_what_a_stopped_machine_leaves_is_in_plain_sight_and_goes_with_the_next_run(writer, target, tmp_path):
    writer.kill()
    writer.wait()
    (note,) = tmp_path.rglob("UNFINISHED.txt")
    assert "unfinished" in note.parent.name and note.parent.stat().st_mode & 0o077 == 0
    assert not list(tmp_path.rglob(".*"))
    assert not (note.parent / "config.json").exists() and not (target / "config.json").exists()
    users = target.with_name(f"{target.name}.unfinished-notes")
    users.mkdir()
    with new_folder(target) as staging:
        (staging / "new").touch()
    assert set(tmp_path.rglob("*")) == {target, target / "new", users}


def test_a_writer_whose_files_another_has_removed_publishes_nothing(target):
    with pytest.raises(InputError, match="Another command"), new_folder(target) as staging:
        shutil.rmtree(staging.parent)
        staging.mkdir(parents=True)  # as save_pretrained does
        (staging / "config.json").touch()
    assert not (target / "config.json").exists()
