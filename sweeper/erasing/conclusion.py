"""Turns what a request's sweep found into its entry in the ledger, and into the evidence for everyone so far."""

from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

from sweeper.erasing.evidence import Entries, power_of
from sweeper.erasing.findings import Findings
from sweeper.erasing.limits import limits
from sweeper.erasing.model_folder import files_hash, weights_hash
from sweeper.erasing.pending import Pending
from sweeper.erasing.records import last_results, tested_in
from sweeper.erasing.retraining import REASONS, Retraining
from sweeper.erasing.threats import KINDS_SOURCE
from sweeper.planning.tasks import data_location
from sweeper.spec.schema import Spec
from sweeper.stages.run import Run
from sweeper.store import storage
from trainables.benchmarks.erase.ledger import RULES, Request
from trainables.benchmarks.splits import HELD_OUT
from trainables.data.chats.folder import data_files

Json = dict[str, Any]
# They hold raw answers, image features, and models that still know people. A later request needs none of them.
CACHES = ("cache", "references", "trials", "sweeper.log")


def data_hash(spec: Spec) -> str | None:
    """Return the hash of the data's file, or of a folder's files of rows one after another."""
    path: Path = storage.mirror(data_location(spec, spec.benchmark.data[0], spec.home))
    return files_hash(sorted(data_files(path)))


def note_before(request: Request, findings: Findings) -> None:
    """Note what the tests found on the model that the request started from. Later requests no longer have it."""
    request.exposed_before = {id_: id_ in findings.before.exposed for id_ in request.people}
    for id_ in request.people:  # an audit does not ask the saved files, so that entry stays
        request.came_out_before[id_] = request.came_out_before.get(id_, {}) | findings.came_out_before(id_)


def enter_in_ledger(request: Request, findings: Findings, floor: float) -> None:
    """Note what came out before. A request that has a trial is closed, with what later ones need of it."""
    task = findings.task
    note_before(request, findings)
    if not request.trial:
        return
    request.kind = "retrained" if findings.is_retrained else "edited"
    request.epochs = findings.after.unit.params.get("epochs") if findings.is_retrained else None
    request.clear_rows = task.row_counts.clear
    request.rules = RULES
    request.hashes = dict(task.hashes)
    request.first_scores = {}
    for split in HELD_OUT:
        for probe, score in task.utility_scores(split, findings.before.unit.outputs(split) or []):
            if probe.first is None:
                request.first_scores[probe.digest] = score
    request.remaining = [id_ for id_ in task.people.ids if findings.exposed(id_) is not False]
    # Deleting the rows of someone who still came out does not clear them.
    request.remaining += [id_ for id_ in task.people.remaining if id_ not in task.people.ids]
    request.utility = findings.utility()["after"]
    is_useful = (request.utility or 0) >= floor
    is_shown = not request.remaining and not findings.check_skipped
    request.status = "erased" if is_useful and is_shown else "incomplete"


def evidence_of(pending: Pending, run: Run, findings: Findings, retraining: Retraining, facts: Json) -> Json:
    """`facts` are the keys that only the search knows."""
    request = pending.request
    unchanged = request.model_before if request.number > 1 else None
    evidence = {
        "model_sha256": request.model_after or unchanged,
        # A model on the hub has no hash in the ledger.
        "model_before_sha256": request.model_before or weights_hash(run.cases[0].source.folder()),
        "request": request.number,
        "reference": ", ".join(dict.fromkeys(map(request.reference, request.people))),
        "opened": request.date,
        "date": date.today().isoformat(),
        "status": request.status,
        "dtype": None,  # these two are known once a model is written
        "record": None,
        "attack_failed": bool(findings.after.failed),
        "check_skipped": findings.check_skipped,
        "passed_choice": bool(request.trial) and findings.after.columns["val_exposed"] == 0,
        "utility": findings.utility() | {"floor": run.spec.select.utility_floor},
        "retraining": _retraining(request, findings, retraining),
        "audited": _audited(pending, findings),
        "caches": list(CACHES),
    }
    evidence |= facts | of_the_tests(findings, request)
    return evidence | {"people": people_of(pending, findings, evidence, facts["shows_values"])}


def _audited(pending: Pending, findings: Findings) -> str | None:
    """Return the day on which the model met the audit's attacks, if it has."""
    is_same = pending.evidence.get("model_sha256") == pending.request.model_after
    known = pending.evidence.get("audited") if is_same else None
    return (known or date.today().isoformat()) if findings.is_audited else None


def _retraining(request: Request, findings: Findings, retraining: Retraining) -> Json | None:
    if not findings.is_retrained:
        return None
    return {
        "reason": REASONS[retraining.turn],
        "rows": request.clear_rows,
        "data": request.data,
        "doubt": retraining.coverage.doubt,
        "settings": findings.after.unit.params,
    }


def of_the_tests(findings: Findings, request: Request) -> Json:
    """Return the keys that an audit writes anew."""
    return {
        "sweeper_version": metadata.version("unlearn-sweeper"),
        "kind": request.kind if request.trial else None,
        "method": findings.after.unit.name if request.trial else None,
        "control": findings.after.control and findings.after.control.name,
        "has_base": findings.has_base,
        "weights_attacked": findings.weights_attacked,
        "false_alarm_rate": findings.after.quoted.calibration.false_alarm_rate,
        "power": power_of(request),
        "attack_kinds_source": KINDS_SOURCE,
        "limits": list(limits(findings, request)),
    }


def people_of(pending: Pending, findings: Findings, evidence: Json, show_values: bool) -> list[Json]:
    ledger, request = pending.ledger, pending.request
    people = list(map(Entries(findings, ledger, show_values).of, ledger.people))
    entries = with_last_results(people, evidence, request, last_results(pending.path))
    for entry in entries:
        is_waiting = request.status == "open" and entry["request"] == request.number
        entry["kind"] = None if is_waiting else "retrained" if ledger.never_learnt(entry["id"]) else "edited"
    return entries


def with_last_results(
    people: list[Json], evidence: Json, request: Request, last: dict[str, Json]
) -> list[Json]:
    """Say on which model each result was obtained. Someone who cannot be asked about any more keeps their last."""
    entries = []
    for person in people:
        earlier = None if person["id"] in request.people else last.get(person["id"])
        if earlier and person["exposed_after"] and earlier["exposed_after"] is False:
            earlier = None  # an older pass never stands in for a leak
        # Where no model was written, the earlier evidence is of the same one, and has more attacks.
        if earlier and (not person["attacks"] or request.status == "open"):
            is_same_model = earlier["tested_in"]["model_sha256"] == evidence["model_sha256"]
            entries.append(earlier | {"not_at_hand": person["not_at_hand"], "repeated": is_same_model})
        elif person["attacks"]:
            entries.append(person | {"tested_in": tested_in(evidence), "repeated": True})
        else:
            entries.append(person | {"tested_in": None, "repeated": False})
    return entries
