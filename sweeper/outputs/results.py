"""The results table: one row a reference or trial."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from analysis.columns import EXPOSURE, IDENTITY, MARKS, OUTCOME, SCORES
from analysis.formats import spreadsheet_text
from analysis.front import fronts, mark_choices
from analysis.rows import Result
from sweeper.outputs import cut_off
from sweeper.planning.units import Unit
from sweeper.store import checksums
from sweeper.store.storage import Location, atomic_path
from sweeper.store.trial_folder import Record
from trainables.benchmarks import Split
from trainables.benchmarks.broken_answers import broken_answer_flags
from trainables.errors import InputError

Point = tuple[str, int, float]  # of a curve: its name, the step and the value
Columns = Mapping[str, Any]
Found = Mapping[Unit, Columns]  # the columns that attacks and audits give


def scores(unit: Unit, found: Mapping[str, Any] = {}) -> dict[str, float | None]:
    """Return the headline scores, then every metric: on test, on validation, and over both."""
    values = dict(zip(SCORES, (*unit.headline("test"), *unit.headline("validation")), strict=True))
    for name in (*EXPOSURE, "val_worst_case", "worst_case"):
        if name in found and not isinstance(found[name], str | bool):
            values[name] = found[name]
    values |= unit.metrics("test") or {}
    values |= {f"val_{name}": value for name, value in (unit.metrics("validation") or {}).items()}
    values |= unit.case.task.overall(unit.outputs, unit.references["vanilla"].outputs)
    if retrain := unit.references.get("retrain"):
        values |= unit.case.task.against_retrain(unit.outputs, retrain.outputs)
    values |= {name: value for name, value in found.items() if name.startswith("harness_")}
    return values | cut_off.counts(unit, found)


def flags(unit: Unit, found: Mapping[str, Any] = {}) -> str | None:
    splits: tuple[Split, ...] = ("validation", "test")
    metrics = {split: unit.metrics(split) for split in splits}
    scored = {split: values for split, values in metrics.items() if values}
    # Base shows what is ordinary for a model that never met the people, unless a Retrain does.
    base = unit.case.base() if unit.name == "base" or not unit.case.has_retrain else None
    undamaged = [reference.outputs for reference in (*unit.references.values(), base) if reference]
    broken = broken_answer_flags(unit.case.task, unit.outputs, undamaged)
    return "; ".join(broken + cut_off.flags(unit, found) + unit.case.task.flags(scored)) or None


def _parameters(unit: Unit) -> dict[str, Any]:
    return unit.params if unit.is_trial else {}


def _cost(unit: Unit, record: Record | None) -> dict[str, float]:
    """Return the seconds of all its workers, as if it had shared no steps with a shorter trial."""
    if record is None or not unit.trained or record.done == record.shared_steps:
        return {}
    seconds = {"train_seconds": max(0.0, record.seconds - record.loading_seconds)}
    if record.validation_seconds is not None:  # earlier releases did not time it
        seconds["validation_seconds"] = record.validation_seconds
    factor = record.workers * record.done / (record.done - record.shared_steps)
    return {name: round(value * factor, 1) for name, value in seconds.items()}


def _result(unit: Unit, found: Columns, error: str | None) -> Result:
    # A scaled model whose run did not finish shares its fate.
    record = unit.folder.record() or (unit.run.folder.record() if unit.run else None)
    status: str = record.status if record and record.status in ("pruned", "diverged") else "failed"
    if unit.trained:
        status = "finished"
    on_vanilla = unit.method and unit.method.starts_from == "vanilla"
    return Result(
        trial=unit.id,
        setting=unit.setting,
        status="failed" if error else status,
        data=unit.case.data,
        model=unit.case.model,
        method=unit.name,
        scope=unit.case.task.scope,
        seed=unit.seed,
        steps_done=record.done if record else None,
        reason=error or (record.reason if record else None),
        flags=flags(unit, found),
        based_on=unit.vanilla.id if unit.vanilla and on_vanilla else None,
        columns=_parameters(unit) | scores(unit, found) | dict(found) | _cost(unit, record),
    )


def results_table(
    units: Sequence[Unit],
    utility_floor: float,
    by_worst_case: bool = False,
    found: Mapping[Unit, Columns] = {},
    errors: Mapping[Unit, str] = {},
) -> pd.DataFrame:
    """Return a row for each unit: what it is, its parameters, scores and marks, its metrics, and how it ended.

    Args:
        units: The references and trials.
        utility_floor: The share of Vanilla's utility that a chosen setting keeps.
        by_worst_case: Whether the choice goes by the audits.
        found: What attacks have found on each.
        errors: Why a unit's probes could not be answered.
    """
    rows = [_result(unit, found.get(unit, {}), errors.get(unit)) for unit in units]
    values = {name: [getattr(row, name) for row in rows] for name in IDENTITY + OUTCOME}
    for name in dict.fromkeys(name for row in rows for name in row.columns):
        values[name] = [row.columns.get(name) for row in rows]
    table = pd.DataFrame({name: _column(name, column) for name, column in values.items()})
    parameters = [name for unit in units for name in _parameters(unit)]
    order = dict.fromkeys([*IDENTITY, *parameters, *SCORES, *MARKS, *table.columns.drop(OUTCOME), *OUTCOME])
    return mark_choices(table, utility_floor, by_worst_case)[list(order)]


def _column(name: str, values: list[Any]) -> pd.Series:
    """Return a column in which integers and booleans keep their type beside nulls, and lists become JSON."""
    values = [json.dumps(value) if isinstance(value, list | dict) else value for value in values]
    types = {type(value) for value in values if value is not None}
    if name in ("scope", "reason", "flags", "based_on") or str in types:
        return pd.Series(values, dtype="str")
    if types == {bool}:
        return pd.Series(values, dtype="boolean")
    return pd.Series(values, dtype="Int64" if types == {int} else "float64")


def find_trial(start: str, methods: Mapping[str, str], advice: str) -> str:
    """Return the one id that has this start, given each id's method. Base and Vanilla are refused."""
    matches = [trial for trial in methods if trial.startswith(start)]
    if len(matches) != 1:
        raise InputError(f"'{start}' starts {len(matches)} trial ids. {advice}")
    (trial,) = matches
    method = methods[trial]
    if method in ("base", "vanilla"):
        raise InputError(f"{trial} is {method}, which has unlearnt nothing. Name a trial, or Retrain.")
    return trial


def curves_table(units: Sequence[Unit]) -> pd.DataFrame:
    records = {unit.id: unit.folder.record() for unit in units}
    rows = [(trial, *point) for trial, record in records.items() for point in curve_points(record)]
    table = pd.DataFrame(rows, columns=["trial", "name", "step", "value"])
    return table.astype({"trial": "category", "name": "category"})


def curve_points(record: Record | None) -> list[Point]:
    """Return everything that a training run has logged."""
    points = record.curves if record else []
    return [(name, int(point["step"]), point[name]) for point in points for name in point if name != "step"]


def write_parquet(table: pd.DataFrame, target: Location) -> None:
    checksums.write(target, table.to_parquet(index=False))


def write_csv(table: pd.DataFrame, target: Location) -> None:
    safe = table.copy()
    for name in table.select_dtypes("str"):
        safe[name] = table[name].map(spreadsheet_text, na_action="ignore")
    with atomic_path(target) as staging:
        safe.to_csv(staging, index=False)


def write_results(table: pd.DataFrame, folder: Location) -> None:
    write_parquet(table, folder / "results.parquet")
    write_csv(table, folder / "results.csv")
    write_csv(fronts(table), folder / "front.csv")
