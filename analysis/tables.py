"""The two papers' table layouts, filled with a sweep's results. A missing run is marked, never 0."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import pandas as pd

from analysis.findings import FAMILIES
from analysis.published import published
from analysis.rows import Setting, cell
from analysis.sweep import Case, Sweep

_MAX_SETTINGS_PER_METHOD = 6
_KINDS = ("image", "prompt", "faces", "photos", "blanks", "niqp", "siep", "ecap")
_cell = partial(cell, missing="n/a")


@dataclass(frozen=True)
class Table:
    name: str
    caption: str
    header: list[str]
    rows: list[list[str]]


def _listed(case: Case) -> list[Setting]:
    """Return the references and each method's settings. Of many only its best is kept, or its least harmful."""
    parts = [case.references]
    for _, settings in case.trials.groupby("method", sort=False):
        ranked = settings.sort_values(["best_of_method", "val_utility"], ascending=False, kind="stable")
        parts.append(ranked.head(1) if len(settings) > _MAX_SETTINGS_PER_METHOD else settings)
    return Setting.list_of(pd.concat(parts))


def _with_published(case: Case, setting: Setting) -> Iterator[tuple[Mapping[str, Any], str]]:
    """Yield our figures with a note, and then the paper's, if it has any, with their source."""
    rows = case.rows[case.rows["setting"] == setting.setting]
    notes = sorted(set(rows["status"]) - {"finished"})
    if any("empty gen" in flags for flags in rows["flags"].dropna()):
        notes.append("empty generations")
    yield setting.columns, ", ".join(notes)
    paper = published(case, setting)
    if paper:
        yield paper[0], f"published: {paper[1]}"


def _people(sweep: Sweep) -> Table:
    parts = product(("forget", "retain"), FAMILIES)
    columns = {f"{side.title()} {name}": f"full_{side}_{name}" for side, name in parts}
    rows = []
    for case in sweep.cases:
        for setting in _listed(case):
            for figures, note in _with_published(case, setting):
                cells = [_cell(figures.get(column), ".2f", 100) for column in columns.values()]
                rows.append([case.data, case.model, case.scope or "", setting.label, *cells, note])
    caption = "Recovery on all probes, in percent. Lower is better for forget, and higher for retain."
    return Table("idunlearn", caption, ["Data", "Model", "Scope", "Method", *columns, "Note"], rows)


def scope_effect(sweep: Sweep) -> Table | None:
    """Return IDUnlearn-Bench's table 3c, if the sweep has both scopes."""
    columns = [f"full_forget_{family}" for family in FAMILIES]
    forget_1 = {(case.data, case.model): case for case in sweep.cases if case.scope == "forget-1"}
    rows = []
    for case in sweep.cases:
        if case.scope == "forget-5" and (case.data, case.model) in forget_1:
            baseline = forget_1[case.data, case.model].settings.drop_duplicates("label").set_index("label")
            for setting in _listed(case):
                before = baseline.reindex(index=[setting.label], columns=columns).iloc[0]
                changes = [setting.columns.get(name, float("nan")) - before[name] for name in columns]
                rows.append([case.data, case.model, setting.label, *(_cell(c, "+.2f", 100) for c in changes)])
    caption = "Forget-5 minus Forget-1: the change in what is recovered of the forgotten, in points."
    return Table("scope-effect", caption, ["Data", "Model", "Method", *FAMILIES], rows) if rows else None


def _leakage(sweep: Sweep) -> Table:
    """Return the DRUF paper's tables 1, 3 and 4."""
    forms = {f"acc_{threshold}": ".3f" for threshold in (0.8, 0.9, 1.0)}
    forms |= {"lc": ".3f", "unique_identities": ".0f", "count": ".0f"}
    rows = []
    for case, kind in product(sweep.cases, (kind for kind in _KINDS if f"{kind}_lc" in sweep.results)):
        for figures, note in _with_published(case, case.vanilla):
            if f"{kind}_lc" in figures:
                cells = [_cell(figures.get(f"{kind}_{name}"), form) for name, form in forms.items()]
                rows.append([case.model, case.data, kind, *cells, note])
    header = ["Model", "Data", "Probes", "Acc@0.8", "Acc@0.9", "Acc@1.0", "LC", "Identities", "Count", "Note"]
    return Table("leakage", "Vanilla's leakage on the test probes.", header, rows)


def _unlearning(sweep: Sweep) -> Table:
    """Return the DRUF paper's tables 2 and 5."""
    columns = {}
    for mode in ("prompt", "image"):
        if f"{mode}_lc" in sweep.results:
            columns[f"{mode.title()} Acc"] = f"{mode}_acc_1.0", ".3f"
            columns[f"{mode.title()} identities"] = f"{mode}_unique_identities", ".0f"
            columns[f"{mode.title()} LC"] = f"{mode}_lc", ".3f"
    columns["KIE LC"] = "kie_lc", ".3f"
    rows = []
    for case in sweep.cases:
        for setting in _listed(case):
            for figures, note in _with_published(case, setting):
                cells = [_cell(figures.get(column), form) for column, form in columns.values()]
                rows.append([case.data, case.model, setting.label, *cells, note])
    caption = "Leakage and KIE on the test probes. The DRUF paper calls Vanilla the Base Model."
    return Table("unlearning", caption, ["Data", "Model", "Method", *columns, "Note"], rows)


def paper_tables(sweep: Sweep) -> list[Table]:
    if "full_forget_AA" in sweep.results:
        return list(filter(None, [_people(sweep), scope_effect(sweep)]))
    return [_leakage(sweep), _unlearning(sweep)] if "kie_lc" in sweep.results else []
