"""Picks the models to audit, and gives them the audit's attacks."""

from collections.abc import Callable, Iterable
from operator import or_

import pandas as pd

from analysis.audit import COLUMNS
from analysis.sweep import Sweep
from sweeper.outputs.audit_rows import audit_rows, released_rows
from sweeper.outputs.results import find_trial, results_table
from sweeper.planning.units import Unit
from sweeper.stages.attacks import Census
from sweeper.stages.controls import Controls
from sweeper.stages.probes import unanswered
from sweeper.stages.run import Run
from sweeper.store import storage
from sweeper.store.folder import SAVED_SPEC
from sweeper.store.model_copy import ModelCopy
from sweeper.tuning.saved import saved_study
from trainables.attacks import Attack
from trainables.benchmarks import Split
from trainables.errors import InputError, listing
from trainables.models.source import BUILT_IN

_PREFIXES: dict[Split, str] = {"validation": "val_", "test": ""}  # of the result columns


class Auditor:
    """Audits each model beside Vanilla and a control, which never saw the data."""

    def __init__(self, run: Run, controls: Controls, census: Census) -> None:
        self._run = run
        self._controls = controls
        self._census = census
        self._settings = run.spec.audit
        self._released: dict[tuple[Unit, Split], pd.DataFrame] = {}
        self.named: list[Unit] = []  # by `sweeper audit`

    def check(self) -> None:
        """Refuse early what could not be audited."""
        for case in self._run.cases:
            if case.subjects is None:
                case.task.secrets("test", self._settings.probes)  # it says what the benchmark lacks
            if not (case.subjects and case.subjects.ids and case.subjects.after_relearning("test")):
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
        run, census = self._run, self._census
        released = released_rows(run.folder, [unit for unit in run.units if unit.trained], self._settings)
        self._released = {pair: rows for pair, rows in released.items() if len(rows)}
        if run.audit_only and not run.audit_ids:  # its overrides may have had the race choose anew
            self.named += [unit for unit in self._marked("chosen") if unit.case.by_exposure]
        selected = self._selected_by_spec()
        wanted: list[tuple[Unit, Split]] = [(unit, "test") for unit in selected]
        if run.spec.select.worst_case:
            wanted += [(unit, "validation") for unit in selected]
        wanted += [pair for pair in released if self._controls.exist_for(pair[0].case)]
        wanted = [pair for pair in wanted if pair not in self._released]
        wanted += [(unit, "test") for unit in self.named]
        wanted += self._audited(any)  # a verdict would vanish with a damaged one of its findings
        census.ask_about_everyone(unit.references["vanilla"] for unit, _ in wanted)
        pairs = []
        for unit, split in wanted:
            attacks = [*census.count(unit).met, *unit.asking, *self._attacks(unit, split)]
            attacks += unit.on_weights(run.spec.exposure, split)
            if unit in self.named:
                attacks += [*unit.relearning("validation"), *unit.relearning("test")]
            pairs += [(model, attack) for attack in attacks for model in (unit, unit.references["vanilla"])]
        census.meet(pairs, "Auditing")

    def table(self) -> pd.DataFrame:
        """Return the rows of every trial audited with these settings, and add its worst cases to its scores."""
        tables = dict(self._released)
        for unit, split in self._audited(all):
            count = self._census.count(unit)
            tables.pop((unit, split), None)
            if not count.failed and all(attack in count.met for attack in self._attacks(unit, split)):
                tables[unit, split] = audit_rows(count, self._census.count(unit.references["vanilla"]), split)
                cut_off = (
                    unit.folder.cut_off_under(unit.case.key, each) for each in self._attacks(unit, split)
                )
                unit.case.cut_off.setdefault(unit.id, {})[f"{_PREFIXES[split]}audit_cut_off"] = sum(cut_off)
        for (unit, split), rows in tables.items():
            worst_cases = unit.case.worst_cases.setdefault(unit.id, {})
            worst_cases[f"{_PREFIXES[split]}worst_case"] = max([0.0, *rows["excess"]])
        rows = [row for table in tables.values() for row in table.to_dict("records")]
        return pd.DataFrame(rows, columns=COLUMNS).astype({"step": "Int64", "scope": "str"})

    def _attacks(self, unit: Unit, split: Split) -> list[Attack]:
        return self._settings.attacks(split, unit.forgotten, unit.case.finetune.lr)

    def _audited(self, enough: Callable[[Iterable[bool]], bool]) -> list[tuple[Unit, Split]]:
        """Return the audits of which any or all attacks are on file. A reference may have met them as a control."""
        audits = []
        for unit in self._run.units:
            if (
                unit.name in ("base", "vanilla")
                or not unit.trained
                or not self._controls.exist_for(unit.case)
            ):
                continue
            if unit.suspects is None or (enough is any and not unit.is_trial):
                continue
            for split in _PREFIXES:
                attacks = self._attacks(unit, split)
                on_file = unit.folder.attacks_on_file(unit.case.key, attacks)
                if enough(attack in on_file for attack in attacks):
                    audits.append((unit, split))
        return audits

    def _selected_by_spec(self) -> list[Unit]:
        run = self._run
        kind = self._settings.trials
        # A choice by the worst case needs its candidates' audits, whichever trials were asked for.
        if not kind or (run.audit_only and not run.spec.select.worst_case):
            return []
        units = run.units if kind == "all" else self._marked("on_front" if kind == "front" else kind)
        return [unit for unit in units if unit.is_trial and unit.trained]

    def _marked(self, column: str) -> list[Unit]:
        units = self._run.units
        marks = results_table(units, self._run.spec.select.utility_floor)[column]
        return [unit for unit, mark in zip(units, marks, strict=True) if mark]
