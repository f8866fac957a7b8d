"""Carries a request out: sweeps its spec, writes the chosen model and the evidence, and closes it in the ledger."""

import json
import uuid
from datetime import date
from typing import Any

from analysis.sweep import Sweep
from sweeper.erasing.evidence import Findings
from sweeper.erasing.limits import limits
from sweeper.erasing.model_folder import MODEL, keep_copy, replacing, weights_hash
from sweeper.erasing.request import EVIDENCE, LEDGER, Pending
from sweeper.erasing.words import render
from sweeper.outputs.display import Display, collect_notices
from sweeper.outputs.export import export_and_check
from sweeper.outputs.export_check import Check
from sweeper.stages.run import Run
from sweeper.stages.sweep import claimed, run_claimed
from sweeper.store import storage
from sweeper.store.folder import RunFolder
from trainables.benchmarks.erase.reading import NotReadError
from trainables.benchmarks.erase.task import ErasureTask
from trainables.benchmarks.splits import HELD_OUT
from trainables.errors import InputError

# They hold raw answers, image features, and models that still know people. A later request needs none of them.
CACHES = ("cache", "references", "trials", "sweeper.log")


def carry_out(
    pending: Pending, ledger_as_read: object, display: Display, show_values: bool
) -> dict[str, Any]:
    """Return the evidence. `ledger_as_read` is the stored ledger that `pending` was made from."""
    folder = RunFolder(pending.path)
    with claimed(folder, display):
        if storage.read_json(pending.path / LEDGER) != ledger_as_read:
            raise InputError(f"Another request has changed {pending.path} meanwhile. Run the command again.")
        _begin(pending, folder)
        try:
            run, sweep = _sweep(pending, folder, display)
        except NotReadError:
            display.warn(
                "The model does not read what it seemed to read from the images, so those values count too."
            )
            pending.document["benchmark"]["shown"] = []
            run, sweep = _sweep(pending, folder, display)
        return _conclude(pending, run, sweep, show_values)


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


def _conclude(pending: Pending, run: Run, sweep: Sweep, show_values: bool) -> dict[str, Any]:
    (case,), request = run.cases, pending.request
    task = case.task
    assert isinstance(task, ErasureTask)
    counts = {count.unit.id: count for count in run.counts}
    before = counts.get(case.vanilla(0).id)
    if before is None:
        raise InputError(f"The model could not be asked, so nothing was erased. See {run.folder.log}.")
    trial = sweep.cases[0].best_trial if sweep.cases[0].chosen else None
    if trial is None and request.status != "open":
        raise InputError(
            "No setting of the changed spec keeps the utility floor. The model and its evidence stay."
        )
    check = _write_model(run, trial) if trial else None
    findings = Findings(task, before, counts[trial] if trial else before, check)
    utility = findings.utility() | {"floor": run.spec.select.utility_floor}

    exposed_before = findings.exposed_before()
    request.exposed_before = {id_: exposed_before[id_] for id_ in request.people}
    request.came_out_before = {id_: findings.came_out_before(id_) for id_ in request.people}
    if trial:
        request.hashes = dict(task.hashes)
        request.first_scores = {
            probe.digest: score
            for split in HELD_OUT
            for probe, score in task.utility_scores(split, before.unit.outputs(split) or [])
            if probe.first is None
        }
        request.remaining = [id_ for id_ in task.people.ids if findings.exposed(id_) is not False]
        # Deleting the rows of someone who still came out does not clear them.
        request.remaining += [id_ for id_ in task.people.remaining if id_ not in task.people.ids]
        is_useful = (utility["after"] or 0) >= utility["floor"]
        is_shown = not request.remaining and not findings.check_skipped
        request.status = "erased" if is_useful and is_shown else "incomplete"
        request.trial, request.utility = trial, utility["after"]
        request.model_after = weights_hash(pending.path / MODEL)

    people = [findings.person(id_, pending.ledger, show_values) for id_ in pending.ledger.people]
    if not trial:  # the model is as it was, and its earlier evidence has more attacks
        earlier = {
            each["id"]: each for each in (storage.read_json(pending.path / EVIDENCE) or {}).get("people", [])
        }
        for index, each in enumerate(people):
            if each["id"] not in request.people and each["id"] in earlier:
                people[index] = {
                    key: value for key, value in earlier[each["id"]].items() if key != "examples"
                }
    evidence = {
        "model_sha256": weights_hash(pending.path / MODEL),
        "request": request.number,
        "date": date.today().isoformat(),
        "status": request.status,
        "attack_failed": bool(findings.after.failed),
        "check_skipped": findings.check_skipped,
        "passed_choice": bool(trial) and findings.after.columns["val_exposed"] == 0,
        "control": findings.after.control and findings.after.control.name,
        "settings_tried": len({unit.method for unit in run.trials}),
        "shows_values": show_values,
        "utility": utility,
        "people": people,
        "limits": list(limits(findings, request.number)),
        "caches": list(CACHES),
    }
    storage.write(pending.path / EVIDENCE, json.dumps(evidence, indent=1, ensure_ascii=False) + "\n")
    storage.write(pending.path / "evidence.html", render(evidence))
    pending.save()  # last, so that a request that is closed has all its files
    return evidence


def _write_model(run: Run, trial: str) -> Check:
    run.display.stage("Writing the model, and asking the saved files again")
    # The export's warnings would repeat what the evidence says.
    with replacing(run.folder.local / MODEL) as new, collect_notices():
        _, check = export_and_check(run.folder, trial, new, merge=True, say=run.display.say)
    run.display.close()
    return check
