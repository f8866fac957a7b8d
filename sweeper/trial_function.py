"""The two placements of a Tune trial. Workers import this file, so it stays light."""

from pathlib import Path
from typing import Any

from ray import tune

from sweeper.job import run_job


def run_in_actor(config: dict[str, Any]) -> None:
    """One worker: the Tune actor itself, which keeps its backbone for the next trial."""
    run_job(config["job"], tune.report)


def run_on_train(config: dict[str, Any], scratch: Path, one_machine: bool) -> None:
    from ray.tune.integration.ray_train import TuneReportCallback

    from sweeper.train_launch import fit

    fit(config["job"], scratch, one_machine, [TuneReportCallback()])
