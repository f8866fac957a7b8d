"""Answers the probes that are quoted, on the pool or on the worker that has trained the model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sweeper.runtime.pool import probe_batches
from sweeper.store.trial_folder import Record, TrialFolder
from trainables.example import Example

if TYPE_CHECKING:
    from trainables.training.trial import TrialRunner


def answer_batch(runner: "TrialRunner", probes: Sequence[Example]) -> list[str]:
    with runner.as_shipped():
        return runner.answer_and_weigh(probes)


def answer_test(folder: TrialFolder, runner: "TrialRunner", record: Record, saves: bool = True) -> None:
    """Answer the test probes with the loaded model, in the pool's batches. All ranks call it, and one `saves`."""
    from trainables.training.pack import clock

    began = clock()
    task = runner.task
    probes = task.probes("test")
    outputs = [""] * len(probes)

    def answer_all() -> None:
        for indices in probe_batches(probes):
            answers = answer_batch(runner, [probes[index] for index in indices])
            for index, answer in zip(indices, answers, strict=True):
                outputs[index] = answer

    _, cut_off = runner.counting_cut_off(answer_all)
    record.test_seconds = clock() - began
    if saves:
        folder.save_answers(task, "test", outputs, task.score("test", outputs), cut_off)
        folder.save(record)
