"""The Python interface and the commands' hints, on finished sweeps."""

import html
import re
import shlex

import pandas as pd
import pytest
import yaml

import sweeper
from tests.sweeper.command import in_process
from tests.sweeper.forking import forking_env


def test_plan_lists_the_runs_with_their_cost_and_passes_its_notes_on(finished):
    spec = yaml.safe_load((finished / "cards.yaml").read_text())
    spec["benchmark"]["data"] = "elsewhere"
    with pytest.warns(UserWarning, match="elsewhere is not here") as caught:
        table = sweeper.plan(spec, {"seeds": [3], "methods": {"ga": {"steps": [2, 4]}}})
    assert {warning.filename for warning in caught} == {__file__}
    assert list(table["method"]) == ["base", "vanilla", "ga", "ga"]
    assert table.query("method == 'ga'")[["seed", "steps"]].to_numpy().tolist() == [[3, 2], [3, 4]]
    assert table.attrs["cost"]["unlearning_steps"] == 6
    assert not list(finished.glob(".spec-*"))


def test_answers_gives_a_table_and_warns_without_the_data(finished, capsys):
    assert len(sweeper.answers("runs/cards").query("leaks_after")) == 3
    (finished / "people").rename(finished / "moved")
    with pytest.warns(UserWarning, match="not known without the data"):
        table = sweeper.answers("runs/people", split="validation")
    assert table["after"].notna().all()
    assert table["leaks_after"].isna().all()
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
def test_export_returns_the_folder_and_warns_of_an_adapter(finished):
    with pytest.warns(UserWarning) as caught:
        folder = sweeper.export("runs/people", "best", "adapter")
    assert any("can be taken off again" in str(warning.message) for warning in caught)
    assert (folder / "adapter_config.json").exists()


@pytest.mark.slow
def test_audit_returns_the_rows_of_the_trials_asked_for(finished, monkeypatch):
    for name, value in forking_env().items():
        monkeypatch.setenv(name, value)
    released = pd.read_parquet("runs/people/audit.parquet")
    (trial,) = set(released.query("method == 'npo'")["trial"])
    table = sweeper.audit("runs/people", trial[:6])
    assert (set(table["trial"]), set(table["control_model"])) == ({trial}, {"retrain"})
    assert "leaks" in set(table["verdict"]) and "weights" in set(table["group"]) - set(released["group"])
    # The named trial is attacked anew, and the others keep their released rows.
    others = [
        each[each["trial"] != trial] for each in (pd.read_parquet("runs/people/audit.parquet"), released)
    ]
    pd.testing.assert_frame_equal(*(each[released.columns].reset_index(drop=True) for each in others))
    with pytest.raises(sweeper.InputError, match="only `audit`, `exposure` and `resources`"):
        sweeper.audit("runs/people", overrides={"seeds": [1]})


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (sweeper.plan, ["cards.yaml", {"sedes": [1]}], "Did you mean 'seeds'"),
        (sweeper.plan, ["cards.yaml", None, None, 0], "gpu_memory is 0"),
        (sweeper.audit, ["people"], "not a run folder"),
        (sweeper.answers, ["runs/cards", 3], "an id as text"),
        (sweeper.export, ["runs/cards", "best", "people"], "not an empty folder"),
        (sweeper.export, ["runs/cards", "best", "cards.yaml/model"], "cards.yaml: File exists"),
    ],
)
def test_bad_input_raises_input_error(finished, function, arguments, cause):
    with pytest.raises(sweeper.InputError, match=cause):
        function(*arguments)


@pytest.mark.slow
def test_hints_name_the_folder_as_a_shell_reads_it(finished, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *arguments, **options: pytest.fail("Ray was started."))

    def hinted_folders(text):
        return {
            shlex.split(words)[0] for words in re.findall(r"sweeper (?:ui|answers|export) ([^<\n]+)", text)
        }

    def in_report(folder):
        (hint,) = re.findall(r"<code>(sweeper export [^<]+)", (folder / "report.html").read_text())
        return hinted_folders(html.unescape(hint))

    folder = (finished / "runs/cards").rename(finished / "it's $mine")
    printed = in_process("run", "cards.yaml", "--out", folder).out
    assert printed.count("sweeper ") == 3
    assert hinted_folders(printed) == {folder.name}
    assert in_report(folder) == {str(folder)}
    moved = folder.rename(finished / "moved again")
    in_process("report", moved)
    assert in_report(moved) == {str(moved)}


def test_an_error_in_the_data_names_the_command_that_checks_it(finished):
    (finished / "people/dataset/person_2/finetune_VQA.json").write_text("[")
    (hint,) = re.findall("`sweeper (data check .*)`", in_process("plan", "people.yaml", code=2).err)
    assert "finetune_VQA.json" in in_process(*shlex.split(hint), code=2).out
