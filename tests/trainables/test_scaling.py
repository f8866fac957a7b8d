"""A run's scaled models equal the plain computation, and the tracer finds the good ones on made-up curves."""

import random

import numpy as np
import pytest
import torch

from analysis.compare import hypervolume
from tests.plain import Plain
from tests.trainables.test_given_adapters import KINDS, save_adapter
from trainables.models.export import write_merged
from trainables.models.lora import Lora
from trainables.models.source import Source
from trainables.scaling.files import write_scaled
from trainables.scaling.points import END, ScaleAndStop, Scores, attained
from trainables.scaling.tracing import MAX_SCORED, ScaleSearch, Tracing

VANILLA = Scores(0.9, 1.0)
STOPS = [0.25, 0.5, 0.75, 1.0]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["adapter", "fade", "full weights"])
def test_a_scaled_change_lies_on_the_line_from_vanilla_to_the_trial(kind, llava, model_folder, tmp_path):
    base = model_folder()
    vanilla = save_adapter(base, tmp_path / "vanilla", KINDS["patterns"]())
    llava.adapters.use([vanilla])
    lora = None if kind == "full weights" else Lora(2, 4, noise=0.05)
    trained = llava.adapters.start(llava.family.linear["language"], lora, 0.6 if kind == "fade" else 1)
    for weight in trained.weights:
        weight.data.add_(0.05 * torch.randn_like(weight))
    llava.adapters.save(tmp_path / "trial", "x")

    def merged(*changes):
        write_merged(
            Source("x", "x", base), [vanilla, *changes], out := tmp_path / f"{changes[-1].name} merged"
        )
        return Plain(out).network.state_dict()

    start, end = Plain(base, [vanilla]).network.state_dict(), merged(tmp_path / "trial")
    assert any((end[name] - start[name]).abs().max() > 1e-2 for name in start)
    for scale in (0.3, 1.5):
        write_scaled(tmp_path / "trial", scale, tmp_path / str(scale))
        expected = {name: start[name] + scale * (end[name] - start[name]) for name in start}
        torch.testing.assert_close(merged(tmp_path / str(scale)), expected)


def test_the_attained_curve_has_the_reports_hypervolume():
    rng = np.random.default_rng(0)
    for count in range(1, 30):
        points = rng.random((count, 2))
        assert attained(map(Scores._make, points)).mean() == pytest.approx(hypervolume(*points.T), abs=0.006)


def curve(strength):
    """Leak falls first and utility later, as scale times stop times strength grows."""

    def score(place):
        dose = strength * place.scale * place.stop
        return Scores(0.9 / (1 + (dose / 0.6) ** 4), 1 / (1 + (dose / 2) ** 3))

    return score


@pytest.mark.parametrize("seed", range(20))
def test_a_run_of_any_strength_gives_nearly_its_whole_curve_and_lands_on_the_floor(seed):
    score = curve(2 ** random.Random(seed).uniform(0, 3.5))
    tracer = ScaleSearch(Tracing(VANILLA, min_utility=0.9), score)
    kept = tracer.trace(STOPS)
    assert len(tracer.scores) <= len(STOPS) + MAX_SCORED and len(kept) <= 6 and END not in kept
    rows = [score(place) for place in (END, *kept)]
    every = [score(ScaleAndStop(scale, stop)) for scale in np.linspace(0, 2, 200) for stop in STOPS]
    assert attained(rows).mean() > 0.96 * attained(every).mean()
    assert 0.9 <= min((row for row in rows if row.utility >= 0.9), key=lambda row: row.leak).utility < 0.95


def test_a_run_that_the_front_beats_everywhere_adds_no_row():
    tracer = ScaleSearch(Tracing(VANILLA, 0.9, known=(Scores(0, 1),)), curve(1))
    assert tracer.trace(STOPS) == [] and len(tracer.scores) == len(STOPS)


def test_the_strongest_model_above_the_floor_is_kept_though_a_weaker_one_leaks_no_more():
    def score(place):
        return Scores(0.0, 1 - 0.2 * place.scale)

    kept = ScaleSearch(Tracing(VANILLA, 0.85, known=(Scores(0, 0.99),)), score).trace([1.0])
    assert 0.68 <= max(kept).scale <= 0.75


@pytest.mark.parametrize(("strength", "scaled"), [(0.8, False), (2, True)])
def test_a_ladder_scales_only_a_run_that_ends_under_the_floor(strength, scaled):
    tracer = ScaleSearch(Tracing(VANILLA, 0.9, explores=False), curve(strength))
    kept = tracer.trace([1.0])
    assert len(kept) == scaled and (len(tracer.scores) > 1) == scaled
    for place in kept:  # halfway between the floor and Vanilla
        assert (
            tracer.scores[place].utility
            >= 0.95
            > curve(strength)(ScaleAndStop(place.scale + 0.07, 1)).utility
        )


def test_another_seed_repeats_the_places_that_it_is_given():
    places = (ScaleAndStop(0.5, 0.25), ScaleAndStop(1.4, 1.0))
    tracer = ScaleSearch(Tracing(VANILLA, 0.9, places=places), curve(1))
    assert tracer.trace(STOPS) == list(places) and set(tracer.scores) == {END, *places}
