import io
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

from sweeper.store import storage
from sweeper.store.checkpoints import Checkpoints, Snapshot
from sweeper.store.trial_folder import Record, TrialFolder
from tests.trainables.training import leaking, short, trained
from trainables.data.embedded import Embedded
from trainables.data.pictures import Picture
from trainables.distributed.strategy import Strategy
from trainables.example import Example
from trainables.methods.ascent.ga import GA
from trainables.training.gradients import flat
from trainables.training.loop import train

LAYOUT = (1, 2, False, {"zero_optimization": {"overlap_comm": True}}, None)
RECORD = Record(method="ga", params={}, seed=0, started=0, curves=[{"step": 1, "loss": 0.1}])


@pytest.fixture
def folder(tmp_path):
    return TrialFolder(tmp_path / "trial")


def round_trip(folder, state):
    Checkpoints(folder).save(Snapshot(LAYOUT, RECORD, state))
    return Checkpoints(folder).latest(LAYOUT)


@dataclass(frozen=True, slots=True)
class Weighted(Example):
    weight: float = 1


def test_a_checkpoint_gives_back_examples_pictures_tuples_and_tensors_exactly(folder):
    pictures = Picture("a", Path("a.png"), (1, 2, 3, 4), 0.5), Embedded("b", Path("b"), cell=(3, "image", 1))
    rows = [Example("1", pictures, "Who?", "Zoë \udc80", ((0, 1), (2, 3))), Weighted("2", (), "?", weight=3)]
    values = {
        "rows": rows,
        (1, "key"): [0.1 + 0.2, float("inf"), 2**70, None, True],
        rows[0]: ["tensor", "0"],
    }
    tensors = [
        torch.randn(3, 2).T,
        torch.tensor(2.0),
        torch.ones(2, dtype=torch.bfloat16),
        torch.arange(3) > 0,
    ]

    snapshot = round_trip(folder, {"values": values, "tensors": tensors})
    assert (snapshot.record, snapshot.state["values"]) == (RECORD, values)
    torch.testing.assert_close(snapshot.state["tensors"], tensors, atol=0, rtol=0)
    # Equality ignores where a picture lies.
    file, embedded = snapshot.state["values"]["rows"][0].pictures
    assert (file.path, type(embedded), embedded.cell) == (Path("a.png"), Embedded, (3, "image", 1))


class LeavesMarker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickled_checkpoint_is_ignored_and_never_unpickled(folder, tmp_path):
    marker, pickled = tmp_path / "marker", io.BytesIO()
    torch.save({"layout": LAYOUT, "record": RECORD.model_dump(), "state": LeavesMarker(marker)}, pickled)
    storage.write(
        folder.checkpoint, storage.add_checksum(pickled.getvalue())
    )  # as the first release wrote it
    assert Checkpoints(folder).latest(LAYOUT) is None
    assert not marker.exists()
    torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    assert marker.exists()


def test_a_checkpoint_with_a_class_that_no_longer_exists_is_ignored(folder, monkeypatch):
    assert round_trip(folder, {"row": Weighted("1", (), "?")})
    monkeypatch.setattr("trainables.training.serialization.subclasses", lambda base: [base])
    assert Checkpoints(folder).latest(LAYOUT) is None


@pytest.mark.parametrize(
    "value",
    [
        random.Random(0),
        defaultdict(list),
        dict.fromkeys("ab", []),  # noqa: RUF024
        torch.ones(2).split(1),
        torch.ones(2, requires_grad=True),
        torch.ones(2).to_sparse(),
    ],
    ids=["object", "subclass", "one list twice", "views of one tensor", "parameter", "sparse"],
)
def test_state_that_would_not_come_back_the_same_replaces_the_checkpoint_with_none(value, folder):
    assert round_trip(folder, {"value": 1})
    with pytest.warns(UserWarning, match="ga cannot resume from checkpoints"):
        assert round_trip(folder, {"value": value}) is None


def test_a_method_whose_state_cannot_be_stored_trains_to_the_same_weights(folder, llava, task):
    class Shuffling(GA):
        def draw(self, context, step):
            generator = context.state.setdefault("generator", random.Random(0))
            return replace(super().draw(context, step), forget=generator.sample(context.forget, 2))

    method = Shuffling(**short("ga").resolved())
    expected, _ = trained(llava, method, task)
    llava.adapters.use([])
    with pytest.warns(UserWarning, match="a Random cannot be stored"):
        for progress in train(llava, method, leaking(task), Strategy()):
            assert round_trip(folder, state := progress.state()) is None
    assert torch.equal(flat(llava.adapters.trained.named(state["engine"]["weights"]).values()), expected)
