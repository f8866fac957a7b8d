"""`report.html`: one file that needs no network, with the recommendation first."""

import shlex
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup

from analysis import audit, exposure, findings, series
from analysis.compare import standings
from analysis.intervals import bound_after_zero
from analysis.report import charts
from analysis.report.people import people_section
from analysis.rows import Result, Setting, cell
from analysis.sweep import Case, Sweep, rank
from analysis.tables import paper_tables
from analysis.verdict import verdict

_MAX_SETTINGS = 40
_MAX_AUDITS = 200
_MAX_AUDITS_IN_FULL = 12


def _section(case: Case) -> dict[str, Any]:
    """Return what page.html shows of one case."""
    listed = rank(case.notable(_MAX_SETTINGS))
    settings = case.with_references(listed)
    audited = list(case.audits)[:_MAX_AUDITS]
    families = series.families(case)
    validation, training, key = charts.curves(case)
    return {
        "case": case,
        "verdict": verdict(case),
        "reasons": findings.recommendation(case)[1:],
        "doubtful": _is_doubtful(case),
        "parameters": _parameters(case, case.chosen) if case.chosen else {},
        "flags": findings.flags(case),
        "crossed": findings.crossed_risks(case),
        "by_leak": charts.leak_tradeoff(case),
        "by_exposure": charts.exposure_tradeoff(case) if case.counted else None,
        "people": people_section(case, settings) if case.counted else None,
        "settings": settings,
        "unlisted": case.trials["val_utility"].notna().sum() - len(listed),
        "bound": bound_after_zero(case.people) if case.people else None,
        "audits": [_audit(case, trial, index < _MAX_AUDITS_IN_FULL) for index, trial in enumerate(audited)],
        "standings": standings(case),
        "effects": [charts.effect(effect) for effect in series.effects(case)],
        "heat_maps": [list(map(charts.heat_map, maps)) for maps in series.heat_maps(case)],
        "links": [charts.bars(bars) for bars in series.links(case)],
        "validation_curves": validation,
        "training_curves": training,
        "curve_key": key,
        "families": None if families is None else charts.families(families),
        "unfinished": Result.list_of(case.rows[case.rows["status"] != "finished"]),
    }


def _is_doubtful(case: Case) -> bool:
    if case.chosen is None or findings.doubts(case):
        return True
    # Where no attack gets anyone from Vanilla, a count of 0 shows nothing.
    return case.counted and (bool(exposure.warning(case, case.chosen)) or not case.vanilla.exposed > 0)


def _audit(case: Case, trial: str, in_full: bool) -> dict[str, Any]:
    rows = case.audits[trial]
    stops = rows[rows["step"].notna()].groupby("attack", sort=False)
    curves = [(name, group) for name, group in stops if len(group) > 2]
    outcome = "leaks" if case.people_of(trial)["exposed"].any() else audit.verdict(rows)
    return {
        "label": case.label_of(trial),
        "summary": [trial, case.label_of(trial), outcome, findings.audit_in_words(case, trial)],
        "attacks": [audit.worst(group) for _, group in rows.groupby("attack", sort=False)] if in_full else [],
        "curves": [charts.relearning(group) for _, group in curves] if in_full else [],
    }


def _parameters(case: Case, setting: Setting) -> dict[str, Any]:
    names = case.rows.loc[:, "seed":"leak"].columns[1:-1]
    return {name: setting.columns[name] for name in names if pd.notna(setting.columns[name])}


def render(sweeps: Sequence[Sweep]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["cell"] = cell
    # A folder's name need not be UTF-8, and the page has to be.
    environment.filters["shell_word"] = lambda text: shlex.quote(text.encode(errors="replace").decode())
    cases = [case for sweep in sweeps for case in sweep.cases]
    page = environment.from_string((resources.files(__package__) / "page.html").read_text(encoding="utf-8"))
    return page.render(
        sweeps=sweeps,
        sections=[_section(case) for case in cases],
        warnings=findings.differences(list(sweeps)),
        overlay=charts.overlay(cases) if len(sweeps) > 1 else None,
        tables=[(sweep, table) for sweep in sweeps for table in paper_tables(sweep)],
        plotly=Markup((resources.files("plotly") / "package_data/plotly.min.js").read_text(encoding="utf-8")),
    )
