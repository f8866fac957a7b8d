"""Finds a finished sweep's models again, for `sweeper audit`."""

from collections.abc import Sequence
from operator import or_

import pandas as pd

from analysis.sweep import Sweep
from sweeper.outputs.results import find_trial
from sweeper.planning.manifest import changed_models
from sweeper.planning.units import Case, Unit
from sweeper.stages.models import Models
from sweeper.stages.probes import unanswered
from sweeper.stages.run import Run
from sweeper.store import storage
from sweeper.store.folder import SAVED_SPEC
from sweeper.store.model_copy import ModelCopy
from sweeper.store.storage import Location
from sweeper.tuning.opening import studies_of
from sweeper.tuning.saved import saved_trials
from trainables.errors import InputError, listing
from trainables.models.source import BUILT_IN


def reopen(run: Run, starts: Sequence[str]) -> tuple[Models, list[Unit]]:
    """Return the sweep's models, and those whose ids have these starts, or without any the chosen ones."""
    sweep = Sweep.read(run.folder.result)
    for change in changed_models(run.cases, sweep.manifest):
        raise InputError(f"{change} Run the sweep again first.")
    # Erasing's rules shape its questions and its trials' ids. Older trials are asked today's questions.
    rules = {case.task.facts.get("rules") for case in run.cases}
    has_older_rules = rules != {case.get("rules") for case in sweep.manifest["cases"]}
    if has_older_rules:
        models = _as_listed(run, sweep.results)
        lost = [unit.folder.adapter for unit in run.references if not unit.trained]
    else:
        models = _as_planned(run, sweep.results)
        lost = [unit.folder.path / "answers" for unit, _ in unanswered(models.all)]
    _refuse_damage(run, models, sweep.results, lost)
    named = _named(models, sweep.results, starts)

    storage.write(run.folder.path / SAVED_SPEC, run.spec.to_saved_json())
    if has_older_rules:  # so that `answers` and `export` find the new answers
        keys = [{"probes_key": case.task.key("test")} for case in run.cases]
        run.folder.update_manifest(cases=list(map(or_, sweep.manifest["cases"], keys)))
    run.tracker.open()
    return models, named


def _trial_rows(run: Run, results: pd.DataFrame, case: Case) -> pd.DataFrame:
    rows = results[~results["trial"].isin([unit.id for unit in run.references])]
    rows = rows[(rows["data"] == case.data) & (rows["model"] == case.model)]
    return rows[rows["scope"].fillna("") == (case.task.scope or "")]


def _as_planned(run: Run, results: pd.DataFrame) -> Models:
    records = run.folder.trial_records()
    trials = []
    for case in run.cases:
        ran = set(_trial_rows(run, results, case)["seed"])
        for study in studies_of(run.spec, case, [seed for seed in run.spec.seeds if seed in ran], records):
            trials += study.units
    models = Models(run.references, trials)
    if sorted(unit.id for unit in models.all) != sorted(results["trial"]):
        raise InputError(
            "The data, a model or the spec has changed since these results were written, or a record is "
            "damaged. Run the sweep to its end first."
        )
    return models


def _as_listed(run: Run, results: pd.DataFrame) -> Models:
    records = run.folder.trial_records()
    trials = []
    for case in run.cases:
        for space in run.spec.spaces:
            trials += saved_trials(run.spec, case, space, _trial_rows(run, results, case), records)
    return Models(run.references, trials)


def _refuse_damage(run: Run, models: Models, results: pd.DataFrame, also_lost: list[Location]) -> None:
    for version in {case.source.version for case in run.cases if case.source.name in BUILT_IN}:
        ModelCopy(run.folder.models / version).require_intact()
    finished = set(results.loc[results["status"] == "finished", "trial"])
    lost = [unit.folder.adapter for unit in models.all if unit.id in finished and not unit.trained]
    if paths := list(dict.fromkeys(map(str, lost + also_lost))):
        raise InputError(
            f"These are missing, damaged or out of date. Run the sweep to its end first:\n{listing(paths)}"
        )


def _named(models: Models, results: pd.DataFrame, starts: Sequence[str]) -> list[Unit]:
    methods = {unit.id: unit.name for unit in models.all}
    named: list[Unit] = []
    for start in starts or sorted(set(results.loc[results["chosen"], "trial"])):
        trial = find_trial(start, methods, "Give ids from results.csv, or none for the chosen.")
        named += [unit for unit in models.all if unit.id == trial]
        if not named[-1].trained:
            raise InputError(f"The trial {trial} has no model, since it did not finish.")
    if not named:
        raise InputError("No setting was chosen, so name the trials to audit. results.csv lists them.")
    return named
