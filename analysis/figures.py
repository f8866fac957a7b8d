"""Figures for papers, as PDF and PNG."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from analysis import series
from analysis.rows import Setting
from analysis.series import colour
from analysis.sweep import Case, Sweep

_MARKERS = "o^vP<>Xph"
_REFERENCE_MARKERS = {"base": "s", "vanilla": "D", "retrain": "*"}
_STYLE: Any = {
    "text.parse_math": False,  # names are plain text: a $ must not start a formula
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # publishers refuse the default
}
_TITLES = {"val_leak": "Validation leak", "val_utility": "Validation utility"}
_Panel = Callable[[Any], None]


def write_figures(sweeps: Sequence[Sweep], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(_STYLE):
        for name, panels, size in _figures(sweeps):
            if not panels:
                continue
            columns = min(3, len(panels))
            rows = math.ceil(len(panels) / columns)
            figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
            for index, panel in enumerate(panels, 1):
                panel(figure.add_subplot(rows, columns, index))
            figure.savefig(folder / f"{name}.png", dpi=130)
            figure.set_layout_engine("none")  # the layout is done, and takes most of the time
            figure.savefig(folder / f"{name}.pdf", metadata={"CreationDate": None})


def _figures(sweeps: Sequence[Sweep]) -> Iterator[tuple[str, Sequence[_Panel], tuple[float, float]]]:
    """Yield each figure's file name, its panels, and a panel's size in inches."""
    cases = [case for sweep in sweeps for case in sweep.cases]
    yield "tradeoff", [partial(_tradeoff, case) for case in cases], (7.6, 4.4)
    if len(sweeps) > 1:
        yield "fronts", [partial(_overlay, cases)], (8.5, 4.6)
    for number, case in enumerate(cases, 1):
        slug = re.sub(r"[^A-Za-z0-9.]+", "-", case.label).strip("-")[:60]
        suffix = f"-{number}-{slug}" if len(cases) > 1 else ""
        yield f"parameters{suffix}", [partial(_effect, effect) for effect in series.effects(case)], (4.2, 3.2)
        curves = {name: bands for name, bands in series.curves(case).items() if name in _TITLES}
        yield f"curves{suffix}", [partial(_curves, *curve) for curve in curves.items()], (5.2, 3.8)
        table = series.families(case)
        if table is not None:
            yield f"families{suffix}", [partial(_heatmap, case.label, table)], (7.5, 1.4 + 0.3 * len(table))


def _plane(axes: Any, title: str) -> None:
    axes.set(title=title, xlabel=series.LEAK_AXIS, ylabel=series.UTILITY_AXIS)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)


def _legend(axes: Any) -> None:
    # Handles are passed by hand, since a label that starts with _ would be dropped.
    handles = [artist for artist in axes.get_children() if artist.get_gid()]
    if handles:
        labels = [artist.get_gid() for artist in handles]
        beside = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False}
        axes.legend(handles, labels, fontsize="small", labelspacing=0.8, **beside)


def _tradeoff(case: Case, axes: Any) -> None:
    _plane(axes, case.label)
    for index, (method, settings) in enumerate(case.trials.groupby("method", sort=False)):
        front = series.front_of(settings)
        axes.plot(front["leak"], front["utility"], color=colour(index), linewidth=1, alpha=0.6)
        style = {"marker": _MARKERS[index % len(_MARKERS)], "color": colour(index), "alpha": 0.8}
        axes.scatter(settings["leak"], settings["utility"], gid=method, **style)
    for row in Setting.list_of(case.references.dropna(subset=["leak", "utility"])):
        style = {"marker": _REFERENCE_MARKERS[row.method], "facecolors": "none", "edgecolors": "black"}
        axes.scatter(row.leak, row.utility, s=90, gid=row.method, zorder=3, **style)
        if row.method == "vanilla":
            label = f"{case.sweep.floor:.0%} of Vanilla's utility"
            axes.axhline(case.sweep.floor * row.utility, color="0.4", linestyle=":", gid=label)
    chosen = case.chosen
    if chosen:
        label = "chosen: " + chosen.label.replace(" ", "\n")
        ring = {"s": 280, "facecolors": "none", "edgecolors": "crimson"}
        axes.scatter(chosen.leak, chosen.utility, gid=label, zorder=4, **ring)
        axes.plot([chosen.leak_low, chosen.leak_high], [chosen.utility] * 2, color="crimson", linewidth=1)
        axes.plot([chosen.leak] * 2, [chosen.utility_low, chosen.utility_high], color="crimson", linewidth=1)
    _legend(axes)


def _overlay(cases: Sequence[Case], axes: Any) -> None:
    _plane(axes, "Fronts")
    for index, case in enumerate(cases):
        front = series.front_of(case.trials)
        label = f"{case.sweep.name}\n{case.label}"
        axes.plot(front["leak"], front["utility"], "o-", color=colour(index), gid=label)
    _legend(axes)


def _effect(effect: series.Effect, axes: Any) -> None:
    for index, score in enumerate(("utility", "leak")):
        axes.plot(effect.means["x"], effect.means[score], "o-", color=colour(index), label=score)
        axes.scatter(effect.points["x"], effect.points[score], color=colour(index), s=10, alpha=0.35)
    axes.set(title=effect.method, xlabel=effect.parameter, ylim=(-0.04, 1.04))
    if effect.log:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    axes.legend(fontsize="small")


def _curves(name: str, bands: dict[str, Any], axes: Any) -> None:
    for index, (label, band) in enumerate(bands.items()):
        axes.plot(band["step"], band["mean"], ".-", color=colour(index), label=label)
        axes.fill_between(band["step"], band["min"], band["max"], color=colour(index), alpha=0.15, lw=0)
    axes.set(xlabel="Step", ylabel=_TITLES[name])
    axes.legend(fontsize="x-small")


def _heatmap(title: str, table: Any, axes: Any) -> None:
    axes.imshow(table.to_numpy(), cmap="Blues", vmin=0, vmax=100, aspect="auto")
    axes.set_xticks(range(table.shape[1]), [name.replace(" ", "\n") for name in table.columns])
    axes.set_yticks(range(len(table)), table.index)
    axes.set_title(f"{title}: recovered, in %")
    for (row, column), value in np.ndenumerate(table.to_numpy()):
        text = "missing" if math.isnan(value) else f"{value:.0f}"
        ink = "white" if value > 55 else "black"
        axes.text(column, row, text, ha="center", va="center", color=ink, size=8)
