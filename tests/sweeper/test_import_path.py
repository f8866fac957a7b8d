"""Files in the working folder that are named like Sweeper's packages or its libraries."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from ray import cloudpickle

import sweeper
from sweeper.runtime import import_path
from tests.sweeper.command import in_process

ROOT = Path(__file__).parents[2]


@pytest.fixture
def crowded(tmp_path, monkeypatch):
    """The working folder, with a plugin, and with files that fail when they are imported."""
    for name in ("analysis", "random", "ray", "search_spaces", "trainables", "yaml"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('the working folder hid {name}')")
    (tmp_path / "my_plugin.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return tmp_path


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, **options)
    return done.stdout.decode() + done.stderr.decode()


@pytest.mark.parametrize(
    ("start", "pythonpath"),
    [(["-m", "sweeper"], ""), (["-P", "-c", "from sweeper.__main__ import main; main()"], ".")],
    ids=["python -m sweeper", "the command in a Ray job"],
)
def test_the_command_imports_installed_modules_and_still_finds_a_plugin(crowded, start, pythonpath):
    options = ["--set", "plugins=[my_plugin, analysis.columns, no_such]"]
    output = python(*start, "plan", "demo", *options, env=os.environ | {"PYTHONPATH": pythonpath})
    assert "'no_such' cannot be imported" in output


def test_the_python_interface_does_too_and_leaves_the_callers_path_as_it_was(crowded, monkeypatch):
    (crowded / "sweeper.py").write_text("raise SystemExit('the working folder hid sweeper')")
    monkeypatch.syspath_prepend(crowded)
    with pytest.raises(sweeper.InputError, match="'no_such' cannot be imported"):
        sweeper.run("demo", "out", {"plugins": ["my_plugin", "analysis.columns", "no_such"]})
    assert sys.path[0] == str(crowded)


@pytest.mark.parametrize("pythonpath", ["", "."], ids=["a plain run", "a Ray job"])
def test_a_worker_does_too_although_ray_puts_the_folder_first(crowded, pythonpath):
    (crowded / "sweeper.py").write_text("raise SystemExit('the working folder hid sweeper')")
    hook = cloudpickle.dumps(import_path.worker_runtime_env()["worker_process_setup_hook"])
    for name in ("random", "ray", "yaml"):  # a worker has imported these before any hook runs
        (crowded / f"{name}.py").unlink()
    worker = (
        "import os, pickle, sys; pickle.load(sys.stdin.buffer)(); sys.path.insert(0, os.getcwd());"
        "import analysis, search_spaces, trainables, sweeper, my_plugin; print('imported')"
    )
    assert python("-P", "-c", worker, input=hook, env=os.environ | {"PYTHONPATH": pythonpath}) == "imported\n"


def test_a_worker_without_plugins_imports_nothing_from_it(crowded):
    hook = cloudpickle.dumps(import_path.worker_runtime_env(has_plugins=False)["worker_process_setup_hook"])
    worker = "import os, pickle, sys; pickle.load(sys.stdin.buffer)(); sys.path.insert(0, os.getcwd())"
    assert "No module named 'my_plugin'" in python("-P", "-c", f"{worker}; import my_plugin", input=hook)


def test_rays_processes_do_not_get_the_folder_on_their_pythonpath(crowded, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([".", "plugins", str(crowded)]))
    assert import_path.pythonpath_for_ray() == "plugins"


def test_a_source_tree_that_sweeper_runs_from_stays_first(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.syspath_prepend(ROOT)
    with import_path.working_folder_last():
        assert sys.path[0] == str(ROOT)
    assert import_path.worker_runtime_env() == {}


def test_a_sweep_ends_well_although_its_working_folder_has_gone(tmp_path, monkeypatch):
    job = tmp_path / "job"
    job.mkdir()

    def finish(*arguments):
        job.rmdir()
        return Mock(cases=[], failed=False)

    monkeypatch.setattr("sweeper.stages.sweep.run_sweep", finish)
    done = in_process("run", "demo", "--out", tmp_path / "run", cwd=job)
    assert str(tmp_path / "run/report.html") in done.out
