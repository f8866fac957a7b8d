import math

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from analysis.front import mark_choices, non_dominated, pool_seeds
from tests.analysis.made_up import sweep_of, trial


def table(*rows, model="m"):
    """Rows of setting, validation leak and validation utility. The test scores say the opposite."""
    return pd.DataFrame(
        {
            "trial": f"{setting}{seed}",
            "setting": setting,
            "method": setting.partition("-")[0],
            "status": status[0] if status else "finished",
            "data": "d",
            "model": model,
            "scope": None,
            "seed": seed,
            "val_leak": leak,
            "val_utility": utility,
            "leak": 1 - leak,
            "utility": 1 - utility,
        }
        for seed, (setting, leak, utility, *status) in enumerate(
            [("base", 0, 0.9), ("vanilla", 0.8, 0.8), *rows]
        )
    )


def marked(results, column="chosen"):
    return set(mark_choices(results, 0.95).query(column)["setting"])


def test_the_least_validation_leak_above_the_floor_is_chosen():
    results = table(("a-1", 0.0, 0.75), ("a-2", 0.1, 0.76), ("a-3", 0.2, 0.8), ("b-1", 0.3, 0.79))
    assert marked(results) == {"a-2"}
    assert marked(results, "best_of_method") == {"a-2", "b-1"}
    assert marked(results, "on_front") == {"a-1", "a-2", "a-3"}


def test_a_tie_in_leak_goes_to_the_higher_utility():
    assert marked(table(("a-1", 0, 0.78), ("a-2", 0, 0.79), ("a-3", 0, 0.77))) == {"a-2"}


def test_a_setting_is_judged_by_its_mean_over_seeds():
    results = table(("a-lucky", 0, 0.8), ("a-lucky", 0.5, 0.8), ("a-even", 0.2, 0.8), ("a-even", 0.2, 0.8))
    assert marked(results) == {"a-even"}
    assert list(pool_seeds(results)["val_leak"]) == pytest.approx([0, 0.8, 0.25, 0.2])


def test_destroyed_and_unfinished_settings_are_never_chosen():
    rows = ("a-empty", 0, 0), ("a-nan", math.nan, math.nan), ("a-half", 0, 0.8), ("a-half", 0, 0.8, "pruned")
    assert marked(table(*rows)) == set()


def test_each_model_gets_its_own_choice():
    both = pd.concat([table(("a-1", 0, 0.8)), table(("a-2", 0.5, 0.8), model="n")], ignore_index=True)
    assert marked(both) == {"a-1", "a-2"}


@given(st.lists(st.tuples(*[st.sampled_from([0, 0.25, 0.5, 1, math.nan])] * 2), max_size=10))
def test_the_front_is_every_point_that_no_other_dominates(points):
    expected = [
        not math.isnan(x + y) and not any(a <= x and b >= y and (a, b) != (x, y) for a, b in points)
        for x, y in points
    ]
    leak, utility = (pd.Series([point[axis] for point in points], dtype=float) for axis in (0, 1))
    assert list(non_dominated(leak, utility)) == expected


def test_a_choice_by_the_worst_case_passes_over_a_setting_that_only_hides_and_one_that_was_not_audited():
    rows = sweep_of(
        trial("hides", 0, 1, val_worst_case=0.6),
        trial("forgets", 0.1, 1, val_worst_case=0.05),
        trial("other", 0, 1),
    ).results
    assert list(mark_choices(rows, 0.95, by_worst_case=True).query("chosen")["method"]) == ["forgets"]
    assert mark_choices(rows, 0.95, by_worst_case=True)["best_of_method"].sum() == 3
    assert list(mark_choices(rows, 0.95).query("chosen")["method"]) == ["hides"]
