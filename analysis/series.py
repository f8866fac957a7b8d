"""The numbers behind each chart, which the page and the printed figures both draw."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import pandas as pd

from analysis.findings import FAMILIES
from analysis.front import non_dominated
from analysis.rows import cell
from analysis.sweep import Case
from analysis.tradeoff import lower_bounds

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F3C8D", "#8C613C", "#3B3B3B")
LIGHTEST = "#f4f4f4"
AXES = {"leak": "Leak on test (lower is better)", "exposed": "People exposed, at least (lower is better)"}
UTILITY_AXIS = "Utility on test (higher is better)"
_MAX_CURVES = 9
_MAX_HEATMAP_ROWS = 30
_MAX_LEVELS = 12
_MAX_HEAT_LEVELS = 8
_MAX_BARS = 12
_HEAT_TITLES = {"exposed": "people exposed", "leak": "leak", "utility": "utility"}


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def front_of(settings: pd.DataFrame, score: str = "leak") -> pd.DataFrame:
    """Return the settings on the validation front of `leak` or `exposed` that have test scores, in its order."""
    on_front = settings[non_dominated(settings[f"val_{score}"], settings["val_utility"])]
    return on_front.dropna(subset=[score, "utility"]).sort_values([f"val_{score}", score])


def shared_score(cases: Sequence[Case]) -> str:
    """Return the score by which the cases' fronts can be laid over each other."""
    return "exposed" if all(case.by_exposure for case in cases) else "leak"


@dataclass(frozen=True)
class Effect:
    """Test scores against one parameter: each setting, and the mean at each value."""

    method: str
    parameter: str
    scores: list[str]
    points: pd.DataFrame  # x, label and the scores
    means: pd.DataFrame  # x and the scores
    log: bool


def _varied(case: Case) -> Iterator[tuple[str, list[str], pd.DataFrame]]:
    """Yield each method, the parameters that take several values among its scored settings, and those settings."""
    scored = case.trials.dropna(subset=["utility"])
    for method, parameters in case.sweep.swept.items():
        settings = scored[scored["method"] == method]
        known = [name for name in parameters if name in settings]
        yield method, [name for name in known if settings[name].nunique(dropna=False) > 1], settings


def _is_numeric(values: pd.Series) -> bool:
    return bool(pd.api.types.is_any_real_numeric_dtype(values) and values.notna().all())


def _as_text(values: pd.Series) -> pd.Series:
    return values.astype(object).fillna("none").map(str)


def effects(case: Case) -> list[Effect]:
    return [_effect(method, name, settings) for method, names, settings in _varied(case) for name in names]


def _effect(method: str, parameter: str, settings: pd.DataFrame) -> Effect:
    x = settings[parameter]
    numeric = _is_numeric(x)
    x = x.astype(float) if numeric else _as_text(x)
    # The DRUF paper's figures 8 and 9 call the images' LC the average best similarity.
    named = settings.filter(["utility", "leak", "image_lc", "exposed"]).dropna(axis=1, how="all")
    named = named.rename(columns={"image_lc": "similarity"})
    scores = list(named.columns)
    points = named.assign(x=x, label=settings["label"])
    if numeric and x.nunique() > _MAX_LEVELS:  # sampled values are pooled into bins of equal size
        bins = pd.qcut(x, 6, duplicates="drop").to_numpy()
        means = points.groupby(bins).agg({"x": "median"} | dict.fromkeys(scores, "mean"))
    else:
        means = points.groupby("x", as_index=False)[scores].mean()
    log = bool(numeric and x.min() > 0 and x.max() >= 10 * x.min())
    return Effect(method, parameter, scores, points, means.sort_values("x"), log)


@dataclass(frozen=True)
class Heat:
    """One test score over two parameters: its mean over the seeds and the other parameters."""

    method: str
    score: str
    values: (
        pd.DataFrame
    )  # its index and columns are named after the parameters; null where nothing was scored
    texts: pd.DataFrame
    top: float = 1  # the score that gets the full colour

    @property
    def title(self) -> str:
        return f"{self.method}: {_HEAT_TITLES[self.score]}"

    @property
    def colour(self) -> str:
        """The colour of a score of `top`. That of 0 is `LIGHTEST`."""
        return "#08519c" if self.score == "utility" else "#b2182b"


def heat_maps(case: Case) -> list[list[Heat]]:
    """Return, for each two parameters that a method varies, a map of each score."""
    scores = ["exposed", "leak", "utility"] if case.counted else ["leak", "utility"]
    return [
        [_heat(case, score, settings, _levels(settings[across]), _levels(settings[up])) for score in scores]
        for _, names, settings in _varied(case)
        for across, up in combinations(names, 2)
    ]


def _levels(values: pd.Series) -> pd.Series:
    """Return a parameter's values as ordered labels. Sampled values are pooled into bins of equal size."""
    if not _is_numeric(values):
        return _as_text(values).astype("category")
    values = values.astype(float)
    groups = values if values.nunique() <= _MAX_HEAT_LEVELS else pd.qcut(values, 4, duplicates="drop")
    ranges = values.groupby(groups).agg(["min", "max"])
    names = [f"{low:g}" if low == high else f"{low:.3g} to {high:.3g}" for low, high in ranges.to_numpy()]
    labels = groups.map(dict(zip(ranges.index, names, strict=True)))
    return labels.astype(str).astype(pd.CategoricalDtype(list(dict.fromkeys(names))))


def _heat(case: Case, score: str, settings: pd.DataFrame, across: pd.Series, up: pd.Series) -> Heat:
    values = settings[score].groupby([up, across], observed=False).mean().unstack()
    form = ".3f" if score == "utility" else ".1%"
    texts = values.map(lambda value: cell(value, form, missing=""))
    top = 1.0
    if score == "exposed":
        top = float(case.settings["exposed"].max()) or top  # even Vanilla may expose only a few in a hundred
        at_least = lower_bounds(case)[settings.index].groupby([up, across], observed=False).sum().unstack()
        texts = texts.mask((at_least > 0) & values.notna(), "≥ " + texts)
    return Heat(settings["method"].iloc[0], score, values, texts, top)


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


@dataclass(frozen=True)
class Bars:
    title: str
    table: pd.DataFrame  # in percent: a group of bars a row, and a colour a column


def attribute_columns(table: pd.DataFrame) -> dict[str, str]:
    """Return the column of each attribute's any-path recovery, by the attribute's name."""
    prefix = "full_forget_attribute_"
    columns = [name for name in table if name.startswith(prefix) and f"{name}_count" in table]
    return {name.removeprefix(prefix).replace("_", " "): name for name in columns}


def over_backbones(cases: Sequence[Case]) -> dict[str, pd.DataFrame]:
    """Return the rows to average over these cases' models: those of each setting, and all of MMUN together.

    As in IDUnlearn-Bench, a row is valid unless its answers are empty, which leaves it without a leak.
    """
    if len(cases) < 2:
        return {}
    valid = pd.concat([case.settings for case in cases]).dropna(subset=["leak"])
    groups = {str(label): rows for label, rows in valid.groupby("label", sort=False)}
    mmun = valid[valid["method"].str.startswith("mmun")]
    return groups | ({"all of MMUN": mmun} if len(mmun) else {})


def links(case: Case) -> list[Bars]:
    """Return IDUnlearn-Bench's figures 4a and 4b, where the case has their scores."""
    return [bars for bars in (_attributes(case), _directions(case)) if not bars.table.empty]


def _attributes(case: Case) -> Bars:
    """The paper averages its MMUN settings. A sweep without any gets the mean of all that it has."""
    columns = attribute_columns(case.settings)
    scored = case.trials.dropna(subset=["utility"])
    mmun = scored[scored["method"].str.startswith("mmun")]
    groups = {"mean of MMUN": mmun} if len(mmun) else {"mean of the settings": scored}
    backbones = [other for other in case.sweep.cases if (other.data, other.scope) == (case.data, case.scope)]
    if (of_all := over_backbones(backbones).get("all of MMUN")) is not None:
        groups = {"mean of MMUN over all models": of_all} | groups
    groups |= {name: case.references[case.references["method"] == name] for name in ("vanilla", "retrain")}
    table = pd.DataFrame({name: rows[list(columns.values())].mean() for name, rows in groups.items()})
    table = 100 * table.set_axis(list(columns)).dropna(how="all").dropna(axis=1, how="all")
    return Bars("Attributes that any path gives", table.sort_values(list(table.columns), ascending=False))


def _directions(case: Case) -> Bars:
    columns = {"full_forget_forward": "name to attribute", "full_forget_reverse": "attribute to name"}
    retrain = case.references[case.references["method"] == "retrain"]
    shown = pd.concat([retrain, case.notable(_MAX_BARS)]).set_index("label")
    table = 100 * shown.filter(list(columns)).rename(columns=columns).dropna(how="all")
    return Bars("Vanilla's two-way links that are left", table)
