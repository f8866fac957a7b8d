"""The function that Tune runs for each trial. Workers import this file, so it stays light."""

from ray import tune

from sweeper.runtime.cluster.placement import ON_THE_HEAD
from sweeper.runtime.job import run_job
from sweeper.runtime.request import Job


def resources_of(config: dict[str, Job]) -> tune.PlacementGroupFactory:
    placement = config["job"].setup.placement
    # Train's workers lie outside the trial's reservation, so the trial itself takes next to nothing.
    return tune.PlacementGroupFactory([placement.bundle if placement.workers == 1 else ON_THE_HEAD])


def run_trial(config: dict[str, Job]) -> None:
    """Run one worker in the Tune actor itself, which keeps its backbone loaded, and several on Ray Train."""
    job = config["job"]
    if job.setup.placement.workers == 1:
        return run_job(job, tune.report)
    from ray.tune.integration.ray_train import TuneReportCallback

    from sweeper.runtime.train_launch import fit

    fit(job, [TuneReportCallback()])
