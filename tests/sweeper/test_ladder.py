"""The order in which a ladder opens its settings, and where its budget stops it."""

from types import SimpleNamespace

import pandas as pd
import pytest

from analysis.front import min_utility
from sweeper.planning.units import Case
from sweeper.spec.loading import load_spec
from sweeper.store.folder import RunFolder
from sweeper.tuning.ladder import Ladder
from sweeper.tuning.opening import open_study
from tests.sweeper.test_studies import end
from trainables.errors import InputError
from trainables.methods.finetune import Finetune
from trainables.models.source import Source

LADDER = ["search.algorithm=ladder", "methods={ga: {steps: [30, 10, 20], batch_size: [1, 2]}}"]


@pytest.fixture
def start(task, tmp_path, monkeypatch):
    """A function that starts a ladder on one folder. It runs by a clock that the test sets."""
    case = Case("cards", task, Source("m", "v"), Finetune(), RunFolder(tmp_path))
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("sweeper.tuning.ladder.time", SimpleNamespace(monotonic=lambda: clock.now))

    def start(*overrides):
        spec = load_spec("demo", [*LADDER, *overrides])
        study = open_study(spec, case, spec.spaces[0], [0], {})
        ladder = Ladder(spec, [study])
        ladder.start()
        return ladder, study, clock

    return start


def opened(study):
    return [(method.steps, method.batch_size) for method in study.settings]


def test_the_first_values_of_each_list_come_first(start):
    ladder, study, _ = start()
    assert opened(study) == [(30, 1)]
    assert ladder.climb() and opened(study)[1:] == [(30, 2), (10, 1)]
    assert ladder.climb() and ladder.climb() and not ladder.climb()
    assert len(set(opened(study))) == 6


def test_a_number_of_runs_cuts_a_rung_short(start):
    ladder, study, _ = start("search.trials=2")
    assert ladder.climb() and not ladder.climb()
    assert study.remaining == 2


@pytest.mark.parametrize(("took", "goes_on"), [(24, True), (26, False), (500, False)])
def test_a_rung_is_opened_only_if_the_time_should_last(start, took, goes_on):
    ladder, study, clock = start("search.seconds=100")
    clock.now = took
    assert study.remaining == 1 and ladder.climb() == goes_on


def test_a_second_run_keeps_what_the_first_began_and_goes_on_from_there(start):
    ladder, study, _ = start("search.trials=2")
    ladder.climb()
    for unit in study.units:
        end(unit)
    ladder, study, _ = start()
    assert len(study.units) == 2 and study.remaining == 0
    assert ladder.climb() and opened(study)[2:] == [(10, 1)]


@pytest.mark.parametrize(("utility", "goes_on"), [(0.9, True), (0.96, False)])
def test_a_retraining_climbs_only_while_it_misses_the_floor(start, utility, goes_on):
    ladder, study, _ = start("methods={retrain: {epochs: [1, 3]}}", "select.utility_floor=0.95")
    (unit,) = study.units
    end(unit.vanilla)
    end(unit, utility=utility)
    assert ladder.climb() == goes_on


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*LADDER, "select.by=leak"], "needs select.by: exposure"),
        ([*LADDER, "methods.ga.lr={loguniform: [1e-4, 1e-3]}"], "a ladder cannot sample"),
        (["search.seconds=60"], "needs algorithm ladder"),
    ],
)
def test_what_a_ladder_cannot_do_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load_spec("demo", overrides)


def test_the_floor_does_not_sink_with_each_request():
    rows = pd.DataFrame(
        {"method": ["vanilla"], "seed": [0], "val_utility": [0.96], "val_first_utility": [1.0]}
    )
    assert min_utility(rows, 0.95) == pytest.approx(0.95)
