"""The two papers' table layouts, filled with a sweep's results. A missing run is marked, never 0."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from analysis.findings import FAMILIES
from analysis.published import published
from analysis.sweep import Case, Sweep

MISSING = "n/a"
_MOST_SETTINGS_A_METHOD = 6
_KINDS = ("image", "prompt", "faces", "photos", "blanks", "niqp", "siep", "ecap")


@dataclass(frozen=True)
class Table:
    name: str
    caption: str
    header: list[str]
    rows: list[list[str]]


def _cell(value: Any, form: str, scale: float = 1) -> str:
    return MISSING if value is None or pd.isna(value) else format(scale * value, form)


def _listed(case: Case) -> pd.DataFrame:
    """The references, then each method's settings, or of many its choice, or else the one that harms least."""
    parts = [case.references]
    for _, settings in case.trials.groupby("method", sort=False):
        if len(settings) > _MOST_SETTINGS_A_METHOD:
            settings = settings.sort_values(
                ["best_of_method", "val_utility"], ascending=False, kind="stable"
            ).head(1)
        parts.append(settings)
    return pd.concat(parts)


def _note(case: Case, setting: Any) -> str:
    rows = case.rows[case.rows["setting"] == setting["setting"]]
    notes = sorted(set(rows["status"]) - {"finished"})
    return ", ".join(
        notes + ["empty generations"] * any("empty gen" in flag for flag in rows["flags"].dropna())
    )


def _with_published(case: Case, setting: Any) -> Iterator[tuple[Mapping[str, Any], str]]:
    """Our figures with a note, and then the paper's with their source."""
    yield setting, _note(case, setting)
    if found := published(case, setting):
        yield found[0], f"published: {found[1]}"


def _people(sweep: Sweep) -> Table:
    columns = {f"{s.title()} {f}": f"full_{s}_{f}" for s in ("forget", "retain") for f in FAMILIES}
    rows = [
        [
            case.data,
            case.model,
            case.scope or "",
            setting["label"],
            *(_cell(own.get(c), ".2f", 100) for c in columns.values()),
            note,
        ]
        for case in sweep.cases
        for _, setting in _listed(case).iterrows()
        for own, note in _with_published(case, setting)
    ]
    caption = "Recovery on all probes, in percent. Lower is better for forget, and higher for retain."
    return Table("idunlearn", caption, ["Data", "Model", "Scope", "Method", *columns, "Note"], rows)


def scope_effect(sweep: Sweep) -> Table | None:
    """IDUnlearn-Bench's table 3c."""
    rows, by_place = [], {(case.data, case.model, case.scope): case for case in sweep.cases}
    for (data, model, scope), five in by_place.items():
        if scope == "forget-5" and (one := by_place.get((data, model, "forget-1"))):
            smaller = one.settings.drop_duplicates("label").set_index("label")
            for _, setting in _listed(five).iterrows():
                other = smaller.loc[setting["label"]] if setting["label"] in smaller.index else {}
                values = (
                    (setting.get(name), other.get(name)) for name in (f"full_forget_{f}" for f in FAMILIES)
                )
                changes = (None if a is None or b is None else a - b for a, b in values)
                rows.append(
                    [data, model, setting["label"], *(_cell(change, "+.2f", 100) for change in changes)]
                )
    caption = "Forget-5 minus Forget-1: the change in what is recovered of the forgotten, in points."
    return Table("scope-effect", caption, ["Data", "Model", "Method", *FAMILIES], rows) if rows else None


def _leakage(sweep: Sweep) -> Table:
    """The DRUF paper's tables 1, 3 and 4."""
    columns = {"Acc@0.8": "acc_0.8", "Acc@0.9": "acc_0.9", "Acc@1.0": "acc_1.0", "LC": "lc"}
    kinds = [kind for kind in _KINDS if f"{kind}_lc" in sweep.results]
    rows = [
        [
            *(case.model, case.data, kind),
            *(_cell(own.get(f"{kind}_{name}"), ".3f") for name in columns.values()),
            *(_cell(own.get(f"{kind}_{name}"), ".0f") for name in ("unique_identities", "count")),
            note,
        ]
        for case in sweep.cases
        for kind in kinds
        for own, note in _with_published(case, case.vanilla)
        if f"{kind}_lc" in own
    ]
    header = ["Model", "Data", "Probes", *columns, "Identities", "Count", "Note"]
    return Table("leakage", "Vanilla's leakage on the test probes.", header, rows)


def _unlearning(sweep: Sweep) -> Table:
    """The DRUF paper's tables 2 and 5."""
    columns = {"KIE LC": ("kie_lc", ".3f")}
    for mode in (mode for mode in ("image", "prompt") if f"{mode}_lc" in sweep.results):
        parts = {"Acc": ("acc_1.0", ".3f"), "identities": ("unique_identities", ".0f"), "LC": ("lc", ".3f")}
        columns = {
            f"{mode.title()} {title}": (f"{mode}_{name}", form) for title, (name, form) in parts.items()
        } | columns
    rows = [
        [
            case.data,
            case.model,
            setting["label"],
            *(_cell(own.get(name), form) for name, form in columns.values()),
            note,
        ]
        for case in sweep.cases
        for _, setting in _listed(case).iterrows()
        for own, note in _with_published(case, setting)
    ]
    caption = "Leakage and KIE on the test probes. The DRUF paper calls Vanilla the Base Model."
    return Table("unlearning", caption, ["Data", "Model", "Method", *columns, "Note"], rows)


def paper_tables(sweep: Sweep) -> list[Table]:
    if "full_forget_AA" in sweep.results:
        return list(filter(None, [_people(sweep), scope_effect(sweep)]))
    return [_leakage(sweep), _unlearning(sweep)] if "kie_lc" in sweep.results else []
