import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from analysis.compare import hypervolume, standings
from analysis.findings import crossed_risks, differences, doubts, recommendation
from analysis.intervals import DRAWS, bound_after_zero, interval, over_seeds, resample
from analysis.verdict import verdict
from tests.analysis.made_up import sweep_of, trial

TENTHS = st.integers(0, 10) | st.just(math.nan)


@given(st.lists(st.tuples(TENTHS, TENTHS), max_size=6))
def test_hypervolume_is_the_share_of_a_grids_cells_that_are_dominated(points):
    cells = sum(
        any(leak <= x and utility > y for leak, utility in points) for x in range(10) for y in range(10)
    )
    leak, utility = np.array(points, dtype=float).reshape(-1, 2).T / 10
    assert hypervolume(leak, utility) == pytest.approx(cells / 100)


def test_resampling_people_gives_the_binomial_interval_and_is_wider_where_probes_share_a_person():
    apart = {str(probe): (probe < 120, 1) for probe in range(400)}
    together = {str(person): (20 * (person < 6), 20) for person in range(20)}
    for tally, people in ((apart, 400), (together, 20)):
        expected = stats.binom.interval(0.95, people, 0.3)
        assert interval(resample(tally)) == pytest.approx(
            [end / people for end in expected], abs=2.01 / people
        )


def test_seeds_without_probe_noise_give_students_interval():
    scores = np.array([0.42, 0.5, 0.47, 0.55])
    draws = over_seeds(scores, np.repeat(scores[:, None], DRAWS, axis=1))
    assert interval(draws) == pytest.approx(
        stats.t.interval(0.95, 3, scores.mean(), stats.sem(scores)), abs=0.01
    )


@pytest.mark.parametrize("count", [1, 5, 100])
def test_a_rate_of_zero_has_the_exact_upper_bound(count):
    assert bound_after_zero(count) == pytest.approx(stats.binomtest(0, count).proportion_ci().high)


def test_a_single_trial_is_chosen_and_its_zero_is_shown_with_its_bound():
    (case,) = sweep_of(trial("a", 0, 0.99)).cases
    assert case.chosen.leak_text == "0% (up to 3.6%)"
    (standing,) = standings(case)
    assert (standing.hypervolume, standing.verdict, standing.leak_at_floor) == (
        pytest.approx(0.99),
        "best",
        0,
    )
    assert recommendation(case)[0].startswith("Chosen on validation: a")


def test_a_difference_inside_the_noise_is_a_tie():
    (case,) = sweep_of(
        trial("a", 0.1, 1), trial("b", 0.11, 1), trial("c", 0.4, 1), trial("d", math.nan, math.nan)
    ).cases
    assert [(row.method, row.verdict) for row in standings(case)] == [
        ("a", "tie"),
        ("b", "tie"),
        ("c", "behind"),
        ("d", ""),
    ]
    assert "Its leak ties with that of b." in recommendation(case)
    assert "do not rely on it" in verdict(sweep_of(trial("a", 0.79, 1)).cases[0])[2]
    assert "none is chosen" in recommendation(sweep_of(trial("a", 0, 0.9)).cases[0])[0]


def test_methods_are_compared_at_equal_budgets_on_settings_that_validation_picks():
    many = [trial("many", 0.5, 1), trial("many", 0, 0.6), trial("many", 0, 1, val_leak=0.9, val_utility=0.5)]
    (case,) = sweep_of(*many, trial("few", 0.2, 1), trial("few", math.nan, math.nan, status="failed")).cases
    few, other = standings(case)
    assert (few.hypervolume, few.budget) == (pytest.approx(0.8), 2)
    # Its three pairs give 0.8, 0.5 and 0.6: the third setting is behind on validation, whatever it does on test.
    assert (other.hypervolume, other.full_hypervolume) == pytest.approx((1.9 / 3, 0.8))
    assert (other.leak_at_floor, other.reaches_floor) == pytest.approx((0.5, 2 / 3))
    adaptive = standings(sweep_of(*many, *[trial("few", 0.9, 1)] * 2, adaptive=["many"]).cases[0])[0]
    assert adaptive.hypervolume == pytest.approx(0.8)


def test_a_setting_with_a_failed_seed_has_no_mean_and_no_interval():
    seeds = (
        trial("a", 0.1, 1, setting="s"),
        trial("a", math.nan, math.nan, setting="s", seed=1, status="failed"),
    )
    (case,) = sweep_of(*seeds).cases
    assert case.trials[["leak", "leak_low", "leak_high"]].isna().all(axis=None)
    assert not case.trials["chosen"].any()


def test_a_risk_that_rose_while_another_fell_is_flagged():
    def risks(method, access, binding):
        return trial(method, 0.5, 1, full_forget_AA=access, full_forget_IB=binding)

    (case,) = sweep_of(risks("vanilla", 0.9, 0.4), risks("a", 0.4, 0.9), risks("b", 0.4, 0.4)).cases
    assert crossed_risks(case) == [("a", "AA -50.0", "IB +50.0")]


def test_sweeps_on_other_data_or_probes_get_a_warning():
    def on(data, probes):
        return sweep_of(name=data + probes, facts={"data_key": data, "probes_key": probes})

    warnings = differences([on("a", "x"), on("a", "x"), on("a", "y"), on("b", "y")])
    assert [warning.split(".")[0] for warning in warnings] == [
        "ax and ay differ in their test probes or their scoring",
        "ax and by differ in their data",
    ]


def test_a_gain_on_every_seed_is_no_tie_though_the_seeds_differ_widely():
    rows = [
        trial(method, leak - gain, 1, setting=method, seed=seed)
        for method, gain in (("vanilla", 0), ("ga", 0.3))
        for seed, leak in enumerate((0.8, 0.5, 0.3))
    ]
    assert doubts(sweep_of(*rows).cases[0]) == []


def test_a_few_leaks_get_the_exact_interval_and_tie_with_none():
    (case,) = sweep_of(trial("a", 0, 1), trial("b", 0.04, 1)).cases
    exact = stats.binomtest(4, 100).proportion_ci()
    assert case.trials["leak_high"].iloc[1] == pytest.approx(exact.high)
    assert [row.verdict for row in standings(case)] == ["tie", "tie"]


def test_a_failed_vanilla_seed_fails_the_sweep_and_leaves_the_other_seeds_their_choice():
    lost = trial("vanilla", math.nan, math.nan, setting="v", seed=1, status="diverged")
    sweep = sweep_of(trial("vanilla", 0.8, 1, setting="v"), lost, trial("ga", 0, 1))
    lines = recommendation(sweep.cases[0])
    assert (sweep.failed, lines[0][:24], lines[-1][:22]) == (
        True,
        "Chosen on validation: ga",
        "Vanilla did not finish",
    )
    assert not sweep_of(trial("ga", math.nan, math.nan, status="diverged")).failed


def test_after_an_audit_a_leak_counts_as_at_least_its_worst_case():
    trials = (
        trial("hides", 0, 1, worst_case=0.6),
        trial("forgets", 0.2, 1, worst_case=0.1),
        trial("other", 0, 1),
    )
    found = {row.method: row.audited_hypervolume for row in standings(sweep_of(*trials).cases[0])}
    assert found == {"hides": pytest.approx(0.4), "forgets": pytest.approx(0.8), "other": None}
