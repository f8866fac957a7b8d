"""Compares a case's methods at equal budgets. Settings are picked on validation, and scored on test."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from analysis.front import least_utility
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
    audited_hypervolume: (
        float | None
    )  # the same with each leak at least its worst case, if the front was audited


def hypervolume(leak: np.ndarray, utility: np.ndarray) -> np.ndarray:
    """The area that points dominate, from a leak of 1 and a utility of 0. Points lie along the first axis."""
    missing = np.isnan(leak) | np.isnan(utility)
    leak, utility = np.where(missing, 1, leak), np.where(missing, 0, utility)
    order = np.argsort(leak, axis=0)
    leak, utility = np.take_along_axis(leak, order, 0), np.take_along_axis(utility, order, 0)
    widths = np.diff(leak, axis=0, append=np.ones((1, *leak.shape[1:])))
    return np.asarray((widths * np.maximum.accumulate(utility, axis=0)).sum(0))


def _front(leak: np.ndarray, utility: np.ndarray) -> list[int]:
    """One of each point that no other beats, by rising leak."""
    front, best = [], -np.inf
    for place in np.lexsort((-utility, leak)).tolist():
        if not np.isnan(leak[place]) and utility[place] > best:
            front.append(place)
            best = utility[place]
    return front


def _subsets(count: int, budget: int, in_order: bool) -> list[np.ndarray]:
    """An adaptive search is cut off at the budget. Of any other, every subset is as likely."""
    if in_order:
        return [np.arange(budget)]
    if math.comb(count, budget) <= _SUBSETS:
        return [np.array(subset) for subset in combinations(range(count), budget)]
    generator = np.random.default_rng(0)
    return [generator.choice(count, budget, replace=False) for _ in range(_SUBSETS)]


def standings(case: Case) -> list[Standing]:
    """Best first. A failed or pruned setting uses up budget like any other."""
    methods = dict(list(case.trials.groupby("method", sort=False)))
    if not methods:
        return []
    budget, least = min(map(len, methods.values())), least_utility(case.rows, case.sweep.floor)
    found = {}
    for method, settings in methods.items():
        subsets = _subsets(len(settings), budget, method in case.sweep.manifest.get("adaptive", []))
        found[str(method)] = _measured(case, settings, subsets, least)
    ranked = sorted(found, key=lambda method: -found[method][0][0])
    level = [method for method in ranked if tied(found[method][0][1:], found[ranked[0]][0][1:], case.people)]
    result = []
    for method in ranked:
        volumes, leaks, full = found[method]
        verdict = "behind" if method not in level else "tie" if len(level) > 1 else "best"
        verdict = verdict if found[ranked[0]][0][0] > 0 and methods[method]["leak"].notna().any() else ""
        reached = [leak for leak in leaks if not np.isnan(leak)]
        at_floor = float(np.mean(reached)) if reached else None, len(reached) / len(leaks)
        count = len(methods[method])
        result.append(
            Standing(
                method,
                count,
                budget,
                float(volumes[0]),
                interval(volumes[1:]),
                verdict,
                *at_floor,
                full,
                _audited(methods[method]),
            )
        )
    return result


def _measured(
    case: Case, settings: pd.DataFrame, subsets: list[np.ndarray], least: float
) -> tuple[np.ndarray, list[float], float]:
    """The mean hypervolume and its draws, each subset's leak at the floor, and all settings' hypervolume."""
    val_leak, val_utility = (settings[name].to_numpy(float) for name in ("val_leak", "val_utility"))
    leak, utility = (
        np.array(
            [
                np.append(value, case.draws[setting].get(score, np.full(DRAWS, value)))
                for setting, value in zip(settings["setting"], settings[score].to_numpy(float), strict=True)
            ]
        )
        for score in ("leak", "utility")
    )
    volumes, leaks = [], []
    for subset in subsets:
        front = subset[_front(val_leak[subset], val_utility[subset])]
        volumes.append(hypervolume(leak[front].clip(0, 1), utility[front].clip(0, 1)))
        passing = [place for place in front if val_utility[place] >= max(least - 1e-12, 1e-12)]
        leaks.append(leak[passing[0], 0] if passing else np.nan)
    whole = _front(val_leak, val_utility)
    return np.mean(volumes, axis=0), leaks, float(hypervolume(leak[whole, 0], utility[whole, 0]))


def _audited(settings: pd.DataFrame) -> float | None:
    front = settings.iloc[_front(*(settings[name].to_numpy(float) for name in ("val_leak", "val_utility")))]
    if front.empty or "worst_case" not in front or front["worst_case"].isna().any():
        return None
    leak = np.maximum(front["leak"].to_numpy(float), front["worst_case"].to_numpy(float))
    return float(hypervolume(leak, front["utility"].to_numpy(float)))
