"""A Tune trial, in either of its two placements. Workers import this file, so it stays light."""

from pathlib import Path
from typing import Any

from ray import tune

from sweeper.runtime.cluster.placement import ON_THE_HEAD
from sweeper.runtime.job import Job, run_job


def resources_of(config: dict[str, Any]) -> dict[str, float]:
    placement = config["job"].setup.placement
    # Train's workers lie outside the trial's reservation, so the trial itself takes next to nothing.
    return placement.bundle if placement.workers == 1 else ON_THE_HEAD


def run_trial(config: dict[str, Any], scratch: Path, one_machine: bool, retries: int) -> None:
    job: Job = config["job"]
    if job.setup.placement.workers == 1:
        return run_job(
            job, tune.report
        )  # in the Tune actor itself, which keeps its backbone for the next trial
    from ray.tune.integration.ray_train import TuneReportCallback

    from sweeper.runtime.train_launch import fit

    fit(job, scratch, one_machine, retries, [TuneReportCallback()])
