"""`report.html`: one file that needs no network, with the recommendation first."""

from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup

from analysis import audit, findings, series
from analysis.compare import standings
from analysis.intervals import bound_of_none
from analysis.report import charts
from analysis.sweep import Case, Sweep
from analysis.tables import paper_tables

_MOST_SETTINGS = 40
_MOST_AUDITS, _MOST_AUDITS_IN_FULL = 200, 12


def _case(case: Case) -> dict[str, Any]:
    listed = case.notable(_MOST_SETTINGS).sort_values(
        ["val_leak", "val_utility"], ascending=[True, False], kind="stable"
    )
    chosen, heat = findings.chosen_of(case), series.families(case)
    labels = dict(zip(case.settings["setting"], case.settings["label"], strict=True))
    validation, training, key = charts.curves(case)
    return {
        "case": case,
        "recommendation": findings.recommendation(case),
        "chosen": chosen,
        "doubtful": chosen is None or bool(findings.doubts(case)),
        "parameters": {} if chosen is None else _parameters(case, chosen),
        "export": None if chosen is None else best_trial(case),
        "flags": findings.flags(case),
        "crossed": findings.crossed_risks(case),
        "tradeoff": charts.tradeoff(case),
        "settings": pd.concat([case.references, listed]).to_dict("records"),
        "unlisted": case.trials["val_utility"].notna().sum() - len(listed),
        "bound": bound_of_none(case.people) if case.people else None,
        "audits": [
            _audit(case, trial, in_full=place < _MOST_AUDITS_IN_FULL)
            for place, trial in enumerate(list(case.audits)[:_MOST_AUDITS])
        ],
        "standings": standings(case),
        "effects": [charts.effect(effect) for effect in series.effects(case)],
        "validation_curves": validation,
        "training_curves": training,
        "curve_key": key,
        "families": None if heat is None else charts.families(heat),
        "unfinished": [
            row | {"label": labels[row["setting"]]}
            for row in case.rows[case.rows["status"] != "finished"].to_dict("records")
        ],
    }


def _audit(case: Case, trial: str, in_full: bool) -> dict[str, Any]:
    rows = case.audits[trial]
    curves = rows[rows["step"].notna()].groupby("attack", sort=False)
    return {
        "trial": trial,
        "label": case.label_of(trial),
        "verdict": audit.verdict(rows),
        "words": audit.in_words(rows),
        "attacks": [audit.worst(own) for _, own in rows.groupby("attack", sort=False)] if in_full else [],
        "curves": [charts.relearning(own) for _, own in curves] if in_full else [],
    }


def _parameters(case: Case, setting: Any) -> dict[str, Any]:
    columns = list(case.rows.columns)
    return dict(setting[columns[columns.index("seed") + 1 : columns.index("leak")]].dropna())


def best_trial(case: Case) -> str:
    """Of the chosen setting's seeds, the one that did best on validation."""
    rows = case.rows[case.rows["chosen"]].sort_values(
        ["val_leak", "val_utility"], ascending=[True, False], kind="stable"
    )
    return str(rows["trial"].iloc[0])


def render(sweeps: Sequence[Sweep]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        leak=findings.leak_text,
        utility=findings.utility_text,
        shown=lambda value, form="": "-" if pd.isna(value) else format(value, form),
    )
    cases = [case for sweep in sweeps for case in sweep.cases]
    page = environment.from_string((resources.files(__package__) / "page.html").read_text(encoding="utf-8"))
    return page.render(
        sweeps=sweeps,
        cases=[_case(case) for case in cases],
        warnings=findings.differences(list(sweeps)),
        overlay=charts.overlay(cases) if len(sweeps) > 1 else None,
        tables=[(sweep, table) for sweep in sweeps for table in paper_tables(sweep)],
        plotly=Markup((resources.files("plotly") / "package_data/plotly.min.js").read_text(encoding="utf-8")),
    )
