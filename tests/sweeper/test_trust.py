"""No command runs code that a folder names, unless the user has consented to it."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

import sweeper
from sweeper import api
from sweeper.spec.loading import load_spec
from sweeper.store import checksums
from sweeper.store.folder import RunFolder
from sweeper.store.model_copy import ModelCopy
from sweeper.store.trust import note_sweep, require_consent, require_consent_to_request
from tests.sweeper.command import in_process
from trainables.errors import InputError
from trainables.files import user_config

SAVED, RUN = "spec-as-given.json", Path("runs/people")
COMMANDS = {"answers": ["best"], "audit": [], "export": ["best", "exported", "--no-probe"]}


@pytest.fixture(autouse=True)
def new_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    yield
    for name in [name for name in sys.modules if name.startswith("sweeper_plugin_")]:
        del sys.modules[name]


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "ran"


@pytest.fixture
def write_code(marker):
    """A function that writes a Python file, which leaves the marker when it runs."""

    def write(file, comment=""):
        file = Path(file).absolute()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"open({str(marker)!r}, 'w').close()  # {comment}\n")
        return file

    return write


def name_in(folder, file, plugins=(), **model):
    """Edit one of a folder's files, checksum and all, to name plugins or to change its model."""
    stored = json.loads((folder / file).read_bytes())
    if file == SAVED:
        stored["spec"] |= {"plugins": list(plugins), "models": [{"name": "./model"} | model]}
    else:
        (entry,) = stored["models"].values()
        entry["plugins"] = list(plugins)
        entry["settings"] |= model
    checksums.write(folder / file, json.dumps(stored))


def made_by_user(*plugins, **model):
    """Leave in the folder and in the user's record what `sweeper run` leaves."""
    models = json.dumps([{"name": "./model"} | model])
    spec = load_spec("people.yaml", [f"plugins={json.dumps(plugins)}", f"models={models}"])
    name_in(RUN, SAVED, plugins, **model)
    for file in ("sweep.json", "results.json"):
        name_in(RUN, file, spec.plugins, **model)
    folder = RunFolder.at(RUN)
    with folder.claim():
        note_sweep(folder, spec)


def refusal(folder=RUN):
    try:
        require_consent(RunFolder.at(folder), trust_code=False)
    except InputError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("file", [SAVED, "results.json", "sweep.json"])
@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_refuses_a_plugin_from_each_file(finished, write_code, marker, command, file):
    plugin = write_code("theirs.py")
    name_in(RUN, file, [str(plugin)])
    error = in_process(command, RUN, *COMMANDS[command], code=2).err
    assert f"{file} names the plugin {plugin}" in error and "--trust-code" in error
    with pytest.raises(sweeper.InputError, match="trust_code=True"):
        getattr(sweeper, command)(RUN, *COMMANDS[command][:2])
    assert not marker.exists() and not list(finished.glob("exported*"))


def test_commands_that_need_no_code_neither_ask_nor_run_it(finished, write_code, marker):
    for file in (SAVED, "results.json", "sweep.json"):
        name_in(RUN, file, [str(write_code("theirs.py"))])
    in_process("status", RUN)
    assert len(sweeper.front(RUN))
    assert not marker.exists()


def test_consent_is_given_once_and_holds_for_that_content_alone(finished, write_code, marker):
    name_in(RUN, SAVED, [write_code("theirs.py").name])
    in_process("answers", RUN, "best", "--trust-code")
    assert marker.exists()
    assert len(sweeper.answers(RUN))
    write_code("theirs.py", "a second version, unpacked over the first")
    assert "theirs.py" in refusal()
    assert len(sweeper.answers(RUN, trust_code=True))


def test_a_folder_without_code_needs_nothing_and_leaves_no_record(finished, tmp_path):
    in_process("answers", RUN, "best")
    assert not (tmp_path / "config").exists()


@pytest.mark.parametrize("changes", ["", "edit", "move", "copy", "move edit", "edit move", "edit use copy"])
def test_the_users_own_folder_keeps_working(finished, write_code, tmp_path, monkeypatch, changes):
    write_code("mine.py")
    write_code("model/own.py")
    made_by_user("./mine.py", trust_remote_code=True)
    for change in changes.split():
        if change == "edit":
            write_code("mine.py", "edited")
            write_code("model/own.py", "edited")
        elif change == "use":
            assert refusal() == ""
        else:
            (shutil.move if change == "move" else shutil.copytree)(finished, tmp_path / "elsewhere")
            monkeypatch.chdir(tmp_path / "elsewhere")
    assert refusal() == ""


def test_a_copy_that_comes_back_with_other_code_is_refused(finished, write_code, tmp_path):
    write_code("mine.py")
    made_by_user("./mine.py")
    shutil.copytree(finished, tmp_path / "returned")
    write_code(tmp_path / "returned/mine.py", "theirs")
    assert str(tmp_path / "returned/mine.py") in refusal(tmp_path / "returned" / RUN)


def test_the_users_folder_is_refused_to_another_user_and_once_it_names_other_code(
    finished, write_code, tmp_path, monkeypatch
):
    write_code("mine.py")
    made_by_user("./mine.py")
    name_in(RUN, SAVED, ["./mine.py", write_code("other.py", "other").name])
    assert "other.py" in refusal() and "mine.py" not in refusal()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another user"))
    assert "mine.py" in refusal()


def test_a_folder_on_an_object_store_is_held_to_the_same(finished, write_code, monkeypatch):
    store = SubTreeFileSystem(str(finished), LocalFileSystem())
    monkeypatch.setattr("sweeper.store.storage._file_system", lambda root: store)
    address = f"s3://{RUN}"
    plugin = write_code("mine.py")
    name_in(RUN, SAVED, [str(plugin)])
    assert str(plugin) in refusal(address)
    load_spec("people.yaml", [f"plugins={plugin}"])
    write_code("mine.py", "edited")
    assert refusal(address) == ""


def test_a_ray_jobs_plugin_is_known_in_the_next_jobs_working_folder(
    finished, write_code, tmp_path, monkeypatch
):
    write_code("mine.py")
    made_by_user("./mine.py")
    shared = shutil.move(RUN, tmp_path / "shared")
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "next job"))
    shutil.rmtree(finished)
    assert refusal(shared) == ""
    write_code("mine.py", "someone else's")
    assert "next job/mine.py" in refusal(shared)


def test_a_module_is_looked_at_without_importing_its_package(finished, write_code, marker, monkeypatch):
    write_code("lib/their_package/__init__.py")
    write_code("lib/their_package/part.py")
    monkeypatch.syspath_prepend(finished / "lib")
    name_in(RUN, SAVED, ["their_package.part"])
    assert "their_package.part" in refusal()
    require_consent(RunFolder.at(RUN), trust_code=True)
    assert refusal() == ""
    write_code("lib/their_package/part.py", "changed")
    assert "their_package.part" in refusal()
    assert not marker.exists()


def test_consent_to_one_module_does_not_cover_its_neighbours(finished):
    made_by_user("json.decoder")
    name_in(RUN, SAVED, ["json.tool"])
    assert "json.tool" in refusal()


@pytest.mark.parametrize("file", [SAVED, "results.json"])
@pytest.mark.parametrize("flag", [True, "yes", 1])
def test_a_models_own_code_is_refused(finished, write_code, file, flag):
    code = write_code("model/own.py")
    assert refusal() == ""
    name_in(RUN, file, trust_remote_code=flag)
    assert str(code) in refusal()


def test_the_manifests_flag_counts_for_the_specs_model(finished, write_code):
    code = write_code("model/own.py")
    name_in(RUN, "results.json", name=str(finished / "gone"), trust_remote_code=True)
    assert str(code) in refusal()


def test_code_that_a_model_takes_from_elsewhere_is_refused(finished, write_code):
    (finished / "model/tokenizer_config.json").write_text(
        '{"auto_map": {"A": ["they/repo--code.Own", null]}}'
    )
    code = write_code("base/own.py")
    (finished / "adapter").mkdir()
    (finished / "adapter/adapter_config.json").write_text('{"base_model_name_or_path": "./base"}')
    name_in(RUN, SAVED, trust_remote_code=True)
    assert "they/repo--code.Own" in refusal()
    name_in(RUN, SAVED, name="./adapter", trust_remote_code=True)
    assert str(code) in refusal()


def test_a_hub_models_code_is_known_by_its_revision(finished):
    made_by_user(name="some/model", revision="abc", trust_remote_code=True)
    assert refusal() == ""
    name_in(RUN, "results.json", revision="refs/pr/7")
    assert "some/model at refs/pr/7" in refusal()


def test_a_built_in_model_that_has_gained_code_is_damaged(finished, write_code):
    (folder,) = finished.glob("runs/cards/models/*")
    RunFolder.at("runs/cards").upgrade_to_read()
    assert ModelCopy(folder).is_intact()
    write_code(folder / "own.py")
    ModelCopy(folder).seal(checksums.of_folder(folder))
    assert not ModelCopy(folder).is_intact()


def test_a_name_cannot_rewrite_the_refusal(finished):
    name_in(RUN, SAVED, ["a\x1b[2K\rb.py"])
    assert "a?[2K?b.py" in refusal()


def test_a_home_that_cannot_be_written_stops_no_command(finished, write_code, tmp_path):
    (tmp_path / "config").touch()
    write_code("mine.py")
    made_by_user("./mine.py")
    assert "mine.py" in refusal()
    require_consent(RunFolder.at(RUN), trust_code=True)


def test_the_users_configuration_is_private(tmp_path):
    assert user_config() == tmp_path / "config/sweeper"
    assert user_config().stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("as_bytes", [False, True])
def test_erase_refuses_even_a_dry_run(tmp_path, write_code, marker, as_bytes):
    write_code(tmp_path / "erased/theirs.py")
    (tmp_path / "erased/erase.yaml").write_text(
        yaml.safe_dump({"plugins": b"theirs.py" if as_bytes else "theirs.py"})
    )
    command = "erase", "--out", tmp_path / "erased", "--forget=c1", "--dry-run"
    assert "--trust-code" in in_process(*command, code=2).err
    assert not marker.exists()
    assert "--trust-code" not in in_process(*command, "--trust-code", code=2).err  # it has no ledger


def test_what_an_erasures_options_name_is_the_users_own(tmp_path, write_code):
    folder = RunFolder(tmp_path / "erased")
    document = {"plugins": [str(write_code(tmp_path / "mine.py"))]}
    require_consent_to_request(folder, document, trust_code=False)
    folder.local.mkdir()
    (folder.local / "erase.yaml").write_text(yaml.safe_dump(document))
    write_code(tmp_path / "mine.py", "edited")
    assert refusal(folder.local) == ""


def test_an_erasures_flag_counts_for_whichever_model_it_starts_from(tmp_path, write_code):
    folder = RunFolder(tmp_path / "erased")
    code = write_code(folder.local / "model/own.py")
    model = {"name": "cache/before-request-2", "trust_remote_code": True}
    (folder.local / "erase.yaml").write_text(yaml.safe_dump({"models": [model]}))
    assert str(code) in refusal(folder.local)
    require_consent(folder, trust_code=True)
    require_consent_to_request(folder, {"models": [model | {"name": "cache/before-request-3"}]}, False)
    other = write_code(tmp_path / "other/own.py", "other")
    with pytest.raises(InputError, match="other/own"):
        require_consent_to_request(folder, {"models": [model | {"name": str(other.parent)}]}, False)


def test_the_python_interface_passes_erases_options_on(tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr(api, "run_command", lambda *arguments: given.extend(arguments))
    (tmp_path / "evidence.json").write_text("{}")
    sweeper.erase(tmp_path, "c1", trust_code=True, dtype="bf16", ledger_key=Path("key"), reference="T 7")
    assert {"--trust-code", "--dtype=bf16", "--ledger-key=key", "--reference=T 7"} <= set(given)
