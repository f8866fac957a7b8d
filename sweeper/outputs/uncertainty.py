"""Carries the resampling of people through a benchmark's rule for `leak` and `utility`."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd

from analysis.intervals import DRAWS, resample
from sweeper.planning.units import Unit
from trainables.benchmarks import Metrics


def _drawn_metrics(unit: Unit) -> list[Metrics]:
    """Return the test metrics in each draw."""
    metrics = unit.metrics("test") or {}
    tallies = {name: tally for name, tally in unit.tallies().items() if metrics.get(name) is not None}
    drawn = {name: resample(tally).tolist() for name, tally in tallies.items()}
    return [metrics | dict(zip(drawn, values, strict=True)) for values in zip(*drawn.values(), strict=True)]


def draws_table(units: Sequence[Unit]) -> pd.DataFrame:
    """Return each unit's draws of leak and utility, and the fewest people behind a part of its leak."""
    drawn_reference = cache(lambda reference: _drawn_metrics(reference) or [{}] * DRAWS)
    rows: list[tuple[np.ndarray | None, np.ndarray | None, int | None]] = []
    for unit in units:
        draws = _drawn_metrics(unit)
        if not draws:
            rows.append((None, None, None))
            continue
        task = unit.case.task
        references = {name: drawn_reference(reference) for name, reference in unit.references.items()}
        scores = [
            task.headline(metrics, {name: drawn[index] for name, drawn in references.items()})
            for index, metrics in enumerate(draws)
        ]
        leak, utility = np.array(scores, dtype=np.float32).T
        people = min(len(tally) for name, tally in unit.tallies().items() if task.bears_on_leak(name))
        rows.append((_fill_gaps(leak), _fill_gaps(utility), people))
    return pd.DataFrame(rows, columns=["leak", "utility", "people"]).astype({"people": "Int64"})


def _fill_gaps(draws: np.ndarray) -> np.ndarray | None:
    """Give the median to the draws that left a reference with nothing to compare with."""
    return None if np.isnan(draws).all() else np.where(np.isnan(draws), np.nanmedian(draws), draws)
