"""What the terminal shows of a finished sweep."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from analysis.audit import in_words
from analysis.findings import flags, leak_text, recommendation
from analysis.sweep import Case, Sweep

_MOST_SHOWN = 16


def _number(value: Any, form: str) -> str:
    return "-" if pd.isna(value) else format(value, form)


def _table(first: list[str], numbers: list[str]) -> Table:
    table = Table(*first, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in numbers:
        table.add_column(title, justify="right")
    return table


def print_results(console: Console, sweep: Sweep) -> None:
    for case in sweep.cases:
        shown = case.notable(_MOST_SHOWN)
        ranked = shown.sort_values(["val_leak", "val_utility"], ascending=[True, False], kind="stable")
        table = _table(["", "setting"], ["leak (95% interval)", "utility", "val leak", "val utility"])
        for row in pd.concat([case.references, ranked]).to_dict("records"):
            table.add_row(
                "chosen" if row["chosen"] else "front" if row["on_front"] else "",
                row["label"],
                leak_text(row),
                *(
                    _number(row[name], form)
                    for name, form in (("utility", ".3f"), ("val_leak", ".1%"), ("val_utility", ".3f"))
                ),
                style="bold green" if row["chosen"] else None,
            )
        seeds = case.settings["seeds"].max()
        console.print(f"\n{case.label}" + f" (means over {seeds} seeds)" * int(seeds > 1), style="bold")
        console.print(table, soft_wrap=False)
        if columns := sweep.manifest["table"]:
            console.print(_benchmark_table(pd.concat([case.references, shown]), columns), soft_wrap=False)
        for line in flags(case)[:_MOST_SHOWN]:
            console.print(f"Flag: {line}")
        if hidden := case.trials["val_utility"].notna().sum() - len(shown):
            console.print(f"{hidden} more settings are in the report.")
        console.print(" ".join(recommendation(case)))
        _print_audits(console, case, list(case.audits)[:_MOST_SHOWN])
        if len(case.audits) > _MOST_SHOWN:
            console.print(f"{len(case.audits) - _MOST_SHOWN} more audits are in the report.")
        counts = case.rows["status"].value_counts()
        if others := [
            f"{counts[status]} {status}" for status in ("pruned", "diverged", "failed") if status in counts
        ]:
            console.print(f"Not finished: {', '.join(others)}.")


def print_audits(console: Console, sweep: Sweep, asked: Sequence[str]) -> None:
    """Of the trials whose ids start so, or of the chosen ones."""
    for case in sweep.cases:
        starts = tuple(asked or case.rows.loc[case.rows["chosen"], "trial"])
        if trials := [trial for trial in case.audits if trial.startswith(starts)]:
            console.print(f"\n{case.label}", style="bold")
            _print_audits(console, case, trials)


def _print_audits(console: Console, case: Case, trials: Sequence[str]) -> None:
    for trial in trials:
        console.print(f"Audit of {case.label_of(trial)} ({trial}): {in_words(case.audits[trial])}")


def _benchmark_table(settings: pd.DataFrame, columns: Mapping[str, str]) -> Table:
    table = _table(["in %"], list(columns))
    for row in settings.to_dict("records"):
        values = (row.get(column, pd.NA) for column in columns.values())
        table.add_row(row["label"], *("-" if pd.isna(value) else f"{100 * value:.1f}" for value in values))
    return table
