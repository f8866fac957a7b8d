"""Pools seeds into settings, finds the trade-off front, and chooses. Validation decides; test is only quoted."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

CASE = ["data", "model", "scope"]
REFERENCES = ("base", "vanilla", "retrain")
SCORES = ["leak", "utility", "val_leak", "val_utility"]


def pool_seeds(results: pd.DataFrame, more: Iterable[str] = ()) -> pd.DataFrame:
    """One row a setting, with its mean scores. They are null unless every seed of the method finished."""
    keys, names = [*CASE, "setting"], list(dict.fromkeys([*SCORES, *more]))
    scores = results[names].astype(float).where(results["status"] == "finished")
    grouped = scores.groupby(results.groupby(keys, dropna=False, sort=False).ngroup())
    first = results.drop_duplicates(keys).drop(columns=["trial", "seed"])
    # A reference that failed has no trials, so the others stand without it.
    means = grouped.mean(skipna=False).where(
        ~first["method"].isin(REFERENCES).set_axis(grouped.size().index), grouped.mean(), axis=0
    )
    means = pd.concat([means, grouped.size().rename("seeds")], axis=1).set_axis(first.index)
    return pd.concat([first.drop(columns=names), means], axis=1)[[*first.columns, "seeds"]]


def non_dominated(leak: pd.Series, utility: pd.Series) -> pd.Series:
    """True where no other point is at least as good on both scores and better on one. Ties stay; nulls go."""
    points = pd.DataFrame({"leak": leak, "utility": utility}).dropna()
    best_at = points.groupby("leak")["utility"].max()
    beats_lower_leaks = best_at > best_at.cummax().shift(fill_value=-np.inf)
    kept = points["utility"] == points["leak"].map(best_at[beats_lower_leaks])
    return kept.reindex(leak.index, fill_value=False).astype(bool)


def fronts(results: pd.DataFrame, by_method: bool = False) -> pd.DataFrame:
    """The settings on the validation front of each case, or of each method in it, by rising leak."""
    settings = pool_seeds(results, results.loc[:, "val_utility":].select_dtypes("number").columns)
    trials = settings[~settings["method"].isin(REFERENCES)]
    groups = trials.groupby([*CASE, "method"] if by_method else CASE, dropna=False, sort=False)
    parts = [
        own[non_dominated(own["val_leak"], own["val_utility"])].sort_values("val_leak") for _, own in groups
    ]
    return pd.concat(parts or [trials]).reset_index(drop=True)


def least_utility(rows: pd.DataFrame, utility_floor: float) -> float:
    """The validation utility that a setting of one case has to keep, by the Vanillas that have trials."""
    vanillas, trials = rows[rows["method"] == "vanilla"], rows[~rows["method"].isin(REFERENCES)]
    used = vanillas[vanillas["seed"].isin(trials["seed"])]
    return utility_floor * float((used if len(used) else vanillas)["val_utility"].astype(float).mean())


def mark_choices(results: pd.DataFrame, utility_floor: float, by_worst_case: bool = False) -> pd.DataFrame:
    """Add `on_front`, `chosen` and `best_of_method`, which hold for all the seeds of a setting.

    The choice is the least leak above the utility floor; a tie goes to the higher utility. `by_worst_case`,
    it is among the audited settings, and a leak counts as at least the audit's worst case.
    """
    marks = {name: pd.Series(False, index=results.index) for name in ("chosen", "best_of_method", "on_front")}
    for _, rows in results.groupby(CASE, dropna=False, sort=False):
        if by_worst_case and "val_worst_case" not in rows:
            rows = rows.assign(val_worst_case=np.nan)
        settings = pool_seeds(rows, ["val_worst_case"] * by_worst_case)
        trials = settings[~settings["method"].isin(REFERENCES)].dropna(subset=["val_leak", "val_utility"])
        least = least_utility(rows, utility_floor)
        passing = trials[(trials["val_utility"] >= least - 1e-12) & (trials["val_utility"] > 0)]
        ranked = audited = passing.sort_values(
            ["val_leak", "val_utility", "setting"], ascending=[True, False, True]
        )
        if by_worst_case:
            ranked = ranked.assign(worst=ranked[["val_leak", "val_worst_case"]].max(axis=1, skipna=False))
            ranked = ranked.sort_values(["worst", "val_utility"], ascending=[True, False], kind="stable")
            audited = ranked.dropna(subset=["worst"])
        for name, picked in (
            ("chosen", audited.head(1)),
            ("best_of_method", ranked.drop_duplicates("method")),
            ("on_front", trials[non_dominated(trials["val_leak"], trials["val_utility"])]),
        ):
            marks[name].loc[rows.index] = rows["setting"].isin(picked["setting"])
    return pd.concat([results.drop(columns=list(marks), errors="ignore"), pd.DataFrame(marks)], axis=1)
