"""The results table: one row a reference or trial."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from analysis.formats import spreadsheet_text
from analysis.front import SCORES, fronts, mark_choices
from sweeper.planning.units import Unit
from sweeper.store.storage import Location, drafted
from trainables.benchmarks import Split

_FIRST = ["trial", "setting", "status", "data", "model", "method", "scope", "seed"]
_ENDED = ("pruned", "diverged")
_MARKS = ["chosen", "best_of_method", "on_front"]
_LAST = ["steps_done", "reason", "flags", "based_on"]


def scores(unit: Unit) -> dict[str, float | None]:
    """The headline scores, then every metric: on test, on validation, and over both."""
    headline = dict(zip(SCORES, (*unit.headline("test"), *unit.headline("validation")), strict=True))
    validation = {f"val_{name}": value for name, value in (unit.metrics("validation") or {}).items()}
    audited = unit.case.audited.get(unit.id, {})
    return headline | audited | (unit.metrics("test") or {}) | validation | unit.overall()


def flags(unit: Unit) -> str | None:
    splits: tuple[Split, ...] = ("validation", "test")
    return "; ".join(unit.case.task.flags({s: own for s in splits if (own := unit.metrics(s))})) or None


def results_table(units: Sequence[Unit], utility_floor: float, by_worst_case: bool = False) -> pd.DataFrame:
    rows, parameters = [], dict[str, None]()
    for unit in units:
        record, case = unit.folder.record(), unit.case
        params = unit.method.resolved() if unit.method and unit.is_trial else {}
        parameters |= dict.fromkeys(params)
        status = (
            "finished" if unit.trained else record.status if record and record.status in _ENDED else "failed"
        )
        reason = case.faults.get(unit.id) or (record and record.reason)
        if unit.id in case.faults:
            status = "failed"
        first = (
            unit.id,
            unit.setting,
            status,
            case.data,
            case.model,
            unit.name,
            case.task.scope,
            unit.seed,
        )
        last = record and record.done, reason, flags(unit), _based_on(unit)
        rows.append(dict(zip(_FIRST + _LAST, first + last, strict=True)) | params | scores(unit))
    names = list(dict.fromkeys(name for row in rows for name in row))
    table = pd.DataFrame({name: _column(name, [row.get(name) for row in rows]) for name in names})
    table = mark_choices(table, utility_floor, by_worst_case)
    leading = [*_FIRST, *parameters, *SCORES, *_MARKS]
    return table[[*leading, *(name for name in names if name not in leading + _LAST), *_LAST]]


def _based_on(unit: Unit) -> str | None:
    return unit.vanilla.id if unit.vanilla and unit.method and unit.method.starts_from == "vanilla" else None


def curves_table(units: Sequence[Unit]) -> pd.DataFrame:
    records = {unit.id: unit.folder.record() for unit in units}
    rows = [
        (trial, name, int(point["step"]), value)
        for trial, record in records.items()
        for point in (record.curves if record else [])
        for name, value in point.items()
        if name != "step"
    ]
    return pd.DataFrame(rows, columns=["trial", "name", "step", "value"]).astype(
        {"trial": "category", "name": "category"}
    )


def _column(name: str, values: list[Any]) -> pd.Series:
    """Whole numbers stay whole beside nulls."""
    kinds = {type(value) for value in values if value is not None}
    if name in ("scope", *_LAST[1:]) or str in kinds:
        return pd.Series(values, dtype="str")
    return pd.Series(values, dtype="boolean" if kinds == {bool} else "Int64" if kinds == {int} else "float64")


def write_parquet(table: pd.DataFrame, target: Location) -> None:
    with drafted(target) as draft:
        table.to_parquet(draft, index=False)


def write_csv(table: pd.DataFrame, target: Location) -> None:
    safe = table.copy()
    for name in table.select_dtypes("str"):
        safe[name] = table[name].map(spreadsheet_text, na_action="ignore")
    with drafted(target) as draft:
        safe.to_csv(draft, index=False)


def write_results(table: pd.DataFrame, folder: Location) -> None:
    write_parquet(table, folder / "results.parquet")
    write_csv(table, folder / "results.csv")
    write_csv(fronts(table), folder / "front.csv")
