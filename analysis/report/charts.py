"""The report's interactive charts, as Plotly's JSON."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import pandas as pd

from analysis import series
from analysis.findings import chosen_of, leak_text, utility_text
from analysis.series import colour
from analysis.sweep import Case

Chart = dict[str, Any]

_SYMBOLS = (
    "circle",
    "triangle-up",
    "triangle-down",
    "cross",
    "triangle-left",
    "triangle-right",
    "x",
    "pentagon",
)
_REFERENCE_SYMBOLS = {"base": "square-open", "vanilla": "diamond-open", "retrain": "star-open"}
_CURVE_TITLES = {"val_leak": "validation leak", "val_utility": "validation utility"}


def _text(value: object) -> str:
    """Plotly reads its labels as a kind of HTML."""
    return escape(str(value), quote=False)


def _values(values: Iterable[Any]) -> list[Any]:
    return [
        _text(v) if isinstance(v, str) else float(f"{v:.5g}") if math.isfinite(v) else None for v in values
    ]


def _chart(
    data: list[dict[str, Any]], height: int, x: dict[str, Any], y: dict[str, Any], **layout: Any
) -> Chart:
    axis = {"automargin": True, "zeroline": False, "gridcolor": "#e8e8e8"}
    frame = {"height": height, "margin": {"t": 30, "r": 10, "b": 45, "l": 55}, "hovermode": "closest"}
    return {"data": data, "layout": frame | {"xaxis": axis | x, "yaxis": axis | y} | layout}


def _title(text: str) -> dict[str, Any]:
    return {"title": {"text": _text(text), "font": {"size": 13}}}


def _points(settings: pd.DataFrame, name: str, **style: Any) -> dict[str, Any]:
    hints = [
        f"{_text(row['label']).replace(' ', '<br>')}<br>leak {leak_text(row)}<br>utility {utility_text(row)}"
        f"<br>setting {row['setting']}"
        for row in settings.to_dict("records")
    ]
    place = {"x": _values(settings["leak"]), "y": _values(settings["utility"])}
    return {"name": _text(name), "mode": "markers", "hovertext": hints, "hoverinfo": "text"} | place | style


def _plane(data: list[dict[str, Any]], **layout: Any) -> Chart:
    x = _title("Leak on test (lower is better)") | {"tickformat": ".0%"}
    return _chart(data, 470, x, _title("Utility on test (higher is better)"), showlegend=True, **layout)


def tradeoff(case: Case) -> Chart:
    data, shapes = [], []
    for index, (method, settings) in enumerate(case.trials.groupby("method", sort=False)):
        size = 10 if len(case.trials) < 200 else 6
        marker = {
            "color": colour(index),
            "symbol": _SYMBOLS[index % len(_SYMBOLS)],
            "size": size,
            "opacity": 0.8,
        }
        line = {
            "mode": "lines",
            "line": {"color": colour(index), "width": 1},
            "showlegend": False,
            "hoverinfo": "skip",
        }
        data.append(_points(series.front_of(settings), str(method), legendgroup=str(index), **line))
        data.append(_points(settings, str(method), legendgroup=str(index), marker=marker))
    for method, settings in case.references.groupby("method", sort=False):
        data.append(
            _points(
                settings,
                str(method),
                marker={"symbol": _REFERENCE_SYMBOLS[str(method)], "size": 13, "color": "#000"},
            )
        )
    if pd.notna(case.vanilla["utility"]):
        floor, line = (
            case.sweep.floor * float(case.vanilla["utility"]),
            {"dash": "dot", "color": "#666", "width": 1},
        )
        label = {
            "text": "utility floor",
            "font": {"size": 11, "color": "#666"},
            "yanchor": "top",
            "textposition": "start",
        }
        shapes.append(
            {
                "type": "line",
                "xref": "paper",
                "x0": 0,
                "x1": 1,
                "y0": floor,
                "y1": floor,
                "line": line,
                "label": label,
            }
        )
    if (chosen := chosen_of(case)) is not None:
        bars = {
            f"error_{axis}": {
                "array": _values([chosen[f"{score}_high"] - chosen[score]]),
                "arrayminus": _values([chosen[score] - chosen[f"{score}_low"]]),
                "thickness": 1,
            }
            for axis, score in (("x", "leak"), ("y", "utility"))
        }
        marker = {"symbol": "circle-open", "size": 22, "color": "crimson", "line": {"width": 2}}
        data.append(_points(case.trials[case.trials["chosen"]], "chosen", marker=marker, **bars))
    return _plane(data, shapes=shapes)


def overlay(cases: Sequence[Case]) -> Chart:
    data: list[dict[str, Any]] = []
    for index, case in enumerate(cases):
        name, own = f"{case.sweep.name}: {case.label}", {"color": colour(index), "size": 9}
        data.append(
            _points(
                series.front_of(case.trials), name, mode="lines+markers", marker=own, legendgroup=str(index)
            )
        )
        vanilla = case.references[case.references["method"] == "vanilla"]
        data.append(
            _points(
                vanilla,
                name,
                marker=own | {"symbol": "diamond-open"},
                legendgroup=str(index),
                showlegend=False,
            )
        )
    return _plane(data, legend={"orientation": "h", "y": -0.2})


def effect(own: series.Effect) -> Chart:
    data: list[dict[str, Any]] = []
    for index, score in enumerate(("utility", "leak")):
        shared = {"name": score, "legendgroup": score, "marker": {"color": colour(index)}}
        data.append(
            shared | {"x": _values(own.means["x"]), "y": _values(own.means[score]), "mode": "lines+markers"}
        )
        data.append(
            shared
            | {
                "x": _values(own.points["x"]),
                "y": _values(own.points[score]),
                "mode": "markers",
                "opacity": 0.35,
            }
            | {"showlegend": False, "hovertext": _values(own.points["label"]), "hoverinfo": "text+y"}
        )
    kind = "log" if own.log else "linear" if pd.api.types.is_float_dtype(own.points["x"]) else "category"
    x = _title(f"{own.method}: {own.parameter}") | {"type": kind, "exponentformat": "e"}
    if kind != "category":
        x |= {"tickvals": _values(own.means["x"]), "ticktext": [f"{value:.3g}" for value in own.means["x"]]}
    return _chart(data, 300, x, {"range": [-0.05, 1.05]}, legend={"orientation": "h", "y": 1.15})


def curves(case: Case) -> tuple[list[Chart], list[Chart], list[tuple[str, str]]]:
    """The validation charts, the training charts, and the key to their colours."""
    found = series.curves(case)
    colours = {
        label: colour(i)
        for i, label in enumerate(dict.fromkeys(label for own in found.values() for label in own))
    }
    charts = {}
    for name, bands in found.items():
        data: list[dict[str, Any]] = []
        for label, band in bands.items():
            steps = _values(band["step"])
            if (band["min"] < band["max"]).any():
                edge = {
                    "x": steps + steps[::-1],
                    "y": _values([*band["min"], *band["max"][::-1]]),
                    "mode": "none",
                }
                data.append(
                    edge | {"fill": "toself", "fillcolor": f"{colours[label]}26", "hoverinfo": "skip"}
                )
            mode = "lines+markers" if len(band) < 20 else "lines"
            line = {"name": _text(label), "line": {"color": colours[label]}, "hoverlabel": {"namelength": -1}}
            data.append({"x": steps, "y": _values(band["mean"]), "mode": mode} | line)
        charts[name] = _chart(
            data, 300, _title("step"), _title(_CURVE_TITLES.get(name, name)), showlegend=False
        )
    validation = [charts.pop(name) for name in _CURVE_TITLES if name in charts]
    return validation, list(charts.values()), list(colours.items())


def relearning(rows: pd.DataFrame) -> Chart:
    names = {
        "value": "this trial",
        "vanilla": "Vanilla",
        "control": str(rows["control_model"].iloc[0]).title(),
    }
    data = [
        {
            "x": _values(rows["step"]),
            "y": _values(rows[column]),
            "name": name,
            "line": {"color": colour(index)},
        }
        for index, (column, name) in enumerate(names.items())
    ]
    y = _title("leak") | {"range": [-0.03, 1.03], "tickformat": ".0%"}
    return _chart(data, 280, _title(f"steps of {rows['attack'].iloc[0]}"), y)


def families(table: pd.DataFrame) -> Chart:
    heat = {"type": "heatmap", "x": list(table.columns), "y": _values(table.index), "zmin": 0, "zmax": 100}
    heat |= {
        "z": [_values(row) for row in table.to_numpy()],
        "texttemplate": "%{z:.0f}",
        "xgap": 2,
        "ygap": 2,
    }
    heat |= {"colorscale": [[0, "#f7fbff"], [1, "#08519c"]], "showscale": False, "hoverongaps": False}
    plain = {"type": "category", "showgrid": False}
    return _chart([heat], 80 + 26 * len(table), plain | {"side": "top"}, plain | {"autorange": "reversed"})
