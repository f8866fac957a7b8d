"""Pools seeds into settings, finds the trade-off front, and chooses. Validation decides; test is only quoted."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from analysis.columns import MARKS, SCORES

CASE = ["data", "model", "scope"]
REFERENCES = ("base", "vanilla", "retrain")


def pool_seeds(results: pd.DataFrame, more: Iterable[str] = ()) -> pd.DataFrame:
    """Return one row a setting, with its mean scores and `more`. They are null unless every seed finished."""
    keys = [*CASE, "setting"]
    names = list(dict.fromkeys([*SCORES, *more]))
    scores = results[names].astype(float).where(results["status"] == "finished")
    grouped = scores.groupby(results.groupby(keys, dropna=False, sort=False).ngroup())
    first = results.drop_duplicates(keys).drop(columns=["trial", "seed"])
    # A reference that failed has no trials, so the others stand without it.
    is_reference = first["method"].isin(REFERENCES).set_axis(grouped.size().index)
    means = grouped.mean(skipna=False).mask(is_reference, grouped.mean(), axis=0)
    means = pd.concat([means, grouped.size().rename("seeds")], axis=1).set_axis(first.index)
    return pd.concat([first.drop(columns=names), means], axis=1)[[*first.columns, "seeds"]]


def non_dominated(leak: pd.Series, utility: pd.Series) -> pd.Series:
    """Mark the points that no other matches on both scores and beats on one. Ties stay, and nulls go."""
    points = pd.DataFrame({"leak": leak, "utility": utility}).dropna()
    best = points.groupby("leak")["utility"].max()
    beats_lower_leaks = best > best.cummax().shift(fill_value=-np.inf)
    kept = points["utility"] == points["leak"].map(best[beats_lower_leaks])
    return kept.reindex(leak.index, fill_value=False).astype(bool)


def validation_front(settings: pd.DataFrame) -> pd.DataFrame:
    return settings[non_dominated(settings["val_leak"], settings["val_utility"])]


def fronts(results: pd.DataFrame, by_method: bool = False) -> pd.DataFrame:
    """Return the settings on the validation front of each case, or of each method in it, by rising leak."""
    settings = pool_seeds(results, results.loc[:, "val_utility":].select_dtypes("number").columns)
    trials = settings[~settings["method"].isin(REFERENCES)]
    groups = trials.groupby([*CASE, "method"] if by_method else CASE, dropna=False, sort=False)
    parts = [validation_front(group).sort_values("val_leak") for _, group in groups]
    return pd.concat(parts or [trials]).reset_index(drop=True)


def min_utility(rows: pd.DataFrame, utility_floor: float) -> float:
    """Return the validation utility that a case's settings must keep, going by the Vanillas that have trials."""
    vanillas = rows[rows["method"] == "vanilla"]
    used = vanillas[vanillas["seed"].isin(rows.loc[~rows["method"].isin(REFERENCES), "seed"])]
    utility = float((used if len(used) else vanillas)["val_utility"].astype(float).mean())
    return utility_floor * utility - 1e-12  # rounding must not fail a setting that lies on the floor


def mark_choices(results: pd.DataFrame, utility_floor: float, by_worst_case: bool = False) -> pd.DataFrame:
    """Add `on_front`, `chosen` and `best_of_method`, which hold for all the seeds of a setting.

    The choice is the least leak above the utility floor; a tie goes to the higher utility. With `by_worst_case`,
    it is among the audited settings, and a leak counts as at least the audit's worst case.
    """
    marks = {name: pd.Series(False, index=results.index) for name in MARKS}
    for _, rows in results.groupby(CASE, dropna=False, sort=False):
        if by_worst_case and "val_worst_case" not in rows:
            rows = rows.assign(val_worst_case=np.nan)
        settings = pool_seeds(rows, ["val_worst_case"] if by_worst_case else [])
        trials = settings[~settings["method"].isin(REFERENCES)].dropna(subset=["val_leak", "val_utility"])
        utility = trials["val_utility"]
        passing = trials[(utility >= min_utility(rows, utility_floor)) & (utility > 0)]
        ranked = passing.sort_values(["val_leak", "val_utility", "setting"], ascending=[True, False, True])
        if by_worst_case:
            ranked = ranked.assign(worst=ranked[["val_leak", "val_worst_case"]].max(axis=1, skipna=False))
            ranked = ranked.sort_values(["worst", "val_utility"], ascending=[True, False], kind="stable")
        eligible = ranked.dropna(subset=["worst"]) if by_worst_case else ranked
        picks = eligible.head(1), ranked.drop_duplicates("method"), validation_front(trials)
        for name, picked in zip(MARKS, picks, strict=True):
            marks[name].loc[rows.index] = rows["setting"].isin(picked["setting"])
    return pd.concat([results.drop(columns=MARKS, errors="ignore"), pd.DataFrame(marks)], axis=1)
