"""Pools seeds into settings, finds the trade-off front, and chooses. Validation decides; test is only quoted."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from analysis.columns import FULL_UTILITY, MARKS, SCORES

CASE = ["data", "model", "scope"]
REFERENCES = ("base", "vanilla", "retrain")


def pool_seeds(results: pd.DataFrame, more: Iterable[str] = ()) -> pd.DataFrame:
    """Return one row a setting, with its mean scores and `more`. They are null unless every seed finished."""
    keys = [*CASE, "setting"]
    names = list(dict.fromkeys([*SCORES, *more]))
    finished = results["status"] == "finished"
    scores = results[names].astype(float).where(finished)
    groups = results.groupby(keys, dropna=False, sort=False).ngroup()
    grouped = scores.groupby(groups)
    first = results.drop_duplicates(keys).drop(columns=["trial", "seed"])
    # A reference that failed has no trials, so the others stand without it.
    is_reference = first["method"].isin(REFERENCES).set_axis(grouped.size().index)
    # A seed that finished and could not be counted is another matter: it may expose anyone.
    uncounted = scores.filter(like="exposed").isna().where(finished, False).groupby(groups).any()
    lacks_one = uncounted.reindex(columns=names, fill_value=False)
    means = grouped.mean(skipna=False).mask(is_reference, grouped.mean().mask(lacks_one), axis=0)
    means = pd.concat([means, grouped.size().rename("seeds")], axis=1).set_axis(first.index)
    return pd.concat([first.drop(columns=names), means], axis=1)[[*first.columns, "seeds"]]


def non_dominated(leak: pd.Series, utility: pd.Series) -> pd.Series:
    """Mark the points that no other matches on both scores and beats on one. Ties stay, and nulls go."""
    points = pd.DataFrame({"leak": leak, "utility": utility}).dropna()
    best = points.groupby("leak")["utility"].max()
    beats_lower_leaks = best > best.cummax().shift(fill_value=-np.inf)
    kept = points["utility"] == points["leak"].map(best[beats_lower_leaks])
    return kept.reindex(leak.index, fill_value=False).astype(bool)


def by_exposure(rows: pd.DataFrame) -> bool:
    """Say whether these results were chosen by exposure. Only the race fills the column `attacked`."""
    return "attacked" in rows and bool(rows["attacked"].notna().any())


def validation_front(settings: pd.DataFrame) -> pd.DataFrame:
    """Return the settings on the front, by rising exposure where the choice goes by it, or else by rising leak."""
    if not by_exposure(settings):
        return settings[non_dominated(settings["val_leak"], settings["val_utility"])].sort_values("val_leak")
    on_front = non_dominated(settings["val_exposed"], settings["val_utility"])
    # A rival that seems to beat the chosen one has met fewer attacks, or lost to it on familiarity.
    return settings[on_front | settings["chosen"]].sort_values("val_exposed", kind="stable")


def fronts(results: pd.DataFrame, by_method: bool = False) -> pd.DataFrame:
    """Return the settings on the validation front of each case, or of each method in it."""
    settings = pool_seeds(results, results.loc[:, "val_utility":].select_dtypes("number").columns)
    trials = settings[~settings["method"].isin(REFERENCES)]
    groups = trials.groupby([*CASE, "method"] if by_method else CASE, dropna=False, sort=False)
    parts = [validation_front(group) for _, group in groups]
    return pd.concat(parts or [trials]).reset_index(drop=True)


def min_utility(rows: pd.DataFrame, utility_floor: float) -> float:
    """Return the validation utility that a case's settings must keep, going by the Vanillas that have trials."""
    vanillas = rows[rows["method"] == "vanilla"]
    used = vanillas[vanillas["seed"].isin(rows.loc[~rows["method"].isin(REFERENCES), "seed"])]
    column = f"val_{FULL_UTILITY}" if f"val_{FULL_UTILITY}" in rows else "val_utility"
    utility = float((used if len(used) else vanillas)[column].astype(float).mean())
    return utility_floor * utility - 1e-12  # rounding must not fail a setting that lies on the floor


def contenders(rows: pd.DataFrame, utility_floor: float) -> pd.DataFrame:
    """Return a case's settings and its Retrain that are not clearly below the floor, the least exposure first.

    Of equals the lower leak comes first, and then a method before Retrain, which costs more. Then come those that
    reach the floor without help from its noise, the lower familiarity and the higher utility.
    """
    settings = pool_seeds(rows, ["val_exposed", "familiarity", "attacked", "val_utility_noise"])
    settings = settings[~settings["method"].isin(["base", "vanilla"])]
    settings = settings.dropna(subset=["val_exposed", "val_leak", "val_utility"])
    utility = settings["val_utility"]
    least = min_utility(rows, utility_floor)
    keys = {
        "exposed": settings["val_exposed"].round(9),  # means over seeds that are equal may round apart
        "leak": settings["val_leak"],
        "is_retrain": settings["method"] == "retrain",
        "is_below": utility < least,
        "familiarity": settings["familiarity"],
        "lost_utility": -utility,
        "setting": settings["setting"],
    }
    passing = (utility + settings["val_utility_noise"].fillna(0) >= least) & (utility > 0)
    return settings.loc[pd.DataFrame(keys)[passing].sort_values(list(keys)).index]


def mark_choices(results: pd.DataFrame, utility_floor: float, by_worst_case: bool = False) -> pd.DataFrame:
    """Add `on_front`, `chosen` and `best_of_method`, which hold for all the seeds of a setting."""
    marks = {name: pd.Series(False, index=results.index) for name in MARKS}
    for _, rows in results.groupby(CASE, dropna=False, sort=False):
        if by_exposure(rows):
            picks = _pick_by_exposure(rows, utility_floor)
        else:
            picks = _pick_by_leak(rows, utility_floor, by_worst_case)
        for name, picked in zip(MARKS, picks, strict=True):
            marks[name].loc[rows.index] = rows["setting"].isin(picked["setting"])
    return pd.concat([results.drop(columns=MARKS, errors="ignore"), pd.DataFrame(marks)], axis=1)


def _pick_by_exposure(rows: pd.DataFrame, utility_floor: float) -> tuple[pd.DataFrame, ...]:
    """Return the settings for each of `MARKS`. Only one that has met every attack can be chosen."""
    ranked = contenders(rows, utility_floor)
    chosen = ranked[ranked["attacked"] == 1].head(1)
    settings = pool_seeds(rows.assign(chosen=rows["setting"].isin(chosen["setting"])), ["val_exposed"])
    methods = ranked[ranked["method"] != "retrain"]
    return (
        chosen,
        methods.drop_duplicates("method"),
        validation_front(settings[~settings["method"].isin(REFERENCES)]),
    )


def _pick_by_leak(rows: pd.DataFrame, utility_floor: float, by_worst_case: bool) -> tuple[pd.DataFrame, ...]:
    """Return the settings for each of `MARKS`: the least leak above the floor, and of equals the higher utility.

    With `by_worst_case` the choice is among the audited settings, and a leak is at least the audit's worst case.
    """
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
    return eligible.head(1), ranked.drop_duplicates("method"), validation_front(trials)
