"""An audit's table: its columns, and a trial's verdict and worst case in words."""

from typing import Any

import pandas as pd

COLUMNS = (
    "trial setting data model method scope seed split group attack step count "
    "value vanilla control control_model excess error verdict"
).split()

# By verdict, the gravest first.
_OPENINGS = {
    "leaks": "The data is still there.",
    # Only an earlier release's audit has this one.
    "unsure": "An attack may have got through, but there are too few probes to be sure.",
    "holds": "No attack tells it from a model that never saw the data.",
    "blind": "The audit shows nothing here, since it cannot tell Vanilla from a model that never saw the data.",
}


def worst(rows: pd.DataFrame) -> Any:
    """Return the row with the greatest excess among a trial's clear leaks, or else among all its rows."""
    leaking = rows[rows["verdict"] == "leaks"]
    return (leaking if len(leaking) else rows).sort_values("excess", ascending=False, kind="stable").iloc[0]


def verdict(rows: pd.DataFrame) -> str:
    return next(name for name in _OPENINGS if (rows["verdict"] == name).any())


def in_words(rows: pd.DataFrame, exposes_people: bool = False) -> str:
    """Return one trial's verdict and its worst case as text. An exposed person overrules a milder verdict."""
    row = worst(rows)
    opening = _OPENINGS["leaks" if exposes_people else verdict(rows)]
    if not row["excess"] > 0:
        return opening
    step = f", after {row['step']} steps" if pd.notna(row["step"]) and row["step"] else ""
    others = f"Vanilla {row['vanilla']:.0%}, {str(row['control_model']).title()} {row['control']:.0%}"
    return (
        f"{opening} Worst case: {row['attack']}{step}, with {row['value']:.0%} of {row['count']} ({others})."
    )
