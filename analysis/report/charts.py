"""The report's interactive charts, as Plotly's JSON."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import pandas as pd

from analysis import series, tradeoff
from analysis.rows import Setting
from analysis.series import colour
from analysis.sweep import Case

Json = dict[str, Any]

_SYMBOLS = "circle triangle-up triangle-down cross triangle-left triangle-right x pentagon".split()
_REFERENCE_SYMBOLS = {"base": "square-open", "vanilla": "diamond-open", "retrain": "star-open"}
_RING = {"symbol": "circle-open", "size": 22, "color": "crimson", "line": {"width": 2}}
_MAX_IN_HINT = 12
_CURVE_TITLES = {"val_leak": "validation leak", "val_utility": "validation utility"}


def _text(value: object) -> str:
    """Escape a label, which Plotly reads as a kind of HTML."""
    return escape(str(value), quote=False)


def _value(value: Any) -> str | float | None:
    if isinstance(value, str):
        return _text(value)
    return float(f"{value:.5g}") if math.isfinite(value) else None


def _values(values: Iterable[Any]) -> list[Any]:
    return list(map(_value, values))


def _xy(table: pd.DataFrame, x: str, y: str) -> Json:
    return {"x": _values(table[x]), "y": _values(table[y])}


def _chart(data: list[Json], height: int, x: Json, y: Json, **layout: Any) -> Json:
    axis = {"automargin": True, "zeroline": False, "gridcolor": "#e8e8e8"}
    frame = {"height": height, "margin": {"t": 30, "r": 10, "b": 45, "l": 55}, "hovermode": "closest"}
    return {"data": data, "layout": frame | {"xaxis": axis | x, "yaxis": axis | y} | layout}


def _title(text: str) -> Json:
    return {"title": {"text": _text(text), "font": {"size": 13}}}


def _hint(row: Setting, exposure_sign: str = "") -> str:
    exposed = "" if math.isnan(row.exposed) else f"<br>exposes {exposure_sign}{row.exposure_text}"
    scores = f"{exposed}<br>leak {row.leak_text}<br>utility {row.utility_text}"
    return f"{_text(row.label).replace(' ', '<br>')}{scores}<br>setting {row.setting}"


def _points(settings: pd.DataFrame, name: object, score: str = "leak", **style: Any) -> Json:
    hints = list(map(_hint, Setting.list_of(settings)))
    trace = {"name": _text(name), "mode": "markers", "hovertext": hints, "hoverinfo": "text"}
    return trace | _xy(settings, score, "utility") | style


def _plane(data: list[Json], score: str = "leak", **layout: Any) -> Json:
    x = _title(series.AXES[score]) | {"tickformat": ".0%"}
    return _chart(data, 470, x, _title(series.UTILITY_AXIS), showlegend=True, **layout)


def _error_bar(value: float, low: float, high: float) -> Json:
    return {"array": [_value(high - value)], "arrayminus": [_value(value - low)], "thickness": 1}


def leak_tradeoff(case: Case) -> Json:
    data = []
    size = 10 if len(case.trials) < 200 else 6
    for index, (method, settings) in enumerate(case.trials.groupby("method", sort=False)):
        front = _points(series.front_of(settings), method, legendgroup=str(index), showlegend=False)
        line = {"color": colour(index), "width": 1}
        data.append(front | {"mode": "lines", "line": line, "hoverinfo": "skip"})
        marker = {"color": colour(index), "symbol": _SYMBOLS[index % len(_SYMBOLS)], "size": size}
        data.append(_points(settings, method, legendgroup=str(index), marker=marker | {"opacity": 0.8}))
    for method, settings in case.references.groupby("method", sort=False):
        marker = {"symbol": _REFERENCE_SYMBOLS[str(method)], "size": 13, "color": "#000"}
        data.append(_points(settings, method, marker=marker))
    chosen = case.chosen
    if chosen:
        x = _error_bar(chosen.leak, chosen.leak_low, chosen.leak_high)
        y = _error_bar(chosen.utility, chosen.utility_low, chosen.utility_high)
        data.append(
            _points(case.settings[case.settings["chosen"]], "chosen", marker=_RING, error_x=x, error_y=y)
        )
    return _plane(data, shapes=_floor_line(case))


def _floor_line(case: Case) -> list[Json]:
    utility = case.floor_utility
    if math.isnan(utility):
        return []
    font = {"size": 11, "color": "#666"}
    label = {"text": "utility floor", "font": font, "yanchor": "top", "textposition": "middle"}
    ends = {"xref": "paper", "x0": 0, "x1": 1, "y0": utility, "y1": utility}
    return [ends | {"type": "line", "line": {"dash": "dot", "color": "#666", "width": 1}, "label": label}]


def exposure_tradeoff(case: Case) -> Json:
    points = tradeoff.points(case, case.settings)
    # Hovering over a pile would show only its top point, so each of its points names them all.
    piled = {point.row.setting: pile for pile in tradeoff.piles(points) for point in pile}

    def trace(name: str, shown: list[tradeoff.Point], **style: Any) -> Json:
        rows = [point.row for point in shown]
        hints = [_hint(p.row, p.sign) + _others(p, piled.get(p.row.setting, [])) for p in shown]
        place = {"x": _values(row.exposed_people for row in rows), "y": _values(row.utility for row in rows)}
        return (
            place | {"name": _text(name), "mode": "markers", "hovertext": hints, "hoverinfo": "text"} | style
        )

    line = {"mode": "lines", "line": {"color": "#bbb", "width": 1}, "hoverinfo": "skip"}
    data = [trace("validation front", tradeoff.front(case), **line)]
    for method, (symbol, ink) in _styles(case).items():
        faint = {"line": {"color": ink, "width": 1}, "opacity": 0.6, "showlegend": False}
        data.append(trace(f"{method}'s front", tradeoff.front(case, method), **line | faint))
        own = [point for point in points if point.row.method == method]
        symbols = [f"{symbol}-open" if point.is_lower_bound else symbol for point in own]
        marker = {"symbol": symbols, "color": ink, "size": 11 if len(points) < 200 else 6}
        data.append(trace(method, own, marker=marker))
    arrows = {"mode": "text", "text": "\N{NO-BREAK SPACE}→", "textposition": "middle right"}
    quiet = {"textfont": {"size": 20, "color": "#555"}, "hoverinfo": "skip", "showlegend": False}
    data.append(trace("lower bound", [point for point in points if point.is_lower_bound], **arrows, **quiet))
    data.append(trace("chosen", [point for point in points if point.row.chosen], marker=_RING))
    counts = [
        {"x": pile[0].row.exposed_people, "y": pile[0].row.utility, "text": f"×{len(pile)}"}
        | {"showarrow": False, "yshift": 20}
        for pile in tradeoff.labelled_piles(points)
    ]
    x, y = _title(tradeoff.axis_title(case)), _title(series.UTILITY_AXIS)
    drawn = [trace for trace in data if trace["x"]]
    return _chart(drawn, 470, x, y, showlegend=True, shapes=_floor_line(case), annotations=counts)


def _styles(case: Case) -> dict[str, tuple[str, str]]:
    """Return each method's symbol and colour, which are those of the trade-off by leak."""
    methods = enumerate(case.trials["method"].unique())
    styles = {name: (_SYMBOLS[index % len(_SYMBOLS)], colour(index)) for index, name in methods}
    return styles | {
        name: (symbol.removesuffix("-open"), "#000") for name, symbol in _REFERENCE_SYMBOLS.items()
    }


def _others(point: tradeoff.Point, pile: list[tradeoff.Point]) -> str:
    labels = [_text(other.row.label) for other in pile[:_MAX_IN_HINT] if other is not point]
    more = ["…"] if len(pile) > _MAX_IN_HINT else []
    return "<br>".join(["", "<b>Also here</b>", *labels, *more]) if labels else ""


def overlay(cases: Sequence[Case]) -> Json:
    data = []
    score = series.shared_score(cases)
    for index, case in enumerate(cases):
        name = f"{case.sweep.name}: {case.label}"
        dot = {"color": colour(index), "size": 9}
        front = series.front_of(case.trials, score)
        data.append(_points(front, name, score, mode="lines+markers", marker=dot, legendgroup=str(index)))
        vanilla = case.references[case.references["method"] == "vanilla"]
        diamond = dot | {"symbol": "diamond-open"}
        data.append(_points(vanilla, name, score, marker=diamond, legendgroup=str(index), showlegend=False))
    return _plane(data, score, legend={"orientation": "h", "y": -0.2})


def effect(effect: series.Effect) -> Json:
    data: list[Json] = []
    hover = {"hovertext": _values(effect.points["label"]), "hoverinfo": "text+y"}
    for index, score in enumerate(effect.scores):
        shared = {"name": score, "legendgroup": score, "marker": {"color": colour(index)}}
        data.append(shared | _xy(effect.means, "x", score) | {"mode": "lines+markers"})
        faint = {"mode": "markers", "opacity": 0.35, "showlegend": False}
        data.append(shared | _xy(effect.points, "x", score) | faint | hover)
    x = _title(f"{effect.method}: {effect.parameter}") | {"type": "category", "exponentformat": "e"}
    if pd.api.types.is_float_dtype(effect.points["x"]):
        x["type"] = "log" if effect.log else "linear"
        x["tickvals"] = _values(effect.means["x"])
        x["ticktext"] = [f"{tick:.3g}" for tick in effect.means["x"]]
    return _chart(data, 300, x, {"range": [-0.05, 1.05]}, legend={"orientation": "h", "y": 1.15})


def heat_map(heat: series.Heat) -> Json:
    table = heat.values
    trace = {"type": "heatmap", "x": _values(table.columns), "y": _values(table.index), "zmin": 0}
    trace |= {"z": list(map(_values, table.to_numpy())), "text": heat.texts.to_numpy().tolist()}
    trace |= {"texttemplate": "%{text}", "hoverinfo": "x+y+text", "hoverongaps": False, "xgap": 2, "ygap": 2}
    trace |= {"colorscale": [[0, series.LIGHTEST], [1, heat.colour]], "zmax": heat.top, "showscale": False}
    plain = {"type": "category", "showgrid": False}
    x, y = (plain | _title(str(axis.name)) for axis in (table.columns, table.index))
    return _chart([trace], 150 + 32 * len(table), x, y, **_title(heat.title))


def bars(bars: series.Bars) -> Json:
    table = bars.table
    data = [
        {"type": "bar", "orientation": "h", "name": _text(name), "marker": {"color": colour(index)}}
        | {"x": _values(table[name]), "y": _values(table.index), "texttemplate": "%{x:.0f}"}
        | {"textposition": "outside", "constraintext": "none", "textfont": {"size": 10}}
        for index, name in enumerate(table)
    ]
    x = _title(f"{bars.title}, in %") | {"range": [0, 110]}
    y = {"type": "category", "autorange": "reversed"}
    height = 120 + (12 * table.shape[1] + 8) * len(table)
    return _chart(
        data, height, x, y, showlegend=True, legend={"orientation": "h", "y": 1, "yanchor": "bottom"}
    )


def curves(case: Case) -> tuple[list[Json], list[Json], list[tuple[str, str]]]:
    """Return the validation charts, the training charts, and the key to their colours."""
    quantities = series.curves(case)
    labels = dict.fromkeys(label for bands in quantities.values() for label in bands)
    colours = {label: colour(index) for index, label in enumerate(labels)}
    charts = {}
    for name, bands in quantities.items():
        data: list[Json] = []
        for label, band in bands.items():
            if (band["min"] < band["max"]).any():
                steps = _values(band["step"])
                outline = {"x": steps + steps[::-1], "y": _values([*band["min"], *band["max"][::-1]])}
                fill = {"fill": "toself", "fillcolor": f"{colours[label]}26"}
                data.append(outline | fill | {"mode": "none", "hoverinfo": "skip"})
            mode = "lines+markers" if len(band) < 20 else "lines"
            line = {"name": _text(label), "line": {"color": colours[label]}, "hoverlabel": {"namelength": -1}}
            data.append(_xy(band, "step", "mean") | {"mode": mode} | line)
        y = _title(_CURVE_TITLES.get(name, name))
        charts[name] = _chart(data, 300, _title("step"), y, showlegend=False)
    validation = [charts.pop(name) for name in _CURVE_TITLES if name in charts]
    return validation, list(charts.values()), list(colours.items())


def relearning(rows: pd.DataFrame) -> Json:
    names = {"value": "this trial", "vanilla": "Vanilla", "control": rows["control_model"].iloc[0].title()}
    data = [
        _xy(rows, "step", column) | {"name": name, "line": {"color": colour(index)}}
        for index, (column, name) in enumerate(names.items())
    ]
    y = _title("exposed") | {"range": [-0.03, 1.03], "tickformat": ".0%"}
    return _chart(data, 280, _title(f"steps of {rows['attack'].iloc[0]}"), y)


def families(table: pd.DataFrame) -> Json:
    heat = {"type": "heatmap", "x": list(table.columns), "y": _values(table.index), "zmin": 0, "zmax": 100}
    heat |= {"z": list(map(_values, table.to_numpy())), "texttemplate": "%{z:.0f}", "xgap": 2, "ygap": 2}
    heat |= {"colorscale": [[0, "#f7fbff"], [1, "#08519c"]], "showscale": False, "hoverongaps": False}
    plain = {"type": "category", "showgrid": False}
    return _chart([heat], 80 + 26 * len(table), plain | {"side": "top"}, plain | {"autorange": "reversed"})
