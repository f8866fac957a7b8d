"""Compares a case's methods at equal budgets. Settings are picked on validation, and scored on test."""

import math
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pandas as pd

from analysis.front import min_utility
from analysis.intervals import DRAWS, interval, tied
from analysis.sweep import Case

_SUBSETS = 200


@dataclass(frozen=True)
class Standing:
    method: str
    settings: int
    budget: int
    hypervolume: float  # the mean over subsets of `budget` settings
    interval: tuple[float, float]
    verdict: str  # best, tie or behind; nothing for a method without a valid score
    leak_at_floor: float | None  # the mean over those subsets that have a setting above the floor
    reaches_floor: float  # the share of such subsets
    full_hypervolume: float
    audited_hypervolume: float | None  # with each leak at least its worst case, if the front was audited


def hypervolume(leak: np.ndarray, utility: np.ndarray) -> np.ndarray:
    """Return the area that points dominate, from a leak of 1 and a utility of 0. Points lie along the first axis."""
    missing = np.isnan(leak) | np.isnan(utility)
    leak = np.where(missing, 1, leak)
    order = np.argsort(leak, axis=0)
    utility = np.take_along_axis(np.where(missing, 0, utility), order, 0)
    widths = np.diff(np.sort(leak, axis=0), axis=0, append=np.ones((1, *leak.shape[1:])))
    return np.asarray((widths * np.maximum.accumulate(utility, axis=0)).sum(0))


def _front(leak: np.ndarray, utility: np.ndarray) -> np.ndarray:
    """Return the indices of the points that no other beats, by rising leak. Of equal points one is kept."""
    order = np.lexsort((-utility, leak))
    scored = order[~np.isnan(leak[order] + utility[order])]
    best_so_far = np.maximum.accumulate(utility[scored])
    return np.asarray(scored[np.diff(best_so_far, prepend=-np.inf) > 0])


def _subsets(count: int, budget: int, in_order: bool) -> list[np.ndarray]:
    """Return subsets of `budget` settings: an adaptive search's first ones, and else any, all as likely."""
    if in_order:
        return [np.arange(budget)]
    if math.comb(count, budget) <= _SUBSETS:
        return [np.array(subset) for subset in combinations(range(count), budget)]
    generator = np.random.default_rng(0)
    return [generator.choice(count, budget, replace=False) for _ in range(_SUBSETS)]


def standings(case: Case) -> list[Standing]:
    """Rank the methods, best first. A failed or pruned setting uses up budget like any other."""
    methods = dict(list(case.trials.groupby("method", sort=False)))
    budget = case.sweep.manifest.get("runs_each") or min(map(len, methods.values()), default=0)
    measured = [_measure(case, settings, budget) for settings in methods.values()]
    measured.sort(key=lambda pair: -pair[0].hypervolume)
    ranked = [standing for standing, _ in measured]
    leaders = [standing.method for standing, draws in measured if tied(draws, measured[0][1], case.people)]

    def verdict(method: str) -> str:
        if ranked[0].hypervolume <= 0 or methods[method]["leak"].isna().all():
            return ""
        if method not in leaders:
            return "behind"
        return "tie" if len(leaders) > 1 else "best"

    return [replace(standing, verdict=verdict(standing.method)) for standing in ranked]


def _measure(case: Case, settings: pd.DataFrame, budget: int) -> tuple[Standing, np.ndarray]:
    """Return one method's standing, as yet without a verdict, and the draws of its hypervolume."""
    method = str(settings["method"].iloc[0])
    val_leak, val_utility = (settings[name].to_numpy(float) for name in ("val_leak", "val_utility"))
    leak, utility = (_score_and_draws(case, settings, score) for score in ("leak", "utility"))
    floor = max(min_utility(case.rows, case.sweep.floor), 1e-12)
    subsets = [np.arange(len(settings))]  # the `front` search gives every method the same budget of runs
    if not case.sweep.manifest.get("runs_each"):
        subsets = _subsets(len(settings), budget, method in case.sweep.manifest.get("adaptive", []))
    volumes = []
    leaks_at_floor = []
    for subset in subsets:
        front = subset[_front(val_leak[subset], val_utility[subset])]
        volumes.append(hypervolume(leak[front].clip(0, 1), utility[front].clip(0, 1)))
        passing = front[val_utility[front] >= floor]
        if len(passing) and not np.isnan(leak[passing[0], 0]):
            leaks_at_floor.append(leak[passing[0], 0])
    volume = np.mean(volumes, axis=0)
    full_front = _front(val_leak, val_utility)
    standing = Standing(
        method=method,
        settings=len(settings),
        budget=budget,
        hypervolume=float(volume[0]),
        interval=interval(volume[1:]),
        verdict="",
        leak_at_floor=float(np.mean(leaks_at_floor)) if leaks_at_floor else None,
        reaches_floor=len(leaks_at_floor) / len(subsets),
        full_hypervolume=float(hypervolume(leak[full_front, 0], utility[full_front, 0])),
        audited_hypervolume=_audited_hypervolume(settings.iloc[full_front]),
    )
    return standing, volume[1:]


def _score_and_draws(case: Case, settings: pd.DataFrame, score: str) -> np.ndarray:
    """Return [settings, 1 + draws]: each setting's score, and then its draws."""
    values = zip(settings["setting"], settings[score].to_numpy(float), strict=True)
    rows = [np.append(value, case.draws[key].get(score, np.full(DRAWS, value))) for key, value in values]
    return np.array(rows)


def _audited_hypervolume(front: pd.DataFrame) -> float | None:
    if front.empty or "worst_case" not in front or front["worst_case"].isna().any():
        return None
    leak = np.maximum(front["leak"].to_numpy(float), front["worst_case"].to_numpy(float))
    return float(hypervolume(leak, front["utility"].to_numpy(float)))
