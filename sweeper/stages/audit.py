"""Gives models the audit's attacks, each beside Vanilla and a control, which never saw the data."""

from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd

from sweeper.outputs.audit_rows import audit_rows, kept_rows
from sweeper.outputs.results import Found, results_table
from sweeper.planning.units import Unit
from sweeper.stages.attacks import AttackRunner
from sweeper.stages.controls import Controls
from sweeper.stages.models import Models
from sweeper.stages.run import Run
from trainables.attacks import Attack
from trainables.benchmarks import Split
from trainables.errors import InputError

Audit = tuple[Unit, Split]
Tables = dict[Audit, pd.DataFrame]  # rows of audit.parquet
_PREFIXES: dict[Split, str] = {"validation": "val_", "test": ""}  # of the result columns


def check(run: Run, controls: Controls) -> None:
    """Refuse early what could not be audited."""
    for case in run.cases:
        if case.subjects is None:
            case.task.secrets("test", run.spec.audit.probes)  # it says what the benchmark lacks
        if not (case.subjects and case.subjects.ids and case.subjects.after_relearning("test")):
            raise InputError(f"{case.data} has no probes on the forgotten data that an audit could use.")
        if case.base() is None:
            controls.external_base(case)


def listed_in_spec(run: Run, models: Models, found: Found) -> list[Unit]:
    """Return the trials that `audit.trials` means."""
    kind = run.spec.audit.trials
    if not kind:
        return []
    units = models.all
    if kind != "all":
        units = marked(run, models, found, {"front": "on_front", "chosen": "chosen"}[kind])
    return [unit for unit in units if unit.is_trial and unit.trained]


def marked(run: Run, models: Models, found: Found, column: str) -> list[Unit]:
    results = results_table(models.all, run.spec.select.utility_floor, found=found, errors=models.errors)
    return [unit for unit, mark in zip(models.all, results[column], strict=True) if mark]


def audit(run: Run, runner: AttackRunner, models: Models, listed: list[Unit], named: list[Unit]) -> Tables:
    """Run the attacks that these models still lack, and return the rows of every audit that is complete.

    Args:
        run: The run.
        runner: What runs the attacks.
        models: All of the sweep's models.
        listed: Those that the spec wants audited.
        named: Those that the user has asked about. They get every attack of the race too.
    """
    controls = runner.controls
    tables: Tables = {}
    wanted: list[Audit] = [(unit, "test") for unit in listed]
    if run.spec.select.worst_case:
        wanted += [(unit, "validation") for unit in listed]
    for (unit, split), rows in kept_rows(run.folder, [unit for unit in models.all if unit.trained]).items():
        if len(rows):
            tables[unit, split] = rows
        elif controls.exist_for(unit.case):
            wanted.append((unit, split))
    wanted = [each for each in wanted if each not in tables]
    wanted += [(unit, "test") for unit in named]
    # A verdict would vanish with a damaged one of its findings.
    wanted += _on_file(run, controls, models, any)
    _meet_attacks(run, runner, wanted, named)

    for unit, split in _on_file(run, controls, models, all):
        count = runner.count(unit)
        tables.pop((unit, split), None)
        if not count.failed and all(attack in count.met for attack in _attacks(run, unit, split)):
            tables[unit, split] = audit_rows(count, runner.count(unit.references["vanilla"]), split)
    return tables


def _meet_attacks(run: Run, runner: AttackRunner, wanted: list[Audit], named: list[Unit]) -> None:
    """Vanilla meets each attack too, which shows whether it could have found anyone."""
    runner.ask_about_everyone(unit.references["vanilla"] for unit, _ in wanted)
    pairs = []
    for unit, split in wanted:
        attacks = [*runner.count(unit).met, *unit.asking, *_attacks(run, unit, split)]
        attacks += unit.on_weights(run.spec.exposure, split)
        if unit in named:
            attacks += [*unit.relearning("validation"), *unit.relearning("test")]
        for attack in attacks:
            pairs += [(unit, attack), (unit.references["vanilla"], attack)]
    runner.meet(pairs, "Auditing")


def audit_columns(run: Run, tables: Tables) -> Found:
    """Return the result columns that the audits give."""
    found: dict[Unit, dict[str, Any]] = {}
    for (unit, split), rows in tables.items():
        columns = found.setdefault(unit, {})
        columns[f"{_PREFIXES[split]}worst_case"] = max([0.0, *rows["excess"]])
        if attacks := unit.folder.attacks_on_file(unit.case.key, _attacks(run, unit, split)):
            columns[f"{_PREFIXES[split]}audit_cut_off"] = unit.folder.cut_off_under(unit.case.key, attacks)
    return found


def _attacks(run: Run, unit: Unit, split: Split) -> list[Attack]:
    return run.spec.audit.attacks(split, unit.forgotten, unit.case.finetune.lr)


def _on_file(
    run: Run, controls: Controls, models: Models, enough: Callable[[Iterable[bool]], bool]
) -> list[Audit]:
    """Return the audits of which `any` or `all` attacks are on file."""
    audits = []
    for unit in models.all:
        if unit.name in ("base", "vanilla") or not unit.trained or not controls.exist_for(unit.case):
            continue
        # A Retrain may have met some of them as a control.
        if unit.suspects is None or (enough is any and not unit.is_trial):
            continue
        for split in _PREFIXES:
            attacks = _attacks(run, unit, split)
            on_file = unit.folder.attacks_on_file(unit.case.key, attacks)
            if enough(attack in on_file for attack in attacks):
                audits.append((unit, split))
    return audits
