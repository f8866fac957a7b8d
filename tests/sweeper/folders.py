"""Prepares the folders of a sweep, and reads what it has left in them and in MLflow."""

import io
import json

import pandas as pd

from sweeper.store.folder import RunFolder

# The demo's training cards, and so its Vanilla, with a seventh of its held-out cards to answer.
FEW_HELD_OUT = "benchmark.split={train: 60, validation: 20, test: 20}"
FEW_PROBES = "benchmark.probes={validation: 20, test: 20}"
ONE_ATTACK = "exposure={rates: 1e-3, steps: 4, knows: forgotten, trains: language, weights: []}"


def add_hiding_modules(folder):
    """Write modules into a working folder that would end the sweep if they hid the installed ones."""
    for name in ("analysis", "trainables", "torch"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('the working folder hid {name}')")


def results(folder):
    """Return the results table of a run folder, which may be a path or a `RunFolder`."""
    path = folder.path if isinstance(folder, RunFolder) else folder
    return pd.read_parquet(io.BytesIO((path / "results.parquet").read_bytes()))


def started(folder):
    """Return when each training began, by its id. A training that is repeated gets a new time."""
    records = folder.glob("*/*/record.json")
    return {path.parent.name: json.loads(path.read_text())["started"] for path in records}


def runs_on(uri, experiment="small"):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def demo_runs(folder):
    """Return the MLflow runs in a folder of `demo` by their trial, and the sweep's own run as "parent"."""
    runs = runs_on(f"sqlite:///{folder}/mlflow.db", "demo")
    by_trial = {run.data.tags.get("trial", "parent"): run for run in runs}
    assert len(by_trial) == len(runs)
    return by_trial
