"""What the terminal shows of a finished sweep."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from analysis.audit import in_words
from analysis.findings import flags, recommendation
from analysis.rows import cell
from analysis.sweep import Case, Sweep, rank

_MAX_SHOWN = 16


def print_results(console: Console, sweep: Sweep) -> None:
    for case in sweep.cases:
        _print_case(console, case)


def _table(names: Sequence[str], numbers: Sequence[str]) -> Table:
    right_aligned = (Column(title, justify="right") for title in numbers)
    return Table(*names, *right_aligned, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def _print_case(console: Console, case: Case) -> None:
    seeds = case.settings["seeds"].max()
    title = f"{case.label} (means over {seeds} seeds)" if seeds > 1 else case.label
    console.print(f"\n{title}", style="bold")
    shown = case.notable(_MAX_SHOWN)
    table = _table(["", "setting"], ["leak (95% interval)", "utility", "val leak", "val utility"])
    for row in case.with_references(rank(shown)):
        scores = cell(row.utility, ".3f"), cell(row.val_leak, ".1%"), cell(row.val_utility, ".3f")
        table.add_row(row.mark, row.label, row.leak_text, *scores, style="bold green" if row.chosen else None)
    console.print(table, soft_wrap=False)
    columns = case.sweep.manifest["table"]  # the benchmark's columns, by heading
    if columns:
        table = _table(["in %"], list(columns))
        for row in case.with_references(shown):
            table.add_row(row.label, *(cell(row.columns.get(name), ".1f", 100) for name in columns.values()))
        console.print(table, soft_wrap=False)
    for flag in flags(case)[:_MAX_SHOWN]:
        console.print(f"Flag: {flag}")
    hidden = case.trials["val_utility"].notna().sum() - len(shown)
    if hidden:
        console.print(f"{hidden} more settings are in the report.")
    console.print(" ".join(recommendation(case)))
    _print_audits(console, case, list(case.audits)[:_MAX_SHOWN])
    if len(case.audits) > _MAX_SHOWN:
        console.print(f"{len(case.audits) - _MAX_SHOWN} more audits are in the report.")
    counts = case.rows["status"].value_counts()
    unfinished = [f"{counts[name]} {name}" for name in ("pruned", "diverged", "failed") if name in counts]
    if unfinished:
        console.print(f"Not finished: {', '.join(unfinished)}.")


def print_audits(console: Console, sweep: Sweep, prefixes: Sequence[str]) -> None:
    """Print the audits of the trials whose ids have these prefixes, or else of the chosen ones."""
    for case in sweep.cases:
        starts = tuple(prefixes or case.rows.loc[case.rows["chosen"], "trial"])
        trials = [trial for trial in case.audits if trial.startswith(starts)]
        if trials:
            console.print(f"\n{case.label}", style="bold")
            _print_audits(console, case, trials)


def _print_audits(console: Console, case: Case, trials: Sequence[str]) -> None:
    for trial in trials:
        console.print(f"Audit of {case.label_of(trial)} ({trial}): {in_words(case.audits[trial])}")
