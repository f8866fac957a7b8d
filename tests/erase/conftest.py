import pytest

from sweeper.erasing.model_folder import weights_hash
from sweeper.erasing.options import Options
from sweeper.erasing.request import read_request
from tests.erase.desk import Desk
from tests.erase.folders import changed_copy
from trainables.benchmarks.erase.ledger import RULES


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


@pytest.fixture
def first(desk, model_folder, monkeypatch):
    """The options of a first request, in the desk's folder."""
    desk.write()
    monkeypatch.chdir(desk.folder)
    changed_copy(model_folder(), desk.folder / "tuned", 0.01)
    return {"model": "tuned", "base": str(model_folder()), "data": "train.jsonl", "people": "people.csv"}


@pytest.fixture
def erased(desk, first):
    """A folder whose first request, for c1, is over."""
    path = desk.folder / "erased"
    pending = read_request(Options(["c1"], **first, budget="3"), path)
    changed_copy(desk.folder / "tuned", path / "model", 0.01)
    pending.request.status, pending.request.model_after = "erased", weights_hash(path / "model")
    pending.request.rules = RULES
    desk.ledger = pending.ledger.before(1)
    pending.request.hashes = desk.task("c1").hashes
    pending.save()
    return path
