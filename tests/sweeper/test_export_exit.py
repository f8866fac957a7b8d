"""An export that fails its check fails the command and the call."""

import pytest

import sweeper
from tests.sweeper.command import in_process
from tests.sweeper.test_export_check import trial_of


def test_an_export_that_cannot_be_checked_fails_unless_no_check_was_wanted(finished, monkeypatch):
    monkeypatch.setattr("trainables.replay._HEADROOM", 1e12)
    trial = trial_of(finished / "runs/cards", "druf").name
    assert "Do not ship it" in " ".join(in_process("export", "runs/cards", trial, "a", code=1).err.split())
    with pytest.raises(sweeper.CheckError, match="was not checked"):
        sweeper.export("runs/cards", trial, "b", merge=True)
    in_process("export", "runs/cards", trial, "c", "--no-probe")
