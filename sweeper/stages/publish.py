"""The last stage: writes the result tables and the report, and logs them to MLflow."""

import json
import tempfile
from pathlib import Path

from analysis.sweep import AUDIT, FILES, PEOPLE_FILE, Sweep
from sweeper.outputs.people import exposed_records, people_table
from sweeper.outputs.results import curves_table, results_table, write_csv, write_parquet, write_results
from sweeper.outputs.uncertainty import draws_table
from sweeper.stages.attacks import Census
from sweeper.stages.audit import Auditor
from sweeper.stages.report import write_report
from sweeper.stages.run import Run
from sweeper.store import checksums, storage

_EXPOSED_RECORDS = "exposed-records.csv"  # it may name files, so it stays out of MLflow and the report


def publish(run: Run, census: Census, auditor: Auditor) -> Sweep:
    units = run.units
    path = run.folder.path
    run.display.stage("Writing the report")
    audit = auditor.table()
    results = results_table(units, run.spec.select.utility_floor, run.spec.select.worst_case)
    failures = census.failures
    run.folder.update_manifest(audited=len(audit) > 0, audit_failed=bool(failures), counted=bool(run.counts))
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
    if run.counts:
        write_parquet(people_table(run.counts), path / PEOPLE_FILE)
        artifacts.append(PEOPLE_FILE)
        write_csv(exposed_records(run.counts), path / _EXPOSED_RECORDS)
    else:
        storage.remove(path / PEOPLE_FILE)
        storage.remove(path / _EXPOSED_RECORDS)
    checksums.write(manifest_copy, json.dumps(run.folder.manifest() | {"folder": str(path)}))
    sweep = Sweep.read(run.folder.result)
    with tempfile.TemporaryDirectory() as scratch:
        # MLflow gets the report from here, since figures/ and tables/ may also hold the user's files.
        staging = Path(scratch)
        write_report([sweep], path, staging, run.display.warn)
        files = [storage.fetch(path / name) for name in artifacts]
        run.tracker.publish(units, results, [*files, *staging.iterdir()])
    run.folder.update_manifest(state="finished")
    run.display.close()
    for failure in failures:
        run.display.say(failure, "red")
    for unit, status, reason in zip(units, results["status"], results["reason"], strict=True):
        if status in ("failed", "diverged"):
            details = f" (see {unit.folder.error_log})" if unit.folder.error_log.exists() else ""
            run.display.say(f"{unit.name} {unit.id} {status}: {reason}{details}", "red")
        if status != "failed" and unit.method:
            unit.folder.drop_checkpoint()  # a worker may have been killed just before it did so
    return sweep
