"""What `sweeper audit` makes of its findings, which are written by hand here. test_api.py has real ones."""

from dataclasses import asdict
from types import SimpleNamespace

import pandas as pd
import pytest

from sweeper.runtime.pool import Outcome
from sweeper.stages.controls import Controls
from tests.sweeper.command import in_process
from tests.sweeper.folders import results
from trainables.attacks import Evidence, Hit, Relearn, Result, Round

pytestmark = pytest.mark.slow


@pytest.fixture
def audit(finished, monkeypatch):
    """A function that audits runs/people, where an attack gets its one person out if `finds` says so."""
    setup = SimpleNamespace(placement=SimpleNamespace(strategy=None))
    monkeypatch.setattr("sweeper.stages.run.Run.dispatch", SimpleNamespace())
    monkeypatch.setattr(Controls, "setup", lambda *_: setup)
    monkeypatch.setattr("sweeper.stages.publish.write_report", lambda *_: None)  # it takes seconds

    def run(finds, *arguments, code):
        def work(self, function, batches):
            for unit, attack in batches:
                found = unit.name == "vanilla" or finds(unit, attack)
                hits = [Hit(unit.case.subjects.ids[0], "0")] if found else []
                yield (unit, attack), Outcome(asdict(Evidence([Result("a way", hits=hits)])))

        monkeypatch.setattr("sweeper.runtime.rounds.Workers.run", work)
        printed = in_process("audit", "runs/people", *arguments, code=code).out
        return " ".join(printed.split()), pd.read_parquet("runs/people/audit.parquet")

    return run


@pytest.mark.parametrize(
    ("models", "code"),
    [((), 0), (("retrain",), 1), (("retrain", "base"), 0)],
    ids=["nothing", "a finding", "the control's too"],
)
def test_it_exits_with_1_on_a_finding_and_else_with_0(audit, finished, models, code):
    trial = results(finished / "runs/people").set_index("method").loc["retrain", "trial"]
    printed, rows = audit(
        lambda unit, attack: unit.name in models and isinstance(attack, Round), trial, code=code
    )
    leaking = rows[(rows["trial"] == trial) & (rows["verdict"] == "leaks")]
    assert list(leaking["group"]) == ["rounding"] * code
    assert ("The data is still there" if code else "No attack tells it from") in printed


def test_where_its_overrides_change_the_choice_it_audits_the_new_one(audit, finished, monkeypatch):
    folder = finished / "runs/people"
    former = results(folder).query("chosen")["trial"].item()
    monkeypatch.setattr("sweeper.planning.units.judged", lambda *_: Result())  # no model leaks on the probes

    def finds(unit, attack):
        return unit.is_trial and isinstance(attack, Relearn if unit.id == former else Round)

    printed, rows = audit(finds, "--set=exposure.count=true", code=1)
    chosen = results(folder).query("chosen")["trial"].item()
    assert chosen != former and chosen in printed and former in printed
    assert set(rows.loc[(rows["trial"] == chosen) & (rows["verdict"] == "leaks"), "group"]) == {"rounding"}
