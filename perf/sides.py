"""Runs a workload by the recipe or by Sweeper, and checks that both did the same."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

from perf.workloads import Work
from sweeper.runtime.privacy import silence_libraries
from sweeper.store.folder import RunFolder

HOME = Path("runs/bench").absolute()  # the models and data, which are made once
_RELATIVE, _ABSOLUTE = 1e-3, 2e-7  # what fp32's rounding may do to a loss


@dataclass
class Outcome:
    seconds: float  # from the first process's start to the last one's end
    model_seconds: float  # summed over the lanes, without starting processes or loading the model
    memory: int  # the peak of any process that trained
    losses: list[list[float]]  # by job
    answers: list[list[str]] = field(repr=False)
    passes: list[Any] = field(default_factory=list, repr=False)
    trial_seconds: float = 0  # the mean, without loading
    between_trials: float = 0  # the median wait of a warm worker for its next trial, as a share of that


def quiet() -> None:
    silence_libraries()
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RAY_ADDRESS="local", MLFLOW_TRACKING_URI="")


def python(*arguments: object, threads: int | None = None) -> None:
    limit = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | limit, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")


def by_recipe(spec: Path, lanes: int, with_vanilla: bool = True) -> Outcome:
    """So many jobs run at a time, each on one thread."""
    jobs = Work.read(spec).jobs
    with tempfile.TemporaryDirectory() as scratch:

        def run(job: int) -> list[dict[str, Any]]:
            stages = ["train", "answer"] if jobs[job][1] else ["answer"]
            folder = Path(scratch) / str(job)
            for stage in stages:
                python("perf.recipe", stage, spec, job, folder, threads=1)
            return [json.loads((folder / f"{stage}.json").read_bytes()) for stage in stages]

        began = time.monotonic()
        with ThreadPoolExecutor(lanes) as pool:  # the short job last, where it fills a gap
            done = list(pool.map(run, reversed(range(0 if with_vanilla else 1, len(jobs)))))[::-1]
        seconds = time.monotonic() - began
    return Outcome(
        seconds,
        sum(stage["seconds"] for job in done for stage in job),
        max((job[0]["memory"] for job in done if len(job) > 1), default=0),
        [job[0].get("losses", []) for job in done],
        [job[-1]["answers"] for job in done],
        [stage["passes"] for job in done for stage in job],
    )


def by_sweeper(spec: Path, lanes: int) -> Outcome:
    """`sweeper run` into a new folder, so that it builds every cache."""
    from sweeper.planning.cases import make_cases

    work = Work.read(spec)
    with tempfile.TemporaryDirectory() as scratch:
        folder, began = RunFolder(Path(scratch) / "run"), time.monotonic()
        resources = "resources={cpus_per_worker: 1, gpus_per_worker: 0}"
        python("sweeper", "run", spec, "--out", folder.path, "--set", resources)
        seconds = time.monotonic() - began
        cases = make_cases(work.spec, folder, {m.label: False for m in work.spec.models}, lambda _: None)
        units = [cases[0].base() or cases[0].vanilla(0)]
        units += [case.vanilla(0) for case in cases if case.base()]
        units += [cases[0].trial(method, 0) for _, method in work.jobs if method]
        records = [unit.folder.record() for unit in units]
        trials = sorted(filter(None, records), key=lambda record: record.started)
        working = [trial.seconds - trial.loading_seconds for trial in trials]
        ends = sorted(trial.started + trial.seconds + trial.test_seconds for trial in trials)
        waits = [
            trial.started + trial.loading_seconds - end
            for trial, end in zip(trials[lanes:], ends, strict=False)
        ]
        return Outcome(
            seconds,
            sum(working) + sum(trial.test_seconds for trial in trials) + folder.manifest()["probe_seconds"],
            max((r.peak_memory or 0 for r in records if r), default=0),
            [[point["loss"] for point in record.curves] if record else [] for record in records],
            [(unit.outputs("validation") or []) + (unit.outputs("test") or []) for unit in units],
            trial_seconds=fmean(working or [0]),
            between_trials=median(waits) / fmean(working) if waits else 0,
        )


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_RELATIVE, abs_tol=_ABSOLUTE)


def on_same_products(spec: Path, recipe: Outcome, ours: Outcome) -> Outcome:
    """Return the recipe's outcome, with each trial whose losses differ from ours trained again on oneDNN.

    Adam magnifies the rounding of a gradient near 0. So DRUF's losses can differ between two libraries for
    matrix products by more than the tolerance, even with the recipe on both sides.
    """
    losses = list(recipe.losses)
    for job, own in enumerate(ours.losses):
        if not all(map(_is_close, losses[job], own)):
            with tempfile.TemporaryDirectory() as folder:
                python("perf.recipe", "train", spec, job, folder, "onednn", threads=1)
                losses[job] = json.loads((Path(folder) / "train.json").read_bytes())["losses"]
    return replace(recipe, losses=losses)


def agreement(recipe: Outcome, ours: Outcome) -> tuple[bool, str]:
    """Whether every step's loss and every answer is the same, and a sentence on it."""
    losses, answers = (
        [pair for jobs in zip(a, b, strict=True) for pair in zip(*jobs, strict=True)]  # type: ignore[call-overload]
        for a, b in ((recipe.losses, ours.losses), (recipe.answers, ours.answers))
    )
    close = sum(_is_close(a, b) for a, b in losses)
    same, widest = sum(a == b for a, b in answers), max((abs(a - b) for a, b in losses), default=0)
    text = f"{close} of {len(losses)} losses (widest gap {widest:.0e}) and {same} of {len(answers)} answers agree"
    return (close, same) == (len(losses), len(answers)), text
