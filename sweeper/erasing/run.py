"""Carries a request out: sweeps its spec, and closes it with the chosen model and the evidence."""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from sweeper.erasing.closing import LEDGER, closing
from sweeper.erasing.conclusion import data_hash, enter_in_ledger, evidence_of
from sweeper.erasing.findings import Findings
from sweeper.erasing.model_folder import MODEL, keep_copy, weights_hash
from sweeper.erasing.pending import RETRAIN, Methods, Pending
from sweeper.erasing.records import add_record, write_summary
from sweeper.erasing.retraining import Retraining
from sweeper.erasing.row_list import ROWS, row_list
from sweeper.erasing.upkeep import bring_up_to_date
from sweeper.erasing.words import is_repeated
from sweeper.outputs.display import Display, collect_notices
from sweeper.outputs.export import export_and_check
from sweeper.outputs.export_check import Check
from sweeper.stages.publish import Swept
from sweeper.stages.run import Run
from sweeper.stages.session import claimed
from sweeper.stages.sweep import sweep_claimed
from sweeper.store import storage
from sweeper.store.folder import RunFolder
from trainables.benchmarks.erase.benchmark import Erasure
from trainables.benchmarks.erase.reading import NotReadError
from trainables.errors import InputError
from trainables.files import sync
from trainables.models.precision import stored_precision


class _Outcome(NamedTuple):
    """Of one ladder."""

    methods: Methods
    swept: Swept
    trial: str | None  # the chosen one
    findings: Findings

    @property
    def shortfall(self) -> tuple[bool, int, bool]:
        """What it lacks, the worst first: a model, people who are still exposed, and utility on all rows."""
        is_useful = (self.findings.utility()["after"] or 0) >= self.swept.run.spec.select.utility_floor
        return self.trial is None, len(self.findings.after.exposed), not is_useful


def carry_out(
    pending: Pending, retraining: Retraining, display: Display, show_values: bool
) -> dict[str, Any]:
    """Return the evidence."""
    folder = RunFolder(pending.path)
    with claimed(folder, display):
        bring_up_to_date(pending)
        _begin(pending, folder)
        data = data_hash(pending.spec())  # now, since the data may change during a long search
        outcomes = list(_search(pending, retraining, folder, display))
        best = min(outcomes, key=lambda each: each.shortfall)
        if best.trial is None and pending.request.status != "open":
            _keep_the_model(pending, folder, display)
        if best is not outcomes[-1]:  # the folder's results are to be the shipped model's
            best = _sweep(pending, best.methods, folder, display)
        tried = len({unit.method for each in outcomes for unit in each.swept.trials})
        facts = {"data_sha256": data, "settings_tried": tried, "shows_values": show_values}
        facts["retraining_tried"] = any(RETRAIN in each.methods for each in outcomes)
        return _conclude(pending, best, retraining, facts)


def _keep_the_model(pending: Pending, folder: RunFolder, display: Display) -> NoReturn:
    """Leave a closed request as it was, since nothing has been found to take its model's place."""
    if pending.request.retrain and pending.request.kind == "edited":
        pending.request.retrain = False
        _sweep(pending, pending.edits, folder, display)  # an audit needs the shipped model's results
    raise InputError(
        "No setting of the changed spec keeps the utility floor. The model and its evidence stay."
    )


def _search(
    pending: Pending, retraining: Retraining, folder: RunFolder, display: Display
) -> Iterator[_Outcome]:
    """Climb one ladder after the other. An edit follows a retraining only if that has given no model at all."""
    attempts = retraining.attempts(pending.edits)
    has_model = False
    while attempts:
        outcome = _sweep(pending, attempts.pop(0), folder, display)
        yield outcome
        has_model = has_model or outcome.trial is not None
        if outcome.findings.after.failed:  # an attack that has failed to run says nothing against the model
            return
        if longer := _longer_retraining(outcome):
            attempts.insert(0, longer)
        elif has_model:
            return
        elif attempts:
            display.say("Training again has given no model that keeps the floor, so it edits.", "bold")


def _longer_retraining(outcome: _Outcome) -> Methods | None:
    """Return the rungs that are left, where a retrained model keeps the floor only on the rows that chose it."""
    if RETRAIN not in outcome.methods or outcome.shortfall != (False, 0, True):
        return None
    recipe, reached = outcome.methods[RETRAIN], outcome.findings.after.unit.params["epochs"]
    longer = [epochs for epochs in recipe["epochs"] if epochs > reached]
    return {RETRAIN: recipe | {"epochs": longer}} if longer else None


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
    folder.update_manifest(request=pending.request.number, id=uuid.uuid4().hex)


def _sweep(pending: Pending, methods: Methods, folder: RunFolder, display: Display) -> _Outcome:
    def attempt() -> _Outcome:
        pending.save()
        swept = sweep_claimed(pending.spec(methods), folder, display)
        (case,) = swept.sweep.cases
        trial = case.best_trial if case.chosen else None
        return _Outcome(methods, swept, trial, Findings.of(swept, trial))

    try:
        return attempt()
    except NotReadError:
        display.warn(
            "The model does not read what it seemed to read from the images, so those values count too."
        )
        pending.document["benchmark"]["shown"] = []
        return attempt()


def _conclude(
    pending: Pending, outcome: _Outcome, retraining: Retraining, facts: dict[str, Any]
) -> dict[str, Any]:
    request, run, trial = pending.request, outcome.swept.run, outcome.trial
    with closing(pending.path) as draft:
        check = _write_model(run, trial, draft / MODEL) if trial else None
        findings = replace(outcome.findings, check=check, found_earlier=_found_earlier(pending, trial))
        request.trial, request.model_after = trial, weights_hash(draft / MODEL)
        request.spec_key, request.data = pending.spec_key, retraining.coverage.extent
        enter_in_ledger(request, findings, run.spec.select.utility_floor)
        evidence = evidence_of(pending, run, findings, retraining, facts)
        if trial:
            evidence["dtype"] = stored_precision(draft / MODEL)
            evidence["record"] = add_record(evidence, request, pending.path, draft)
        write_summary(evidence, draft)
        storage.write(draft / ROWS, row_list(findings.task.left_out))
        storage.write(draft / LEDGER, pending.ledger.sealed())
    return evidence


def _found_earlier(pending: Pending, trial: str | None) -> list[str]:
    """Return who is exposed on this trial already. Further tests raise the thresholds, and must clear nobody."""
    if trial is None or trial != pending.request.trial:
        return []
    people = pending.evidence.get("people", ())
    return [each["id"] for each in people if each["exposed_after"] and is_repeated(each)]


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
