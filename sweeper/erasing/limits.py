"""What an erasure's tests do not show, in sentences for the evidence."""

from collections.abc import Iterator

from sweeper.erasing.findings import Findings
from sweeper.erasing.words import NO_BASE, NOT_ASKED, ONLY_THESE_ROWS
from trainables.attacks.kinds import KNEW_OTHERS
from trainables.benchmarks.erase.ledger import Request
from trainables.benchmarks.erase.task import ErasureTask
from trainables.benchmarks.erase.utility import FACTS, JOB


def limits(findings: Findings, request: Request) -> Iterator[str]:
    task = findings.task
    yield "A test can prove that data is still there, and never that it is gone. A stronger attack may find more."
    yield "This is a record of tests. It does not say that the model is anonymous, or that it complies with any law."
    if not findings.has_base:
        yield f"Nobody is cleared, since {NO_BASE}."
    elif not findings.weights_attacked:
        yield "The attacks on the weights, which compare them with the base's, were not run."
    if any(test.result.way == KNEW_OTHERS for test in findings.after.tests):
        yield (
            "Some attacks trained on other people's rows, since any row of the erased would have given away what "
            "was to be tested. Someone who knows the values of other erased people may find more."
        )
    if findings.audit_failed:
        yield "An attack of `sweeper audit` has failed to run, and is not among the tests."
    elif not findings.is_audited:
        yield "The further attacks of `sweeper audit`, such as rounding and many samples, were not run."
    if findings.is_retrained:
        yield ONLY_THESE_ROWS
    else:
        yield (
            "An edit can leave a trace of a value, such as being too unlikely. The tests find that in many people "
            "together, and seldom in a few. Only training again rules it out, so an edit clears someone only "
            "where it was asked for with --no-retrain."
        )
    yield "The tests hold for these weights. Further training, or rounding them to fewer bits, can bring data back."
    if task.reading.layouts or any(row.shown for each in task.people.by_id.values() for row in each.own):
        yield "The model still reads what an image shows. Given a person's document, it gives what is printed there."
    if known := findings.known_to_control():
        yield f"The control itself gives values of {', '.join(known)}, so it has met them and may excuse too much."
    yield from _of_utility(task, request.number)
    if findings.check_skipped:
        yield f"{NOT_ASKED}, since {findings.check_skipped}."


def _of_utility(task: ErasureTask, request: int) -> Iterator[str]:
    probes = [probe for split in task.utility.values() for probe in split]
    kinds = {probe.kind for probe in probes}
    if JOB not in kinds:
        yield "There were no held-out rows, so the model's job was not measured."
    if FACTS not in kinds:
        yield "No row gives another person's values, so what the model still knows of others was not measured."
    if request > 1 and (new := sum(probe.first is None for probe in probes)):
        yield (
            f"{new} of the {len(probes)} utility rows are new in this request. They are measured from the model "
            "that it started with, so they do not show what earlier requests cost."
        )
