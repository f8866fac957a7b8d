"""A trial answers its own test probes while its model is loaded, in the batches that the pool would use."""

from typing import TYPE_CHECKING

from sweeper.runtime.pool import probe_batches
from sweeper.store.trial_folder import Record, TrialFolder

if TYPE_CHECKING:
    from trainables.training.trial import TrialRunner


def answer_test(folder: TrialFolder, runner: "TrialRunner", record: Record) -> None:
    from trainables.training.pack import clock

    began = clock()
    task = runner.task
    probes = task.probes("test")
    answers: dict[int, str] = {}

    def answer_all() -> None:
        for batch in probe_batches(probes):
            answers.update(zip(batch, runner.answer([probes[index] for index in batch]), strict=True))

    try:
        with runner.as_shipped():
            _, cut_off = runner.counting_cut_off(answer_all)
    except Exception:  # the training must not be lost, and the pool will ask again and report the cause
        return
    outputs = [answers[index] for index in range(len(probes))]
    folder.save_answers(task, "test", outputs, task.score("test", outputs), cut_off)
    record.test_seconds = clock() - began
