"""Runs a job on its workers, again with smaller batches where it must, and records how it ended."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from sweeper.runtime.failures import JobError, to_job_error
from sweeper.runtime.request import Job
from sweeper.runtime.training import Report, starting_point, train
from sweeper.runtime.worker import unload_model, warm_up
from sweeper.store.checkpoints import Checkpoints
from trainables.plugins import import_plugins


def run_job(job: Job, report: Report) -> None:
    """Train in this process, and record the outcome, good or bad, in the job's folder."""
    run_with_retries(job, lambda job: attempt(job, report, Checkpoints(job.folder)), unload_model)


def run_with_retries(job: Job, run: Callable[[Job], None], clean_up: Callable[[], None]) -> None:
    """Run the job, again with halved batches each time that they are too large, and record a failure."""
    pending: Job | None = job
    while pending:
        try:
            run(pending)
            break
        except JobError as error:
            pending = pending.with_halved_batch(error.rows) if error.rows else None
            if pending is None:
                job.mark_failed(error.reason, error.details)
        clean_up()  # outside the handler, since the error's traceback holds the model
    record = job.folder.record()
    if record and record.status != "failed":
        job.folder.drop_checkpoint()


def attempt(job: Job, report: Report, checkpoints: Checkpoints) -> None:
    """Run one worker's part of the job, from its checkpoint if it has one. A failure raises `JobError`."""
    warm_up()
    from trainables.distributed.ranks import Ranks
    from trainables.training.accumulator import DivergedError

    # A node that lacks the shared mount would otherwise make a second run folder.
    job.setup.folder.manifest()
    ranks = Ranks.current()
    earlier = job.folder.record()
    record = None
    try:
        if ranks.gather(earlier is not None and earlier.status != "running")[0]:
            return  # Ray has restarted a job that had ended
        import_plugins(job.setup.source.plugins)  # a checkpoint may hold their subclasses of Picture
        record, state = starting_point(job, checkpoints)
        record = ranks.gather(record)[0]
        if ranks.rank == 0:
            job.folder.save(record)
        try:
            train(job, ranks, record, state, report, checkpoints)
        except DivergedError as error:
            record.status = "diverged"
            record.reason = str(error)
        if ranks.rank == 0:
            job.folder.save(record)
    except Exception as error:
        if ranks.rank == 0 and record and record.status == "running":
            with suppress(OSError):
                job.folder.save(record)  # it says how far the job came
        # Ray logs a chained error, which may quote the data.
        raise to_job_error(error, job.setup.folder.local) from None
