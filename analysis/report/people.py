"""The report's tables of people: who came out of which model, by which way, and whom each method saw."""

from collections import Counter
from collections.abc import Sequence
from math import isnan
from typing import Any

import pandas as pd

from analysis import tradeoff
from analysis.exposure import exposure_notes, ways_of
from analysis.rows import Setting
from analysis.sweep import Case

_MAX_PEOPLE = 200  # people.parquet has them all
_SEEN = {"forget": "to forget", "retain": "to retain", "no": "never"}


def people_section(case: Case, settings: Sequence[Setting]) -> dict[str, Any]:
    """Return what page.html shows of a case's count, for the settings that it lists."""
    trials = {row.setting: _trial_of(case, row) for row in settings}
    people = {trial: case.people_of(trial) for trial in trials.values() if trial}
    signs = tradeoff.lower_bounds(case).map({True: "≥ ", False: ""}).set_axis(case.settings["setting"])
    retrain = next((row for row in settings if row.method == "retrain"), None)
    compared = [trials[row.setting] for row in (case.vanilla, case.chosen) if row]
    return {
        "notes": exposure_notes(case),
        "exposure": {row.setting: signs[row.setting] + row.exposure_text for row in settings},
        "costs": {row.setting: _cost(row, retrain) for row in settings},
        "models": [_model(case.label_of(trial), rows) for trial, rows in people.items() if len(rows)],
        **_by_person({case.label_of(trial): people[trial] for trial in compared if trial}),
    }


def _trial_of(case: Case, setting: Setting) -> str | None:
    """Return the model that `export best` gives, or for another setting the seed that exposes the most."""
    if setting.chosen:
        return case.best_trial
    rows = case.rows[case.rows["setting"] == setting.setting].dropna(subset=["exposed"])
    return str(rows.loc[rows["exposed"].idxmax(), "trial"]) if len(rows) else None


def _cost(setting: Setting, retrain: Setting | None) -> str:
    if retrain is None or setting is retrain or not retrain.train_seconds > 0 or isnan(setting.train_seconds):
        return setting.cost_text
    return f"{setting.cost_text} ({setting.train_seconds / retrain.train_seconds:.2g} × Retrain)"


def _model(label: str, people: pd.DataFrame) -> dict[str, Any]:
    exposed = people[people["exposed"]]
    ways = Counter(way for by in exposed["by"] for way in ways_of(by))
    return {
        "label": label,
        "exposed": _group(exposed),
        "ways": ", ".join(f"{way} {count}" for way, count in ways.most_common()),
        # A reference is given nobody to forget.
        "seen": [_group(people[people["seen"] == key]) for key in _SEEN]
        if people["seen"].notna().any()
        else [],
    }


def _group(people: pd.DataFrame) -> dict[str, Any]:
    ids = ", ".join(people["person"][:_MAX_PEOPLE]) + (", …" if len(people) > _MAX_PEOPLE else "")
    return {"count": len(people), "exposed": int(people["exposed"].sum()), "ids": ids}


def _by_person(models: dict[str, pd.DataFrame]) -> dict[str, Any]:
    """Return a table of everyone whom one of the models exposes, those of the first model first."""
    exposed = list(
        dict.fromkeys(person for rows in models.values() for person in rows["person"][rows["exposed"]])
    )
    table = pd.DataFrame(index=exposed[:_MAX_PEOPLE])
    for label, rows in models.items():
        rows = rows.set_index("person")
        table[f"Out of {label} by"] = rows["by"][rows["exposed"]].map(lambda by: ", ".join(ways_of(by)))
        if rows["seen"].notna().any():
            table["Given to it"] = rows["seen"].map(_SEEN)
    return {
        "person_header": ["Person", *table.columns],
        "person_rows": table.astype(object).fillna("-").reset_index().to_numpy().tolist(),
        "unlisted": len(exposed) - len(table),
    }
