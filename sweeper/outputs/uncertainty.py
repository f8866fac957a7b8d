"""Carries the resampling of people through a benchmark's own rule for `leak` and `utility`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from analysis.intervals import DRAWS, resampled
from sweeper.planning.units import Unit
from trainables.benchmarks import Metrics


def _drawn_metrics(unit: Unit) -> list[Metrics]:
    """The test metrics in each draw."""
    metrics, tallies = unit.metrics("test") or {}, unit.tallies()
    drawn = {
        name: resampled(tally).tolist() for name, tally in tallies.items() if metrics.get(name) is not None
    }
    return [metrics | dict(zip(drawn, values, strict=True)) for values in zip(*drawn.values(), strict=True)]


def draws_table(units: Sequence[Unit]) -> pd.DataFrame:
    """A row for each unit: its draws of leak and utility, and the fewest people behind a part of its leak."""
    references: dict[Unit, list[Metrics]] = {}
    rows = []
    for unit in units:
        row: dict[str, Any] = dict.fromkeys(("leak", "utility", "people"))
        if own := _drawn_metrics(unit):
            for other in unit.references.values():
                if other not in references:
                    references[other] = _drawn_metrics(other) or [{}] * DRAWS
            others = {name: references[other] for name, other in unit.references.items()}
            task = unit.case.task
            scores = [
                task.headline(own[at], {name: drawn[at] for name, drawn in others.items()})
                for at in range(DRAWS)
            ]
            for name, values in zip(("leak", "utility"), np.array(scores, dtype=np.float32).T, strict=True):
                known = values[~np.isnan(values)]  # a draw may leave a reference with nothing to compare with
                row[name] = np.where(np.isnan(values), np.median(known), values) if len(known) else None
            row["people"] = min(
                len(tally) for name, tally in unit.tallies().items() if task.bears_on_leak(name)
            )
        rows.append(row)
    return pd.DataFrame(rows).astype({"people": "Int64"})
