"""`sweeper audit` on an erasure's folder. What it finds on the shipped model goes into the ledger and the evidence."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import Any, NamedTuple

from analysis.sweep import Sweep
from sweeper.erasing.closing import LEDGER, closing, finish_stopped
from sweeper.erasing.conclusion import note_before, of_the_tests, people_of
from sweeper.erasing.findings import SAVED_FILES, Findings
from sweeper.erasing.options import Options
from sweeper.erasing.pending import SPEC, Pending
from sweeper.erasing.records import add_record, write_summary
from sweeper.erasing.request import read_request
from sweeper.erasing.threats import kinds_tried
from sweeper.erasing.upkeep import bring_up_to_date
from sweeper.erasing.words import is_repeated, lacks_last_check
from sweeper.outputs.display import Display
from sweeper.outputs.export_findings import Check
from sweeper.outputs.result_files import read_sweep
from sweeper.spec.schema import Spec
from sweeper.stages.publish import Swept
from sweeper.stages.session import claimed
from sweeper.stages.sweep import audit_claimed
from sweeper.store import storage
from sweeper.store.folder import RunFolder
from trainables.benchmarks.erase.ledger import Ledger
from trainables.errors import InputError

Json = dict[str, Any]


class Audit(NamedTuple):
    sweep: Sweep
    trials: Sequence[str]  # the starts of the audited ones' ids
    pending: Pending | None = None  # these two are None unless the shipped model was among them
    evidence: Json | None = None


def audit_erasure(spec: Spec, folder: RunFolder, display: Display, trials: Sequence[str]) -> Audit:
    """Audit these trials, or else the one that was shipped."""
    path = folder.local
    finish_stopped(path, dry_run=False)
    with claimed(folder, display):
        shipped = Ledger.read(path / LEDGER).requests[-1].trial
        results = read_sweep(folder.result, path).results
        if shipped not in set(results["trial"]):
            shipped = None  # the latest search has written no model
        trials = trials or ([shipped] if shipped else list(results.loc[results["chosen"], "trial"]))
        if shipped is None or not shipped.startswith(tuple(trials)):
            display.warn("This audit is not of the model in model/, so it leaves the evidence as it is.")
            return Audit(audit_claimed(spec, folder, display, trials).sweep, trials)
        pending = read_request(Options(), path)
        if pending.evidence.get("model_sha256") != pending.request.model_after:
            raise InputError(f"{path} lacks its model's evidence. Run `sweeper erase` with only --out first.")
        bring_up_to_date(pending)
        swept = audit_claimed(spec, folder, display, trials)
        return Audit(swept.sweep, trials, pending, _conclude(pending, swept, shipped))


def _conclude(pending: Pending, swept: Swept, shipped: str) -> Json:
    request, earlier = pending.request, pending.evidence
    skipped = earlier.get("check_skipped") or ("the request could not" if lacks_last_check(earlier) else None)
    findings = Findings.of(swept, shipped, Check(skipped=skipped))
    if findings.after.failed:  # that is no finding, and the request's own attacks have all been judged
        findings = replace(findings, after=replace(findings.after, failed=[]), audit_failed=True)
    note_before(request, findings)
    last = {person["id"]: person for person in earlier.get("people", ()) if is_repeated(person)}
    evidence = earlier | of_the_tests(findings, request) | {"shows_values": False, "check_skipped": skipped}
    evidence = {"retraining": None, "retraining_tried": False} | evidence  # a release's evidence lacks these
    evidence["audited"] = date.today().isoformat()
    people = people_of(pending, findings, evidence, show_values=False)
    evidence["people"] = [with_earlier(each, last.get(each["id"])) for each in people]
    found = [
        id_
        for id_ in findings.task.people.ids
        if findings.exposed(id_) is not False and id_ not in request.remaining
    ]
    with closing(pending.path) as draft:
        if found:
            request.remaining += found
            request.status = evidence["status"] = "incomplete"
        if findings.after.exposed:
            _keep_attacks(pending, swept.run.spec)
            storage.write(draft / SPEC, pending.spec_file())
        evidence["record"] = add_record(evidence, request, pending.path, draft)
        write_summary(evidence, draft)
        storage.write(draft / LEDGER, pending.ledger.sealed())
    return evidence


def with_earlier(person: Json, earlier: Json | None) -> Json:
    """Add what only the request has tested, which is the saved files. An audit clears nobody."""
    if earlier is None or not person["attacks"] or not is_repeated(person):
        return person
    tests = person["attacks"] + [test for test in earlier["attacks"] if test["attack"] == SAVED_FILES]
    results = {person["exposed_after"], earlier["exposed_after"]}
    return person | {
        "attacks": tests,
        "attack_kinds": kinds_tried(tests),
        "exposed_after": True if True in results else None if None in results else False,
        "remaining": sorted({*person["remaining"], *earlier["remaining"]}),
        "untested": list(dict.fromkeys([*person["untested"], *earlier.get("untested", ())])),
    }


def _keep_attacks(pending: Pending, spec: Spec) -> None:
    """Make later requests meet this audit too. Or the next one could clear someone without the test that found them."""
    pending.document["audit"] = (spec.document.get("audit") or {}) | {"trials": "chosen"}
    if "exposure" in spec.document:
        pending.document["exposure"] = spec.document["exposure"]
