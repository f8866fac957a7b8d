"""The numbers behind each chart, which the page and the printed figures both draw."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from analysis.findings import FAMILIES
from analysis.front import non_dominated
from analysis.sweep import Case

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F3C8D", "#8C613C", "#3B3B3B")
_MOST_CURVES, _MOST_HEAT_ROWS, _MOST_LEVELS = 9, 30, 12


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def front_of(settings: pd.DataFrame) -> pd.DataFrame:
    """Those on the validation front, in its order."""
    front = settings[non_dominated(settings["val_leak"], settings["val_utility"])]
    return front.dropna(subset=["leak", "utility"]).sort_values(["val_leak", "leak"])


@dataclass(frozen=True)
class Effect:
    """Test leak and utility against one parameter: each setting, and the mean at each value."""

    method: str
    parameter: str
    points: pd.DataFrame  # x, leak, utility, label
    means: pd.DataFrame  # x, leak, utility
    log: bool


def effects(case: Case) -> list[Effect]:
    found = []
    for method, parameters in case.sweep.swept.items():
        settings = case.trials[case.trials["method"] == method].dropna(subset=["utility"])
        for parameter in parameters if len(settings) else ():
            x = settings[parameter]
            numeric = (
                pd.api.types.is_numeric_dtype(x) and not pd.api.types.is_bool_dtype(x) and x.notna().all()
            )
            x = (
                x.astype(float)
                if numeric
                else x.astype(object).map(lambda v: "none" if pd.isna(v) else str(v))
            )
            points = settings[["leak", "utility", "label"]].assign(x=x)
            if numeric and x.nunique() > _MOST_LEVELS:  # sampled values are pooled into bins of equal size
                bins = pd.qcut(x, 6, duplicates="drop")
                means = points.groupby(bins.to_numpy()).agg(
                    {"x": "median", "leak": "mean", "utility": "mean"}
                )
            else:
                means = points.groupby("x", as_index=False)[["leak", "utility"]].mean()
            log = bool(numeric and x.min() > 0 and x.max() >= 10 * x.min())
            found += [Effect(method, parameter, points, means.sort_values("x"), log)] * (x.nunique() > 1)
    return found


def curves(case: Case) -> dict[str, dict[str, pd.DataFrame]]:
    """By quantity and setting: `step`, and the `mean`, `min` and `max` over the seeds."""
    found: dict[str, dict[str, pd.DataFrame]] = {"val_leak": {}, "val_utility": {}}
    shown = case.notable(_MOST_CURVES)
    trials = case.rows[case.rows["setting"].isin(shown["setting"])]
    points = case.sweep.curves[case.sweep.curves["trial"].isin(trials["trial"])]
    vanilla = case.rows[case.rows["method"] == "vanilla"]
    for setting, label, method in shown[["setting", "label", "method"]].itertuples(index=False):
        own = points[points["trial"].isin(trials.loc[trials["setting"] == setting, "trial"])]
        for name, values in own.groupby("name", sort=False, observed=True):
            band = values.groupby("step")["value"].agg(["mean", "min", "max"])
            if name in ("val_leak", "val_utility") and method not in case.sweep.manifest.get("from_base", []):
                band.loc[0] = vanilla[name].agg(["mean", "min", "max"])
            found.setdefault(str(name), {})[label] = band.sort_index().reset_index()
    return {name: own for name, own in found.items() if own}


def families(case: Case) -> pd.DataFrame | None:
    """By label, the four families on both sides in percent, where the benchmark has them."""
    columns = {
        f"full_{side}_{family}": f"{side} {family}" for side in ("forget", "retain") for family in FAMILIES
    }
    if not columns.keys() <= set(case.settings):
        return None
    shown = pd.concat([case.references, case.notable(_MOST_HEAT_ROWS)])
    mute = shown["flags"].map(lambda flags: "empty generations" in str(flags)).astype(bool)
    shown = shown.set_index(shown["label"].mask(mute, shown["label"] + " (empty generations)"))
    return 100 * shown[list(columns)].rename(columns=columns).astype(np.float64)
