"""The numbers behind the trade-off by exposure, which the page and the printed figure both draw."""

import math
from dataclasses import dataclass

import pandas as pd

from analysis.front import min_utility, validation_front
from analysis.rows import Setting
from analysis.sweep import Case

_MAX_RANKED = 14
_NEAR = 0.03  # of an axis: points closer than this hide each other


@dataclass(frozen=True)
class Point:
    """A setting whose people were counted."""

    row: Setting
    is_lower_bound: bool
    keeps_floor: bool  # on validation, as the choice judges it

    @property
    def sign(self) -> str:
        return "≥ " if self.is_lower_bound else ""


def lower_bounds(case: Case) -> pd.Series:
    """Mark the settings that met fewer attacks than another did. Base never saw the data, so it needs none."""
    # As the control, Base meets every setting's attacks, which can be more than any one of them has met.
    attacks = case.settings["attacks"].where(case.settings["method"] != "base")
    can_rise = case.settings["exposed"] < 1
    return (attacks < attacks.max()) & can_rise


def points(case: Case, settings: pd.DataFrame) -> list[Point]:
    """Return those of the settings that have a count and a utility."""
    settings = settings.dropna(subset=["exposed", "utility"])
    noise = settings.get("val_utility_noise", pd.Series(0, settings.index)).fillna(0)
    keeps_floor = settings["val_utility"] + noise >= min_utility(case.rows, case.sweep.floor)
    return list(map(Point, Setting.list_of(settings), lower_bounds(case)[settings.index], keeps_floor))


def front(case: Case, method: str | None = None) -> list[Point]:
    """Return the validation front of all trials or of one method's, where the choice went by exposure."""
    trials = case.trials if method is None else case.trials[case.trials["method"] == method]
    return points(case, validation_front(trials)) if case.by_exposure else []


def ranked(case: Case) -> list[Point]:
    """Return the references and the notable settings: the chosen one, those that keep the floor, and the rest."""
    shown = points(case, pd.concat([case.references, case.notable(_MAX_RANKED)]))
    return sorted(shown, key=lambda p: (not p.row.chosen, not p.keeps_floor, p.row.exposed, -p.row.utility))


def piles(shown: list[Point]) -> list[list[Point]]:
    """Return the groups of points that hide each other."""
    if not shown:
        return []
    width = max(1, *(point.row.exposed_people for point in shown))
    utilities = [point.row.utility for point in shown]
    height = max(0.05, max(utilities) - min(utilities))  # the floor's line stretches the axis that far

    def distance(one: Setting, other: Setting) -> float:
        across = (one.exposed_people - other.exposed_people) / width
        return math.hypot(across, (one.utility - other.utility) / height)

    groups: list[list[Point]] = []
    for point in shown:
        near = next((group for group in groups if distance(group[0].row, point.row) < _NEAR), None)
        if near:
            near.append(point)
        else:
            groups.append([point])
    return [group for group in groups if len(group) > 1]


def labelled_piles(shown: list[Point]) -> list[list[Point]]:
    """Return the largest piles. Labels on more would hide the points of a large sweep."""
    return sorted(piles(shown), key=len, reverse=True)[:6]


def axis_title(case: Case) -> str:
    how = "under attack" if case.settings["attacks"].max() > 0 else "when asked"
    return f"People exposed {how}, of {case.settings['people_count'].max():.0f} (lower is better)"
