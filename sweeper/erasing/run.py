"""Carries a request out: sweeps its spec, and closes it with the chosen model and the evidence."""

import uuid
from pathlib import Path
from typing import Any

from analysis.sweep import Sweep
from sweeper.erasing.closing import LEDGER, closing
from sweeper.erasing.conclusion import data_hash, enter_in_ledger, evidence_of
from sweeper.erasing.evidence import Findings
from sweeper.erasing.model_folder import MODEL, keep_copy, weights_hash
from sweeper.erasing.pending import Pending
from sweeper.erasing.records import add_record, write_summary
from sweeper.erasing.row_list import ROWS, row_list
from sweeper.erasing.upkeep import bring_up_to_date
from sweeper.outputs import cut_off
from sweeper.outputs.display import Display, collect_notices
from sweeper.outputs.export import export_and_check
from sweeper.outputs.export_check import Check
from sweeper.stages.run import Run
from sweeper.stages.sweep import claimed, run_claimed
from sweeper.store import storage
from sweeper.store.folder import RunFolder
from trainables.benchmarks.erase.benchmark import Erasure
from trainables.benchmarks.erase.reading import NotReadError
from trainables.benchmarks.erase.task import ErasureTask
from trainables.errors import InputError
from trainables.files import sync
from trainables.models.precision import stored_precision


def carry_out(pending: Pending, display: Display, show_values: bool) -> dict[str, Any]:
    """Return the evidence."""
    folder = RunFolder(pending.path)
    with claimed(folder, display):
        bring_up_to_date(pending)
        _begin(pending, folder)
        data = data_hash(pending.spec())  # now, since the data may change during a long search
        try:
            run, sweep = _sweep(pending, folder, display)
        except NotReadError:
            display.warn(
                "The model does not read what it seemed to read from the images, so those values count too."
            )
            pending.document["benchmark"]["shown"] = []
            run, sweep = _sweep(pending, folder, display)
        return _conclude(pending, run, sweep, data, show_values)


def _begin(pending: Pending, folder: RunFolder) -> None:
    if pending.start and pending.start != pending.kept_start:
        keep_copy(pending.start, pending.kept_start)
    if folder.manifest().get("request") == pending.request.number:
        return
    # The last request's working files hold the people whom it erased.
    stale = [pending.path / "references", pending.path / "trials"]
    stale += [path for path in (pending.path / "cache").glob("*") if path != pending.kept_start]
    for path in stale:
        storage.remove(path)
    # A new id gives the request a parent run of its own in MLflow.
    pending.save()
    folder.update_manifest(request=pending.request.number, id=uuid.uuid4().hex, predates_exposure=False)


def _sweep(pending: Pending, folder: RunFolder, display: Display) -> tuple[Run, Sweep]:
    pending.save()
    run = Run(pending.spec(), folder, display, None)
    return run, run_claimed(run)


def _conclude(
    pending: Pending, run: Run, sweep: Sweep, data: str | None, show_values: bool
) -> dict[str, Any]:
    (case,), request = run.cases, pending.request
    assert isinstance(case.task, ErasureTask)
    counts = {count.unit.id: count for count in run.counts}
    before = counts.get(case.vanilla(0).id)
    if before is None:
        raise InputError(f"The model could not be asked, so nothing was erased. See {run.folder.log}.")
    trial = sweep.cases[0].best_trial if sweep.cases[0].chosen else None
    if trial is None and request.status != "open":
        raise InputError(
            "No setting of the changed spec keeps the utility floor. The model and its evidence stay."
        )
    with closing(pending.path) as draft:
        check = _write_model(run, trial, draft / MODEL) if trial else None
        after = counts[trial] if trial else before
        findings = Findings(case.task, before, after, check, sum(cut_off.counts(after.unit).values()))
        request.trial, request.model_after = trial, weights_hash(draft / MODEL)
        enter_in_ledger(request, findings, run.spec.select.utility_floor)
        evidence = evidence_of(pending, run, findings, data, show_values)
        if trial:
            evidence["dtype"] = stored_precision(draft / MODEL)
            evidence["record"] = add_record(evidence, request, pending.path, draft)
        write_summary(evidence, draft)
        storage.write(draft / ROWS, row_list(case.task.left_out))
        storage.write(draft / LEDGER, pending.ledger.sealed())
    return evidence


def _write_model(run: Run, trial: str, target: Path) -> Check:
    benchmark = run.spec.benchmark
    assert isinstance(benchmark, Erasure)
    run.display.stage("Writing the model, and asking the saved files again")
    # The export's warnings would repeat what the evidence says.
    with collect_notices():
        _, check = export_and_check(
            run.folder, trial, target, merge=True, dtype=benchmark.dtype, say=run.display.say
        )
    sync(target)
    run.display.close()
    return check
