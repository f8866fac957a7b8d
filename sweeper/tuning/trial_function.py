"""The function that Tune runs for each trial. Workers import this file, so it stays light."""

from typing import Any

from ray import tune

from sweeper.runtime.cluster.placement import ON_THE_HEAD
from sweeper.runtime.job import run_job
from sweeper.runtime.pack_worker import follow
from trainables.disk import DiskFullError, writing_to

# A trial in a pack only follows its job. It reserves its process's memory, since a head could not hold all of them.
_FOLLOWER = {"memory": 300 * 2**20}


def resources_of(config: dict[str, Any]) -> tune.PlacementGroupFactory:
    if config["seat"]:
        return tune.PlacementGroupFactory([_FOLLOWER])
    placement = config["job"].setup.placement
    # Train's workers lie outside the trial's reservation, so the trial itself takes next to nothing.
    return tune.PlacementGroupFactory([placement.bundle if placement.workers == 1 else ON_THE_HEAD])


def run_trial(config: dict[str, Any]) -> None:
    try:
        with writing_to(config["job"].setup.folder.local):
            _run(config)
    except DiskFullError as error:  # Tune would try again, and write the error to that very disk
        tune.report({"full_disk": error.filename})


def _run(config: dict[str, Any]) -> None:
    """Run one worker in a pack or in the Tune actor, which both keep the backbone loaded, and several on Ray Train."""
    job = config["job"]
    if config["seat"]:
        return follow(config["seat"], job, tune.report)
    if job.setup.placement.workers == 1:
        return run_job(job, tune.report)
    from ray.tune.integration.ray_train import TuneReportCallback

    from sweeper.runtime.train_launch import fit

    fit(job, [TuneReportCallback()])
