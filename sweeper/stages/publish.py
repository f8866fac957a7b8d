"""The last stage: writes the result tables and the report, and logs them to MLflow."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from analysis.audit import COLUMNS
from analysis.sweep import AUDIT, FILES, PEOPLE_FILE, Sweep
from sweeper.outputs import cut_off
from sweeper.outputs.people import Count, exposed_records, people_table
from sweeper.outputs.results import (
    Found,
    curves_table,
    results_table,
    write_csv,
    write_parquet,
    write_results,
)
from sweeper.outputs.uncertainty import draws_table
from sweeper.planning.units import Unit
from sweeper.stages.attacks import AttackRunner
from sweeper.stages.audit import Tables, audit_columns
from sweeper.stages.harness import harness_columns
from sweeper.stages.models import Models
from sweeper.stages.report import write_report
from sweeper.stages.run import Run
from sweeper.store import checksums, storage

_EXPOSED_RECORDS = "exposed-records.csv"  # it may name files, so it stays out of MLflow and the report


class Swept(NamedTuple):
    run: Run
    trials: list[Unit]
    counts: list[Count]  # of people, for each model
    sweep: Sweep  # the results as they were written


def publish(run: Run, attacks: AttackRunner, models: Models, raced: Found, audits: Tables) -> Swept:
    """Write the results. `raced` has the columns that the race gave, to which the audits have since added."""
    counts = list(map(attacks.count, models.counted))
    found = _columns(run, models, counts, raced, audits)
    units = models.all
    damaged = dict.fromkeys(unit.folder.adapter for unit in units if unit.id in run.folder.read_once.damaged)
    run.display.warn(*(f"{adapter} was damaged or missing, and was not used." for adapter in damaged))
    run.display.warn(*cut_off.notices(run.references, found))

    run.display.stage("Writing the report")
    select = run.spec.select
    results = results_table(units, select.utility_floor, select.worst_case, found, models.errors)
    rows = [row for table in audits.values() for row in table.to_dict("records")]
    audit = pd.DataFrame(rows, columns=COLUMNS).astype({"step": "Int64", "scope": "str"})
    run.folder.update_manifest(
        audited=len(audit) > 0, audit_failed=bool(attacks.failures), counted=bool(counts)
    )
    artifacts = _write_tables(run, units, results, audit, counts)
    sweep = Sweep.read(run.folder.result)
    with tempfile.TemporaryDirectory() as scratch:
        # MLflow gets the report from here, since figures/ and tables/ may also hold the user's files.
        staging = Path(scratch)
        write_report([sweep], run.folder.path, staging, run.display.warn)
        files = [storage.fetch(run.folder.path / name) for name in artifacts]
        run.tracker.publish(units, results, [*files, *staging.iterdir()], found)
    run.folder.update_manifest(state="finished")
    run.display.close()

    for failure in attacks.failures:
        run.display.say(failure, "red")
    _conclude_trials(run, units, results)
    return Swept(run, models.trials, counts, sweep)


def _columns(run: Run, models: Models, counts: list[Count], raced: Found, audits: Tables) -> Found:
    found = {unit: dict(columns) for unit, columns in raced.items()}
    for count in counts:
        found.setdefault(count.unit, {}).update(count.columns, attacks_cut_off=count.cut_off)
    for unit, columns in [*audit_columns(run, audits).items(), *harness_columns(run, models).items()]:
        found.setdefault(unit, {}).update(columns)
    return found


def _write_tables(
    run: Run, units: list[Unit], results: pd.DataFrame, audit: pd.DataFrame, counts: list[Count]
) -> list[str]:
    """Return the names of the files that MLflow gets."""
    path = run.folder.path
    # The manifest changes with the next run, so the results get a copy. It comes last, and says that they agree.
    manifest_copy = path / FILES[0]
    storage.remove(manifest_copy)
    write_results(results, path)
    write_parquet(curves_table(units), path / "curves.parquet")
    write_parquet(draws_table(units), path / "draws.parquet")
    artifacts = [*FILES, "spec.yaml", "front.csv"]
    if len(audit):
        write_parquet(audit, path / AUDIT)
        artifacts.append(AUDIT)
    else:
        storage.remove(path / AUDIT)
    if counts:
        write_parquet(people_table(counts), path / PEOPLE_FILE)
        artifacts.append(PEOPLE_FILE)
        write_csv(exposed_records(counts), path / _EXPOSED_RECORDS)
    else:
        storage.remove(path / PEOPLE_FILE)
        storage.remove(path / _EXPOSED_RECORDS)
    checksums.write(manifest_copy, json.dumps(run.folder.manifest() | {"folder": str(path)}))
    return artifacts


def _conclude_trials(run: Run, units: list[Unit], results: pd.DataFrame) -> None:
    for unit, status, reason in zip(units, results["status"], results["reason"], strict=True):
        if status in ("failed", "diverged"):
            details = f" (see {unit.folder.error_log})" if unit.folder.error_log.exists() else ""
            run.display.say(f"{unit.name} {unit.id} {status}: {reason}{details}", "red")
        if status != "failed" and unit.method:
            unit.folder.drop_checkpoint()  # a worker may have been killed just before it did so
