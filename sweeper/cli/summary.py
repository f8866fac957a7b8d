"""What the terminal shows of a finished sweep."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from analysis import audit
from analysis.findings import audit_in_words
from analysis.rows import Setting, cell
from analysis.sweep import Case, Sweep, rank
from analysis.verdict import verdict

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
    ranked = case.with_references(rank(shown))
    if case.counted:
        _print_exposure(console, ranked)
    table = _table(["", "setting"], ["leak (95% interval)", "utility", "val leak", "val utility"])
    for row in ranked:
        scores = cell(row.utility, ".3f"), cell(row.val_leak, ".1%"), cell(row.val_utility, ".3f")
        table.add_row(row.mark, row.label, row.leak_text, *scores, style="bold green" if row.chosen else None)
    console.print(table, soft_wrap=False)
    columns = case.sweep.manifest["table"]  # the benchmark's columns, by heading
    if columns:
        table = _table(["in %"], list(columns))
        for row in case.with_references(shown):
            table.add_row(row.label, *(_percent(row.columns.get(name), name) for name in columns.values()))
        console.print(table, soft_wrap=False)
    hidden = case.trials["val_utility"].notna().sum() - len(shown)
    if hidden:
        console.print(f"{hidden} more settings are in the report.")
    _print_audits(console, case, list(case.audits)[:_MAX_SHOWN])
    if len(case.audits) > _MAX_SHOWN:
        console.print(f"{len(case.audits) - _MAX_SHOWN} more audits are in the report.")
    counts = case.rows["status"].value_counts()
    unfinished = [f"{counts[name]} {name}" for name in ("pruned", "diverged", "failed") if name in counts]
    if unfinished:
        console.print(f"Not finished: {', '.join(unfinished)}.")
    flagged = case.rows["flags"].notna().sum()
    if flagged:
        console.print(f"{flagged} of these {len(case.rows)} models have flags, which the report lists.")
    decision, *rest = verdict(case)
    console.print(f"\n{decision}", style="bold")
    for line in rest:
        console.print(line)


def _percent(value: float | None, column: str) -> str:
    return cell(value, ".3g" if column == "forget_quality" else ".1f", 100)  # a p-value may be tiny


def _print_exposure(console: Console, settings: Sequence[Setting]) -> None:
    table = _table(["", "setting"], ["people exposed (95%)", "attacks", "familiarity", "utility", "cost"])
    for row in settings:
        graded = cell(row.attacks, ".0f"), cell(row.columns.get("familiarity"), ".2f")
        cells = row.exposure_text, *graded, cell(row.utility, ".3f"), row.cost_text
        table.add_row(row.mark, row.label, *cells, style="bold green" if row.chosen else None)
    console.print(table, soft_wrap=False)
    console.print("A count rises with the attacks that a model has met, so each is a lower bound.")


def print_audits(console: Console, sweep: Sweep, prefixes: Sequence[str]) -> bool:
    """Print the audits of the trials whose ids have these prefixes, and say whether one leaks."""
    leaks = False
    for case in sweep.cases:
        trials = [trial for trial in case.audits if trial.startswith(tuple(prefixes))]
        if trials:
            console.print(f"\n{case.label}", style="bold")
            _print_audits(console, case, trials)
            leaks = leaks or any(audit.verdict(case.audits[trial]) == "leaks" for trial in trials)
    return leaks


def _print_audits(console: Console, case: Case, trials: Sequence[str]) -> None:
    for trial in trials:
        console.print(f"Audit of {case.label_of(trial)} ({trial}): {audit_in_words(case, trial)}")
