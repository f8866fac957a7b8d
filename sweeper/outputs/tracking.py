"""MLflow as a view of the run folder: a parent run for the sweep, and a child run for each trial and reference.

Only the driver writes, and only settings and scores: answers and forget sets stay in the folder.
"""

import logging
import os
import re
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.columns import MARKS
from sweeper.outputs import front_series, mlflow_store
from sweeper.outputs.display import value_text
from sweeper.outputs.results import Columns, Point, curve_points, flags, scores
from sweeper.planning.units import Unit
from sweeper.spec.schema import Spec
from sweeper.store.folder import RunFolder
from trainables.disk import full_disk
from trainables.files import atomic_write
from trainables.keys import key_of

_NEAREST_STATUS = {"pruned": "KILLED", "diverged": "FAILED"}  # MLflow has the others, in capitals
_RETRY_AFTER_S = 60
_MAX_RUN_NAME = 250
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # its pages then open on runs, not on traces


class _DeletedExperimentError(Exception):
    """Its message is for the user, and holds no server's address."""


def _flatten(value: Any, prefix: str) -> dict[str, str]:
    if not isinstance(value, Mapping):
        return {prefix: str(value)[:5000]}
    return {key: text for name in value for key, text in _flatten(value[name], f"{prefix}.{name}").items()}


def _legal(name: str) -> str:
    return re.sub(r"[^\w.\- /]", "_", name)  # one illegal key would reject the entire batch


def _row_key(unit: Unit) -> str:
    return key_of(unit.id, unit.case.data, unit.case.model, unit.case.task.scope)


def _run_name(unit: Unit, spec: Spec) -> str:
    """Name a run by what sets it apart in the sweep, as in `druf gamma=3 probe_size=100`."""
    words = [unit.name]
    if unit.method and unit.is_trial:
        params = unit.params
        words += [f"{name}={value_text(params[name])}" for name in spec.varied.get(unit.name, ())]
    if len(spec.seeds) > 1 and unit.seed is not None:
        words.append(f"seed={unit.seed}")
    places = [
        (unit.case.data, spec.benchmark.data),
        (unit.case.model, spec.models),
        (unit.case.task.scope, spec.benchmark.scope_names()),
    ]
    words += [f"· {place}" for place, options in places if len(options) > 1]
    return " ".join(words)[:_MAX_RUN_NAME]


def mlflow_client(uri: str) -> Any:
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # the default waits for minutes
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    return MlflowClient(uri)


def tracking_server(spec: Spec) -> str | None:
    return spec.mlflow.uri or os.environ.get("MLFLOW_TRACKING_URI") or None


class Tracker:
    """An MLflow error never stops a sweep. What was missed is logged once it is back, or by the next run."""

    def __init__(self, spec: Spec, folder: RunFolder, warn: Callable[[str], None]) -> None:
        self._spec, self._folder, self._warn = spec, folder, warn
        self._uri = tracking_server(spec)
        # Two sweeps of one spec differ in their folders, and a chart's legend has to tell them apart.
        name = spec.name if folder.path.name == spec.name else f"{spec.name} ({folder.path.name})"
        self._name = name.encode(errors="replace").decode()[:_MAX_RUN_NAME]
        self._missed: dict[Unit, None] = {}
        self._client: Any = None
        self._experiment = self._parent = ""
        self._runs: dict[str, Any] = {}  # by `_row_key`
        self._down_since: float | None = None
        self._told_of_deletion = False

    def open(self) -> None:
        with self._guarded():
            self._connect()

    def follow(self, unit: Unit) -> None:
        """Bring a unit's run up to date with its files."""
        self._missed[unit] = None
        if self._down_since is None or time.time() > self._down_since + _RETRY_AFTER_S:
            with self._guarded():
                self._connect()
                for missed in list(self._missed):
                    self._follow(missed)
                    del self._missed[missed]

    def publish(
        self,
        units: Sequence[Unit],
        results: pd.DataFrame,
        files: Sequence[Path],
        found: Mapping[Unit, Columns] = {},
    ) -> None:
        """Log each unit's final scores and marks, and the sweep's fronts and result files."""
        with self._guarded():
            self._connect()
            for unit, marks in zip(units, results[MARKS].to_dict("records"), strict=True):
                tags = {name: str(value).lower() for name, value in marks.items()}
                self._follow(unit, tags, found.get(unit, {}))
            current = {_row_key(unit) for unit in units}
            for row in self._runs.keys() - current:  # of settings that the spec no longer has
                for name in MARKS:
                    if self._runs[row].data.tags.get(name) == "true":
                        self._client.set_tag(self._runs[row].info.run_id, name, "false")
            self._log_fronts(front_series.front_points(results))
            for file in files:
                if file.is_dir():
                    self._client.log_artifacts(self._parent, str(file), file.name)
                elif file.exists():
                    self._client.log_artifact(self._parent, str(file))
            chosen = results.loc[results["chosen"], "trial"]
            self._log(self._parent, tags={"chosen_trials": " ".join(chosen)[:5000] or "none"})

    def close(self, status: str, interrupted: Sequence[Unit] = ()) -> None:
        """End the parent run, and any child that is still open. `interrupted` units may not have one yet."""
        if self._parent:
            with self._guarded():
                if status == "KILLED":
                    self._client = None  # Ctrl-C may have come amid a write, so the runs are read again
                self._connect()
                for unit in dict.fromkeys([*self._missed, *interrupted]):
                    self._follow(unit)
                for run in self._children(self._parent):
                    if run.info.status == "RUNNING":
                        self._client.set_terminated(run.info.run_id, "KILLED")
                self._client.set_terminated(self._parent, status)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
            self._down_since = None
            self._told_of_deletion = False
        except Exception as error:
            if not self._uri and (full := full_disk(error, self._folder.local)):
                self._client = None
                raise full from None
            if isinstance(error, _DeletedExperimentError):
                # Deleted amid a sweep, it first shows as a write that fails, and only then by its cause.
                if not self._told_of_deletion:
                    self._warn(str(error))
                self._told_of_deletion = True
            elif self._down_since is None:
                # The message may quote the address with its password, so only the type is shown.
                self._warn(
                    f"MLflow cannot be written ({type(error).__name__}). The run folder keeps every result, "
                    "and the same command brings MLflow up to date once it works again."
                )
            # A write may have arrived without its answer, so the runs are read again.
            self._client = None
            self._down_since = time.time()

    def _connect(self) -> None:
        if self._client is not None:
            return
        path = self._folder.local
        client = self._client = mlflow_client(self._uri or self._own_store())
        name = self._spec.mlflow.experiment or self._spec.name
        found = client.get_experiment_by_name(name)
        if found and found.lifecycle_stage == "deleted":  # it keeps its name, and takes no run
            raise _DeletedExperimentError(self._deletion_notice(name, found.experiment_id))
        artifacts = None if self._uri else (path / mlflow_store.ARTIFACTS).as_uri()
        self._experiment = found.experiment_id if found else client.create_experiment(name, artifacts, _KIND)
        sweep = self._folder.manifest()["id"]
        parents = client.search_runs([self._experiment], f"tags.sweep = '{sweep}'")
        parents = parents or [client.create_run(self._experiment, tags={"sweep": sweep}, run_name=self._name)]
        self._parent = parents[0].info.run_id
        for other in parents[1:]:  # `_log_fronts` was interrupted
            self._take_over(other.info.run_id)
        client.update_run(self._parent, status="RUNNING")
        # The spec may change between runs, and a parameter cannot, so the parent holds it as tags.
        self._log(self._parent, tags=_flatten(self._spec.resolved(), "spec"))
        self._runs = {run.data.tags.get("row"): run for run in self._children(self._parent)}

    def _deletion_notice(self, name: str, experiment: str) -> str:
        # A server's address may hold a password.
        store = "YOUR_SERVER" if self._uri else f"sqlite:///{self._folder.local / mlflow_store.DATABASE}"
        restore = f"MLFLOW_TRACKING_URI={shlex.quote(store)} mlflow experiments restore -x {experiment}"
        way_out = "Give the spec another mlflow.experiment"
        if self._uri or isinstance(self._folder.path, Path):  # an object store's database is only a copy here
            way_out += f", or restore this one with `{restore}`"
        return (
            f"The MLflow experiment '{name}' has been deleted, so nothing is logged to it. {way_out}. "
            "The run folder keeps every result, and the same command then brings MLflow up to date."
        )

    def _own_store(self) -> str:
        """Return the address of the folder's database, once that is fit to be written where it now lies."""
        database = self._folder.local / mlflow_store.DATABASE
        if database.exists() and mlflow_store.is_whole(database):
            mlflow_store.point_at(database, self._folder.local)
        elif database.exists():
            kept = database.replace(database.with_suffix(".damaged.db"))  # it may hold the user's notes
            self._warn(f"{database.name} is damaged, so it is made anew. The old one is kept as {kept.name}.")
        if not database.exists():
            # MLflow makes its tables in many steps, and cannot go on from one that a full disk has cut short.
            with atomic_write(database) as new:
                mlflow_client(f"sqlite:///{new}").search_experiments()
        return f"sqlite:///{database}"

    def _log_fronts(self, points: Sequence[Point]) -> None:
        """Make the parent run's fronts exactly these points."""
        wanted = {(_legal(name), step, value) for name, step, value in points}
        parent = self._client.get_run(self._parent)
        logged = {
            (name, metric.step, metric.value)
            for name in parent.data.metrics
            if name.startswith(front_series.PREFIX)
            for metric in self._client.get_metric_history(self._parent, name)
        }
        if logged - wanted:
            # MLflow can neither change nor delete a point, and draws them all. So a new run takes this one's place.
            successor = self._client.create_run(self._experiment, parent.info.start_time, parent.data.tags)
            self._parent = successor.info.run_id
            self._take_over(parent.info.run_id)
            logged = set()
        self._log(self._parent, {}, sorted(wanted - logged))

    def _take_over(self, former_parent: str) -> None:
        for child in self._children(former_parent):
            self._client.set_tag(child.info.run_id, "mlflow.parentRunId", self._parent)
        self._client.set_terminated(former_parent)
        self._client.delete_run(former_parent)

    def _children(self, parent: str) -> list[Any]:
        query = f"tags.`mlflow.parentRunId` = '{parent}'"
        page = self._client.search_runs([self._experiment], query)
        runs = list(page)
        while page.token:
            page = self._client.search_runs([self._experiment], query, page_token=page.token)
            runs += page
        return runs

    def _follow(self, unit: Unit, marks: Mapping[str, str] = {}, found: Mapping[str, Any] = {}) -> None:
        """Log whatever the unit's files hold and its run lacks."""
        record = unit.folder.record()
        if record is None and unit.method is not None:
            return
        status = record.status if record else "finished"
        run = self._run_of(unit, attempt=str(record.started) if record else "")
        logged_step = float(run.data.tags.get("logged_step", -1))
        metrics = [(name, step, value) for name, step, value in curve_points(record) if step > logged_step]
        # The name follows the spec, which may come to sweep another parameter.
        tags = {"status": status, "mlflow.runName": _run_name(unit, self._spec), **marks}
        if record and record.curves and record.curves[-1]["step"] > logged_step:
            tags["logged_step"] = str(record.curves[-1]["step"])
        if status != "running":
            if record and record.pack > 1:
                tags["pack"] = str(record.pack)
            flagged = flags(unit, found)
            if flagged:
                tags["flags"] = flagged
            latest = run.data.metrics | {name: value for name, _, value in metrics}
            for name, score in scores(unit, found).items():
                if score is not None and latest.get(_legal(name)) != score:
                    metrics.append((name, record.done if record else 0, score))
        tags = {name: value for name, value in tags.items() if run.data.tags.get(name) != value}
        run_status = _NEAREST_STATUS.get(status, status.upper())
        stale = run.info.status != run_status
        if metrics or tags or stale:
            self._log(run.info.run_id, tags, metrics)
            if stale and status == "running":  # it has resumed
                self._client.update_run(run.info.run_id, status=run_status)
            elif stale:
                self._client.set_terminated(run.info.run_id, run_status)
            self._runs[_row_key(unit)] = self._client.get_run(run.info.run_id)

    def _run_of(self, unit: Unit, attempt: str) -> Any:
        """Return the run of this attempt at the unit, creating it if need be."""
        row = _row_key(unit)
        run = self._runs.get(row)
        if run is not None:
            if run.data.tags.get("attempt") == attempt and run.data.params:
                return run
            self._client.delete_run(run.info.run_id)  # of an attempt that was thrown away, or only half made
        tags = {"mlflow.parentRunId": self._parent, "row": row, "attempt": attempt}
        tags |= {"trial": unit.id, "setting": unit.setting}
        run = self._client.create_run(self._experiment, tags=tags, run_name=_run_name(unit, self._spec))
        params = unit.params
        params |= {"data": unit.case.data, "model": unit.case.model, "scope": unit.case.task.scope}
        self._log(run.info.run_id, tags={}, params=params | {"method": unit.name, "seed": unit.seed})
        self._runs[row] = self._client.get_run(run.info.run_id)
        return self._runs[row]

    def _log(
        self, run: str, tags: dict[str, str], metrics: Sequence[Point] = (), params: Mapping[str, Any] = {}
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        now = int(time.time() * 1000)
        self._client.log_batch(
            run,
            metrics=[Metric(_legal(name), value, now, step) for name, step, value in metrics],
            params=[Param(_legal(name), str(value)) for name, value in params.items() if value is not None],
            tags=[RunTag(_legal(name), value) for name, value in tags.items()],
        )
