"""The numbers behind each chart, which the page and the printed figures both draw."""

from dataclasses import dataclass

import pandas as pd

from analysis.findings import FAMILIES
from analysis.front import validation_front
from analysis.sweep import Case

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F3C8D", "#8C613C", "#3B3B3B")
LEAK_AXIS = "Leak on test (lower is better)"
UTILITY_AXIS = "Utility on test (higher is better)"
_MAX_CURVES = 9
_MAX_HEATMAP_ROWS = 30
_MAX_LEVELS = 12


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def front_of(settings: pd.DataFrame) -> pd.DataFrame:
    """Return the settings on the validation front that have test scores, in the front's order."""
    return validation_front(settings).dropna(subset=["leak", "utility"]).sort_values(["val_leak", "leak"])


@dataclass(frozen=True)
class Effect:
    """Test leak and utility against one parameter: each setting, and the mean at each value."""

    method: str
    parameter: str
    points: pd.DataFrame  # x, leak, utility, label
    means: pd.DataFrame  # x, leak, utility
    log: bool


def effects(case: Case) -> list[Effect]:
    """Return an effect for each parameter that takes several values among the scored settings."""
    scored = case.trials.dropna(subset=["utility"])
    return [
        _effect(method, parameter, scored[scored["method"] == method])
        for method, parameters in case.sweep.swept.items()
        for parameter in parameters
        if parameter in scored and scored.loc[scored["method"] == method, parameter].nunique(dropna=False) > 1
    ]


def _effect(method: str, parameter: str, settings: pd.DataFrame) -> Effect:
    x = settings[parameter]
    numeric = pd.api.types.is_any_real_numeric_dtype(x) and x.notna().all()
    x = x.astype(float) if numeric else x.astype(object).fillna("none").map(str)
    points = settings[["leak", "utility", "label"]].assign(x=x)
    if numeric and x.nunique() > _MAX_LEVELS:  # sampled values are pooled into bins of equal size
        bins = pd.qcut(x, 6, duplicates="drop").to_numpy()
        means = points.groupby(bins).agg({"x": "median", "leak": "mean", "utility": "mean"})
    else:
        means = points.groupby("x", as_index=False)[["leak", "utility"]].mean()
    log = bool(numeric and x.min() > 0 and x.max() >= 10 * x.min())
    return Effect(method, parameter, points, means.sort_values("x"), log)


def curves(case: Case) -> dict[str, dict[str, pd.DataFrame]]:
    """Return, by quantity and setting, a table of `step` and the `mean`, `min` and `max` over the seeds."""
    found: dict[str, dict[str, pd.DataFrame]] = {"val_leak": {}, "val_utility": {}}
    shown = case.notable(_MAX_CURVES)
    trials = case.rows[case.rows["setting"].isin(shown["setting"])]
    points = case.sweep.curves[case.sweep.curves["trial"].isin(trials["trial"])]
    vanilla = case.rows[case.rows["method"] == "vanilla"]
    for setting, label, method in shown[["setting", "label", "method"]].itertuples(index=False):
        logged = points[points["trial"].isin(trials.loc[trials["setting"] == setting, "trial"])]
        for name, values in logged.groupby("name", sort=False, observed=True):
            band = values.groupby("step")["value"].agg(["mean", "min", "max"])
            if name in ("val_leak", "val_utility") and method not in case.sweep.manifest.get("from_base", []):
                band.loc[0] = vanilla[name].agg(["mean", "min", "max"])
            found.setdefault(str(name), {})[label] = band.sort_index().reset_index()
    return {name: bands for name, bands in found.items() if bands}


def families(case: Case) -> pd.DataFrame | None:
    """Return each setting's recovery in percent, by family and side, where the benchmark has them."""
    columns = {f"full_{side}_{name}": f"{side} {name}" for side in ("forget", "retain") for name in FAMILIES}
    if not columns.keys() <= set(case.settings):
        return None
    shown = pd.concat([case.references, case.notable(_MAX_HEATMAP_ROWS)])
    empty = shown["flags"].map(lambda flags: "empty generations" in str(flags)).astype(bool)
    shown = shown.set_index(shown["label"].mask(empty, shown["label"] + " (empty generations)"))
    return 100 * shown[list(columns)].rename(columns=columns).astype(float)
