"""Picks the models to audit, runs the attacks that they still lack, and builds `audit.parquet`'s rows."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from operator import or_
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from analysis.audit import COLUMNS, compare_attacks, worst_excess
from analysis.sweep import Sweep
from sweeper.outputs.results import find_trial, results_table
from sweeper.planning.units import Case, Unit
from sweeper.runtime.pool import PoolBatch, as_column, run_on_pool
from sweeper.stages.controls import Controls
from sweeper.stages.probes import unanswered
from sweeper.stages.run import Run
from sweeper.store import checksums, storage
from sweeper.store.folder import SAVED_SPEC
from sweeper.store.model_copy import ModelCopy
from sweeper.store.storage import Location
from sweeper.tuning.saved import saved_study
from trainables.audit import VERSION, AuditSettings
from trainables.benchmarks import Split
from trainables.distributed.strategy import Strategy
from trainables.errors import InputError, listing
from trainables.keys import key_of
from trainables.methods.finetune import Finetune
from trainables.models.source import BUILT_IN

if TYPE_CHECKING:
    from trainables.training.trial import TrialRunner

_WORST_CASE_COLUMNS: dict[Split, str] = {"validation": "val_worst_case", "test": "worst_case"}


class _Request(NamedTuple):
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


class Auditor:
    """Audits each model beside Vanilla and a control, which never saw the data."""

    def __init__(self, run: Run, controls: Controls) -> None:
        self._run = run
        self._controls = controls
        self._settings = run.spec.audit
        self.named: list[Unit] = []  # by `sweeper audit`
        self.failures: list[str] = []

    def check(self) -> None:
        """Refuse early what could not be audited."""
        for case in self._run.cases:
            if not case.task.secrets("test", self._settings.probes).probes:
                raise InputError(f"{case.data} has no probes on the forgotten data that an audit could use.")
            if case.base() is None:
                self._controls.external_base(case)

    def reopen(self) -> None:
        """Find a finished sweep's trials again, and among them those to audit."""
        run = self._run
        sweep = Sweep.read(run.folder.result)
        for change in run.changed_models(sweep.manifest):
            raise InputError(f"{change} Run the sweep again first.")
        results = sweep.results
        trials = results[~results["trial"].isin([unit.id for unit in run.references])]
        records = run.folder.trial_records()
        # Erasing's rules shape its questions and its trials' ids. Older trials are asked today's questions.
        rules = {case.task.facts.get("rules") for case in run.cases}
        is_older = rules != {case.get("rules") for case in sweep.manifest["cases"]}
        for case in run.cases:
            rows = trials[(trials["data"] == case.data) & (trials["model"] == case.model)]
            rows = rows[rows["scope"].fillna("") == (case.task.scope or "")]
            seeds = [seed for seed in run.spec.seeds if seed in set(rows["seed"])]
            if is_older:
                run.studies += [
                    saved_study(run.spec, case, space, rows, records) for space in run.spec.spaces
                ]
            else:
                run.open_studies(case, seeds, records)
        if not is_older and sorted(unit.id for unit in run.units) != sorted(results["trial"]):
            raise InputError(
                "The data, a model or the spec has changed since these results were written, or a record is "
                "damaged. Run the sweep to its end first."
            )
        self._refuse_damage(set(results.loc[results["status"] == "finished", "trial"]), is_older)
        methods = {unit.id: unit.name for unit in run.units}
        for start in run.audit_ids or sorted(set(results.loc[results["chosen"], "trial"])):
            trial = find_trial(start, methods, "Give ids from results.csv, or none for the chosen.")
            self.named += [unit for unit in run.units if unit.id == trial]
            if not self.named[-1].trained:
                raise InputError(f"The trial {trial} has no model, since it did not finish.")
        if not self.named:
            raise InputError("No setting was chosen, so name the trials to audit. results.csv lists them.")
        storage.write(run.folder.path / SAVED_SPEC, run.spec.to_saved_json())
        if is_older:  # so that `answers` and `export` find the new answers
            keys = [{"probes_key": case.task.key("test")} for case in run.cases]
            run.folder.update_manifest(cases=list(map(or_, sweep.manifest["cases"], keys)))
        run.tracker.open()

    def _refuse_damage(self, finished: set[str], is_older: bool) -> None:
        run = self._run
        for version in {case.source.version for case in run.cases if case.source.name in BUILT_IN}:
            ModelCopy(run.folder.models / version).require_intact()
        lost = [unit.folder.adapter for unit in run.units if unit.id in finished and not unit.trained]
        if is_older:
            lost += [unit.folder.adapter for unit in run.references if not unit.trained]
        else:
            lost += [unit.folder.path / "answers" for unit, _ in unanswered(run.units)]
        if lost:
            raise InputError(
                "These are missing, damaged or out of date. Run the sweep to its end first:\n"
                + listing(list(dict.fromkeys(map(str, lost))))
            )

    def audit(self) -> None:
        """Run the attacks that the named trials, those of `audit.trials`, and their references still lack."""
        selected = self._selected_by_spec()
        wanted: list[tuple[Unit, Split]] = [(unit, "test") for unit in self.named + selected]
        if self._run.spec.select.worst_case:
            wanted += [(unit, "validation") for unit in selected]
        wanted += self._audited_before()
        missing = {
            (model, split): unit.case
            for unit, split in wanted
            for model in (unit.references["vanilla"], self._controls.of(unit), unit)
            if self._findings(model, split) is None
        }
        if missing:
            self._attack_on_pool(missing)
        self._run.display.close()

    def table(self) -> pd.DataFrame:
        """Return the rows of every trial audited with these settings, and add its worst cases to its scores."""
        units = [unit for unit in self._run.units if unit.name not in ("base", "vanilla") and unit.trained]
        rows = [row for unit in units for split in _WORST_CASE_COLUMNS for row in self._rows(unit, split)]
        return pd.DataFrame(rows, columns=COLUMNS).astype({"step": "Int64", "scope": "str"})

    def _audited_before(self) -> list[tuple[Unit, Split]]:
        """Return the audits on file, since a verdict would vanish with a damaged one of its three findings."""
        units = [unit for unit in self._run.units if unit.is_trial and unit.trained]
        return [
            (unit, split)
            for unit in units
            for split in _WORST_CASE_COLUMNS
            if self._controls.exist_for(unit.case) and self._file(unit, split).exists()
        ]

    def _selected_by_spec(self) -> list[Unit]:
        run = self._run
        kind = self._settings.trials
        # A choice by the worst case needs its candidates' audits, whichever trials were asked for.
        if not kind or (run.audit_only and not run.spec.select.worst_case):
            return []
        units = run.units
        if kind != "all":
            results = results_table(units, run.spec.select.utility_floor)
            marks = results["on_front" if kind == "front" else kind]
            units = [unit for unit, mark in zip(units, marks, strict=True) if mark]
        return [unit for unit in units if unit.is_trial and unit.trained]

    def _attack_on_pool(self, missing: dict[tuple[Unit, Split], Case]) -> None:
        """Attack each model with its case's task and placement. An external Base has a separate case."""
        dispatch = self._run.dispatch
        batches = {}
        for (unit, split), case in missing.items():
            setup = self._controls.setup(unit, case)
            strategy = setup.placement.strategy
            request = _Request(split, self._settings, case.finetune, strategy, bool(case.base()))
            batches[unit, split] = PoolBatch(setup, unit.adapters, as_column([request]))
        display = self._run.display
        display.stage("Auditing")
        display.update(0, f"0/{len(batches)} done", newsworthy=True)
        for count, ((unit, split), outcome) in enumerate(run_on_pool(_attack, batches, dispatch), 1):
            if outcome.failure:
                log = unit.folder.error_log
                storage.write(log, outcome.details)
                self.failures += [f"The audit of {unit.name} {unit.id} failed: {outcome.failure} (see {log})"]
            else:
                checksums.write(self._file(unit, split), json.dumps(outcome.value))
            display.update(count / len(batches), f"{count}/{len(batches)} done", newsworthy=True)

    def _rows(self, unit: Unit, split: Split) -> Iterator[dict[str, Any]]:
        """Yield a row for each attack on the unit, beside the same attack on Vanilla and on the control."""
        findings = self._findings(unit, split)
        if findings is None:
            return
        try:
            control = self._controls.of(unit)
        except InputError:  # it was audited with an `audit.base` that this spec lacks
            return
        on_vanilla = self._findings(unit.references["vanilla"], split)
        on_control = self._findings(control, split)
        if on_vanilla is None or on_control is None:
            return
        case = unit.case
        comparisons = compare_attacks(findings, on_vanilla, on_control, self._settings.tolerance)
        worst_case = worst_excess(comparison["excess"] for comparison in comparisons)
        case.worst_cases.setdefault(unit.id, {})[_WORST_CASE_COLUMNS[split]] = worst_case
        counted = [finding["cut_off"] for finding in findings if "cut_off" in finding]
        if counted:  # earlier releases kept no count
            prefix = "val_" if split == "validation" else ""
            case.cut_off.setdefault(unit.id, {})[f"{prefix}audit_cut_off"] = sum(counted)
        model = {"trial": unit.id, "setting": unit.setting, "method": unit.name, "seed": unit.seed}
        place = {"data": case.data, "model": case.model, "scope": case.task.scope, "split": split}
        for comparison in comparisons:
            yield {**model, **place, **comparison, "control_model": control.name}

    def _file(self, unit: Unit, split: Split) -> Location:
        settings = self._settings.model_dump(exclude={"trials", "tolerance", "base"})
        key = key_of(VERSION, settings, unit.case.key, unit.case.finetune.resolved())
        return unit.folder.path / "audit" / f"{split}-{key}.json"

    def _findings(self, unit: Unit, split: Split) -> list[dict[str, Any]] | None:
        return checksums.read_json(self._file(unit, split))
