"""What the terminal shows of a finished sweep."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from analysis.front import CASE, REFERENCES, pool_seeds
from analysis.labels import Swept, case_label, setting_label
from sweeper.storage import Location

_ALL_SHOWN_UP_TO = 16


def _number(value: Any, form: str) -> str:
    return "-" if pd.isna(value) else format(value, form)


def print_results(
    console: Console, results: pd.DataFrame, swept: Swept, utility_floor: float, columns: Mapping[str, str]
) -> None:
    for _, rows in results.groupby(CASE, dropna=False, sort=False):
        settings = pool_seeds(rows, columns.values())
        is_reference = settings["method"].isin(REFERENCES)
        trials = settings[~is_reference].dropna(subset=["val_utility"])
        trials = trials.sort_values(["val_leak", "val_utility"], ascending=[True, False], kind="stable")
        shown = (
            trials
            if len(trials) <= _ALL_SHOWN_UP_TO
            else trials[trials["on_front"] | trials["best_of_method"]]
        )
        table = Table("", "method", "setting", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for title in ("leak", "utility", "val leak", "val utility"):
            table.add_column(title, justify="right")
        listed = pd.concat([settings[is_reference], shown])
        for _, row in listed.iterrows():
            table.add_row(
                "chosen" if row["chosen"] else "front" if row["on_front"] else "",
                row["method"],
                setting_label(row, swept),
                *(
                    _number(row[p + n], f)
                    for p in ("", "val_")
                    for n, f in (("leak", ".1%"), ("utility", ".3f"))
                ),
                style="bold green" if row["chosen"] else None,
            )
        seeds = settings["seeds"].max()
        console.print(
            f"\n{case_label(rows.iloc[0])}" + f" (means over {seeds} seeds)" * int(seeds > 1), style="bold"
        )
        console.print(table, soft_wrap=False)
        if columns:
            console.print(_benchmark_table(listed.sort_index(), swept, columns), soft_wrap=False)
        for line in _flags(rows, swept):
            console.print(line)
        if len(shown) < len(trials):
            console.print(f"{len(trials) - len(shown)} more settings lie behind the front.")
        if len(trials):
            console.print(_verdict(settings, swept, utility_floor))
        counts = rows["status"].value_counts()
        if others := [
            f"{counts[status]} {status}" for status in ("pruned", "diverged", "failed") if status in counts
        ]:
            console.print(f"Not finished: {', '.join(others)}.")


def _benchmark_table(settings: pd.DataFrame, swept: Swept, columns: Mapping[str, str]) -> Table:
    table = Table("in %", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in columns:
        table.add_column(title, justify="right")
    for _, row in settings.iterrows():
        name = f"{row['method']} {setting_label(row, swept)}"
        table.add_row(name, *(_number(100 * row[column], ".1f") for column in columns.values()))
    return table


def _flags(rows: pd.DataFrame, swept: Swept) -> list[str]:
    """A flag that every scored row has stands once."""
    rows = rows[rows["status"] == "finished"]
    holders: dict[str, list[str]] = {}
    for _, row in rows.dropna(subset=["flags"]).iterrows():
        for flag in row["flags"].split("; "):
            holders.setdefault(flag, []).append(f"{row['method']} {setting_label(row, swept)}".strip())
    return [
        f"Flag: {flag}"
        + ("" if len(names) == len(rows) else f" ({', '.join(list(dict.fromkeys(names))[:8])})")
        for flag, names in list(holders.items())[:_ALL_SHOWN_UP_TO]
    ]


def _verdict(settings: pd.DataFrame, swept: Swept, utility_floor: float) -> str:
    floor = f"{utility_floor:.0%} of Vanilla's utility"
    if not settings["chosen"].any():
        return f"No setting keeps {floor} on validation, so none is chosen."
    chosen, vanilla = settings[settings["chosen"]].iloc[0], settings[settings["method"] == "vanilla"].iloc[0]
    name = f"{chosen['method']} {setting_label(chosen, swept)}".strip()
    verdict = f"Chosen on validation: {name}, the least leak that keeps {floor}."
    if chosen["val_leak"] >= vanilla["val_leak"]:
        verdict += " It leaks no less than Vanilla there."
    if chosen["utility"] < utility_floor * vanilla["utility"]:
        verdict += " On the test probes it falls below that floor."
    return verdict


def print_files(console: Console, folder: Location, local_mlflow: bool) -> None:
    shown = (
        folder.relative_to(Path.cwd())
        if isinstance(folder, Path) and folder.is_relative_to(Path.cwd())
        else folder
    )
    console.print(f"\nResults   {shown / 'results.csv'} and .parquet")
    console.print(f"Figure    {shown / 'figures' / 'tradeoff.png'}")
    console.print(
        f"Adapters  {shown / 'references'} and {shown / 'trials'}, with raw answers that hold personal data"
    )
    if local_mlflow:
        store = shlex.quote(f"sqlite:///{shown / 'mlflow.db'}")
        console.print(f"MLflow    mlflow ui --backend-store-uri {store}")
