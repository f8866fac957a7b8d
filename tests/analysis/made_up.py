"""Sweeps with made-up scores, in the form that the result files have."""

import numpy as np
import pandas as pd

from analysis.front import mark_choices
from analysis.intervals import resample
from analysis.sweep import Sweep


def sweep_of(*trials, name="made up", model="m", scope=None, facts=None, swept=None, **manifest):
    """Each trial is a dictionary with at least method, leak and utility. Its leak is of 100 people, one probe each."""
    references = [
        {"method": "base", "leak": 0, "utility": 0.5},
        {"method": "vanilla", "leak": 0.8, "utility": 1},
    ]
    rows, draws, curves = [], [], []
    given = {trial["method"] for trial in trials}
    for number, row in enumerate([*(r for r in references if r["method"] not in given), *trials]):
        place = {
            "trial": f"t{number}",
            "setting": f"s{number}",
            "status": "finished",
            "data": "d",
            "model": model,
        }
        scores = {"leak": None, "utility": None, "val_leak": row["leak"], "val_utility": row["utility"]}
        last = {"steps_done": 2, "reason": None, "flags": None}
        rows.append(place | {"method": None, "scope": scope, "seed": 0, "lr": None} | scores | last | row)
        tally = {
            f"{person:03}": (person < round(100 * np.nan_to_num(row["leak"])), 1) for person in range(100)
        }
        leak = None if np.isnan(row["leak"]) else resample(tally)
        draws.append(
            {
                "leak": leak,
                "utility": None if leak is None else np.full_like(leak, row["utility"]),
                "people": 100,
            }
        )
        curves += [
            (f"t{number}", curve, step, row["utility"] / step)
            for curve in ("loss", "val_leak")
            for step in (1, 2)
        ]
    results = mark_choices(pd.DataFrame(rows), 0.95)
    leading = [
        *results.columns[: results.columns.get_loc("val_utility") + 1],
        "chosen",
        "best_of_method",
        "on_front",
    ]
    manifest |= {"name": name, "swept": swept or {}, "utility_floor": 0.95, "table": {}}
    manifest["cases"] = [{"data": "d", "model": model, "scope": scope, **(facts or {})}]
    results = results[[*leading, *results.columns.difference(leading)]]
    return Sweep(
        name,
        manifest,
        results,
        pd.DataFrame(curves, columns=["trial", "name", "step", "value"]),
        pd.DataFrame(draws),
    )


def trial(method, leak, utility, **more):
    return {"method": method, "leak": leak, "utility": utility, **more}
