"""Picks the models to audit, runs the attacks that they still lack, and builds `audit.parquet`'s rows."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from analysis.audit import COLUMNS, compare_attacks, worst_excess
from analysis.front import REFERENCES
from analysis.sweep import Sweep
from sweeper.outputs.results import results_table
from sweeper.planning.units import Case, Unit
from sweeper.runtime.pool import PoolBatch, as_column, run_on_pool
from sweeper.stages.probes import unanswered
from sweeper.stages.run import Run
from sweeper.store import storage
from sweeper.store.folder import SAVED_SPEC
from sweeper.store.storage import Location
from sweeper.tuning.studies import open_study
from trainables.audit import VERSION, AuditSettings, Finding
from trainables.benchmarks import Split
from trainables.distributed.strategy import Strategy
from trainables.errors import InputError
from trainables.keys import key_of
from trainables.methods.finetune import Finetune
from trainables.models.source import BUILT_IN, locate

if TYPE_CHECKING:
    from trainables.training.trial import TrialRunner

_WORST_CASE_COLUMNS: dict[Split, str] = {"validation": "val_worst_case", "test": "worst_case"}


@dataclass(frozen=True)
class AuditRow:
    """A row of `audit.parquet`: one attack on one model, beside the same attack on Vanilla and the control."""

    trial: str
    setting: str
    data: str
    model: str
    method: str
    scope: str | None
    seed: int | None
    split: Split
    group: str
    attack: str
    step: int | None
    count: int
    value: float
    vanilla: float
    control: float
    control_model: str
    excess: float
    error: float
    verdict: str


@dataclass(frozen=True)
class _Request:
    """A row of the pool: all the attacks on one model, since each builds on the answers to the last."""

    split: Split
    settings: AuditSettings
    finetune: Finetune
    strategy: Strategy
    has_base: bool


def _attack(runner: "TrialRunner", adapters: list[Path], rows: list[_Request]) -> list[dict[str, Any]]:
    from trainables.audit.attacks import Attacks

    (request,) = rows
    strategy = replace(request.strategy, zero_stage=0, offload=False)
    runner.model.gradient_checkpointing = strategy.gradient_checkpointing
    secrets = runner.task.secrets(request.split, request.settings.probes)
    attacks = Attacks(runner.model, runner.task, secrets, request.settings)
    return list(map(asdict, attacks.findings(adapters, request.finetune, strategy, request.has_base)))


def named_units(names: Sequence[str], units: Sequence[Unit]) -> list[Unit]:
    """Return the units whose ids start with these names, and refuse one that cannot be audited."""
    named = []
    for name in names:
        matches = [unit for unit in units if unit.id.startswith(name)]
        count = len({unit.id for unit in matches})
        if count != 1:
            raise InputError(
                f"'{name}' starts {count} trial ids. Give ids from results.csv, or none for the chosen."
            )
        unit = matches[0]
        if unit.name in ("base", "vanilla"):
            raise InputError(
                f"{unit.id} is {unit.name}, which has unlearnt nothing. Name a trial, or Retrain."
            )
        if not unit.trained:
            raise InputError(f"The trial {unit.id} has no model, since it did not finish.")
        named += matches
    return named


class Auditor:
    """Audits each model beside Vanilla and a control, which never saw the data."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._settings = run.spec.audit
        self._named: list[Unit] = []  # by `sweeper audit`
        self._external_base = cache(self._locate_external_base)
        self.failures: list[str] = []

    def check(self) -> None:
        """Refuse early what could not be audited."""
        for case in self._run.cases:
            if not case.task.secrets("test", self._settings.probes).probes:
                raise InputError(f"{case.data} has no probes on the forgotten data that an audit could use.")
            if case.base() is None:
                self._external_base(case)

    def reopen(self) -> None:
        """Find a finished sweep's trials again, and among them those to audit."""
        run = self._run
        results = Sweep.read(run.folder.result).results
        trials = results[~results["method"].isin(REFERENCES)]
        records = run.folder.trial_records()
        for case in run.cases:
            rows = trials[(trials["data"] == case.data) & (trials["model"] == case.model)]
            rows = rows[rows["scope"].fillna("") == (case.task.scope or "")]
            seeds = [seed for seed in run.spec.seeds if seed in set(rows["seed"])]
            if seeds:
                run.studies += [
                    open_study(run.spec, case, space, seeds, records) for space in run.spec.spaces
                ]
        if sorted(unit.id for unit in run.units) != sorted(results["trial"]) or unanswered(run.units):
            raise InputError(
                "The data, a model or the spec has changed since these results were written, or answers are "
                "missing. Run the sweep to its end first."
            )
        chosen = set(results.loc[results["chosen"], "trial"])
        self._named = named_units(run.audit_ids or sorted(chosen), run.units)
        if not self._named:
            raise InputError("No setting was chosen, so name the trials to audit. results.csv lists them.")
        storage.write(run.folder.path / SAVED_SPEC, run.spec.to_saved_json())
        run.tracker.open()

    def audit(self) -> None:
        """Run the attacks that the named trials, those of `audit.trials`, and their references still lack."""
        selected = self._selected_by_spec()
        wanted: list[tuple[Unit, Split]] = [(unit, "test") for unit in self._named + selected]
        if self._run.spec.select.worst_case:
            wanted += [(unit, "validation") for unit in selected]
        missing = {
            (model, split): unit.case
            for unit, split in wanted
            for model in (unit.references["vanilla"], self._control(unit), unit)
            if self._findings(model, split) is None
        }
        if missing:
            self._attack_on_pool(missing)
        self._run.display.close()

    def table(self) -> pd.DataFrame:
        """Return the rows of every trial audited with these settings, and add its worst cases to its scores."""
        units = [unit for unit in self._run.units if unit.name not in ("base", "vanilla") and unit.trained]
        rows = [row for unit in units for split in _WORST_CASE_COLUMNS for row in self._rows(unit, split)]
        return pd.DataFrame(map(asdict, rows), columns=COLUMNS).astype({"step": "Int64", "scope": "str"})

    def _selected_by_spec(self) -> list[Unit]:
        run = self._run
        kind = self._settings.trials
        # A choice by the worst case needs its candidates' audits, whichever trials were asked for.
        if not kind or (run.audit_only and not run.spec.select.worst_case):
            return []
        units = run.units
        if kind != "all":
            marks = results_table(units, run.spec.select.utility_floor)[
                "on_front" if kind == "front" else kind
            ]
            units = [unit for unit, mark in zip(units, marks, strict=True) if mark]
        return [unit for unit in units if unit.is_trial and unit.trained]

    def _attack_on_pool(self, missing: dict[tuple[Unit, Split], Case]) -> None:
        """Attack each model with its case's task and placement. An external Base has a case of its own."""
        dispatch = self._run.dispatch
        monitor = self._run.monitor
        batches = []
        for (unit, split), case in missing.items():
            source = dispatch.source_for_workers(unit.case.source)
            setup = replace(dispatch.setup(case), key=unit.case.key, source=source, needs=unit.case.needs)
            request = _Request(
                split, self._settings, case.finetune, setup.placement.strategy, bool(case.base())
            )
            batches.append(PoolBatch(setup, unit.adapters, as_column([request])))
        monitor.stage("Auditing")
        monitor.advance_and_log(0, len(batches))
        owners = list(missing)
        for count, (index, outcome) in enumerate(run_on_pool(_attack, batches, dispatch), 1):
            unit, split = owners[index]
            if outcome.failure:
                log = unit.folder.error_log
                storage.write(log, outcome.details)
                self.failures.append(
                    f"The audit of {unit.name} {unit.id} failed: {outcome.failure} (see {log})"
                )
            else:
                storage.write(self._file(unit, split), json.dumps(outcome.value))
            monitor.advance_and_log(count, len(batches))

    def _rows(self, unit: Unit, split: Split) -> Iterator[AuditRow]:
        findings = self._findings(unit, split)
        if findings is None:
            return
        try:
            control = self._control(unit)
        except InputError:  # it was audited with an `audit.base` that this spec lacks
            return
        on_vanilla = self._findings(unit.references["vanilla"], split)
        on_control = self._findings(control, split)
        if on_vanilla is None or on_control is None:
            return
        case = unit.case
        plain = [list(map(asdict, each)) for each in (findings, on_vanilla, on_control)]
        comparisons = compare_attacks(plain[0], plain[1], plain[2], self._settings.tolerance)
        worst_case = worst_excess(comparison["excess"] for comparison in comparisons)
        case.worst_cases.setdefault(unit.id, {})[_WORST_CASE_COLUMNS[split]] = worst_case
        subject = unit.id, unit.setting, case.data, case.model, unit.name, case.task.scope, unit.seed, split
        for comparison in comparisons:
            yield AuditRow(*subject, control_model=control.name, **comparison)

    def _control(self, unit: Unit) -> Unit:
        """Return Retrain (of another seed, if `unit` is a Retrain), or else Base."""
        seeds = [unit.seed if unit.is_trial else None, *self._run.spec.seeds]
        for retrain in (unit.case.references(seed).get("retrain") for seed in seeds if seed is not None):
            if retrain and retrain.id != unit.id and retrain.trained:
                return retrain
        return unit.case.base() or self._external_base(unit.case)

    def _locate_external_base(self, case: Case) -> Unit:
        if not self._settings.base:
            raise InputError(
                f"{case.model} is a whole fine-tuned checkpoint, and an audit needs a model that never saw the data. "
                "Name the one that it was fine-tuned from: --set audit.base=MODEL"
            )
        if self._settings.base.name in BUILT_IN:
            raise InputError(
                "audit.base: give a folder or a hub name. A built-in model lies in its run's models/."
            )
        source = locate(self._settings.base, self._run.spec.home, Path(), False, self._run.spec.plugins)
        needs = (case.needs[0], *filter(None, [source.path]))
        base = replace(case, source=replace(source, dtype=case.source.dtype), given=None, needs=needs).base()
        assert base is not None
        return base

    def _file(self, unit: Unit, split: Split) -> Location:
        settings = self._settings.model_dump(exclude={"trials", "tolerance", "base"})
        key = key_of(VERSION, settings, unit.case.key, unit.case.finetune.resolved())
        return unit.folder.path / "audit" / f"{split}-{key}.json"

    def _findings(self, unit: Unit, split: Split) -> list[Finding] | None:
        try:
            return [Finding(**finding) for finding in json.loads(self._file(unit, split).read_bytes())]
        except (FileNotFoundError, ValueError):
            return None
