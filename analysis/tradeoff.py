"""The trade-off figure: test leak against test utility, one panel a case."""

import math
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from analysis.front import CASE, REFERENCES, pool_seeds
from analysis.labels import Swept, case_label, setting_label

_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]  # safe for colour blindness
_MARKERS = "o^vP<>Xph"
_REFERENCE_MARKERS = {"base": "s", "vanilla": "D", "retrain": "*"}


def draw_tradeoff(results: pd.DataFrame, swept: Swept, utility_floor: float, path: Path) -> None:
    cases = [rows for _, rows in pool_seeds(results).groupby(CASE, dropna=False, sort=False)]
    methods = [name for name in results["method"].unique() if name not in REFERENCES]
    columns = min(3, len(cases))
    rows = math.ceil(len(cases) / columns)
    # Names are plain text: a $ must not start a formula.
    with matplotlib.rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        figure = Figure(figsize=(7 * columns, 4.6 * rows), layout="constrained")
        for index, settings in enumerate(cases, 1):
            _panel(figure.add_subplot(rows, columns, index), settings, methods, swept, utility_floor)
        figure.savefig(path, dpi=130)


def _panel(axes: Any, settings: pd.DataFrame, methods: list[str], swept: Swept, utility_floor: float) -> None:
    axes.set(
        title=case_label(settings.iloc[0]),
        xlabel="Leak (lower is better)",
        ylabel="Utility (higher is better)",
    )
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    settings = settings.dropna(subset=["leak", "utility"])
    front = settings[settings["on_front"]].sort_values(["val_leak", "val_utility"])
    if len(front) > 1:
        axes.plot(front["leak"], front["utility"], color="0.6", linewidth=1, label="front on validation")
    for method, points in settings.groupby("method", sort=False):
        if method in REFERENCES:
            style = {
                "marker": _REFERENCE_MARKERS[method],
                "facecolors": "none",
                "edgecolors": "black",
                "s": 90,
            }
        else:
            index = methods.index(method)
            style = {
                "marker": _MARKERS[index % len(_MARKERS)],
                "color": _COLOURS[index % len(_COLOURS)],
                "alpha": 0.8,
            }
        axes.scatter(points["leak"], points["utility"], label=method, zorder=3, **style)
        if method == "vanilla":
            floor = utility_floor * points["utility"].mean()
            axes.axhline(floor, color="0.4", linestyle=":", label=f"{utility_floor:.0%} of Vanilla's utility")
    for _, row in settings[settings["chosen"]].iterrows():
        label = f"chosen: {row['method']} {setting_label(row, swept)}"
        axes.scatter(
            row["leak"], row["utility"], s=280, facecolors="none", edgecolors="crimson", label=label, zorder=4
        )
    if len(settings):
        axes.legend(fontsize="small", labelspacing=0.9)
