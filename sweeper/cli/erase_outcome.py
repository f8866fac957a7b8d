"""What `sweeper erase` and an audit of its folder print: the outcome, where things are, and what is left to do."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from sweeper.erasing.old_model import OldModel, doubt, old_model
from sweeper.erasing.pending import Pending
from sweeper.erasing.records import record_folders
from sweeper.erasing.row_list import ROWS
from sweeper.erasing.words import TRACE, next_steps, outcome
from sweeper.outputs.display import Display, plain_console
from sweeper.spec.schema import Spec
from sweeper.store.folder import RunFolder
from trainables.benchmarks.erase.ledger import RULES
from trainables.benchmarks.erase.ledger_key import key_path

_OF_EARLIER_RELEASE = (
    "Not shown to be erased: an earlier Sweeper made this request. It erased and tested only the table's values, "
    "with an adapter that someone who has the base can take off. Keep their data, and name them again with "
    "--forget and --retrain, or erase them from the original model in a new folder."
)
_NOT_ACCEPTED = (
    f"Not shown to be erased, since {TRACE}. Name them again with --forget, a new --reference and --retrain."
)


def audit_and_print(spec: Spec, folder: RunFolder, trials: Sequence[str], out: Path) -> bool:
    """Audit an erasure's folder, and say whether that has failed or has left it anything but erased."""
    from sweeper.cli.summary import print_audits
    from sweeper.erasing.audit import audit_erasure

    console = plain_console()
    audit = audit_erasure(spec, folder, Display(console), trials)
    has_failed = print_audits(console, audit.sweep, audit.trials) or audit.sweep.manifest["audit_failed"]
    console.print(f"\nEvery attack is in {out / 'report.html'} and audit.parquet")
    if audit.pending is None or audit.evidence is None:
        return bool(has_failed)
    print_outcome(console, audit.pending, audit.evidence, out)
    return bool(has_failed or not is_shown_erased(audit.pending, audit.evidence))


def is_shown_erased(pending: Pending, evidence: dict[str, Any]) -> bool:
    """An earlier release's pass does not count, since today's attacks take such an erasure off."""
    return bool(
        evidence["status"] == "erased" and pending.request.rules == RULES and pending.accepts(evidence)
    )


def print_outcome(console: Console, pending: Pending, evidence: dict[str, Any], out: Path) -> None:
    sentences = outcome(evidence)
    if evidence["status"] != "erased":
        sentences += next_steps(evidence, out)
    if evidence["status"] != "open" and pending.request.rules < RULES:
        sentences.insert(1 if evidence["status"] != "erased" else 0, _OF_EARLIER_RELEASE)
    elif evidence["status"] == "erased" and not is_shown_erased(pending, evidence):
        sentences.insert(0, _NOT_ACCEPTED)
    first, *rest = sentences
    console.print(f"\n{first}", style="bold green" if is_shown_erased(pending, evidence) else "bold red")
    for sentence in rest:
        console.print(sentence)
    console.print(f"\nEvidence  {out / 'evidence.html'} and .json")
    for record in record_folders(pending.path, pending.request.number)[-1:]:
        kept = out / record.relative_to(pending.path)
        console.print(f"Record    {kept}, kept for good, with a page to hand over for each person")
    console.print(f"Search    {out / 'report.html'}")
    if evidence["status"] != "open":
        console.print(f"Model     {out / 'model'}")
    if pending.ledger.key_file:  # a dry run gives an old ledger none
        console.print(f"Key       {key_path(pending.ledger.key_file)}")
        console.print(
            "Back the ledger's key up, apart from this folder. No later request can be made without it."
        )
    if evidence["status"] != "open":
        _print_deletions(console, pending, evidence, out)


def _print_deletions(console: Console, pending: Pending, evidence: dict[str, Any], out: Path) -> None:
    state = old_model(pending.ledger)
    if warning := doubt(state, pending.ledger):
        console.print(f"\n{warning}", style="bold yellow")
    when = "Keep it all until the request is `erased`. Then you" if pending.request.remaining else "You"
    console.print(f"\n{when} must still delete:")
    console.print("  their rows and images in the training data, and their lines in the table of people")
    if (pending.path / ROWS).exists():
        console.print(
            f"  {out / ROWS}, which lists those rows, afterwards: a file may be named after its person"
        )
        console.print("    Look at its `unsure` rows first. One that has `also_about` is someone else's too.")
    models = "every copy of the old model, or of an earlier request's"
    if state is OldModel.THERE:
        models = f"the old model, {pending.ledger.first_model}, and every copy of an earlier one"
    base = pending.document["models"][0].get("base")
    keep = f" Keep its base, {base}, for later requests." if base else ""
    console.print(f"  {models}.{keep}")
    if evidence.get("retraining"):
        console.print(
            "    First check that the retrained model does all that you need of the old one.", style="bold"
        )
    caches = " ".join(shlex.quote(str(out / name)) for name in evidence["caches"])
    console.print(f"  this folder's caches, which `sweeper audit` still needs: rm -rf {caches}")
    if evidence["shows_values"]:
        console.print(
            f"  {out / 'evidence.html'} and .json, which hold personal values. The record has none."
        )
