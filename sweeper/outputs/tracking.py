"""MLflow as a view of the run folder: a parent run for the sweep, and a child run for each trial and reference.

Only the driver writes, and only settings and scores: answers and forget sets stay in the folder.
"""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sweeper.outputs.results import flags, scores
from sweeper.planning.units import Unit
from sweeper.spec.schema import Spec
from sweeper.store.folder import RunFolder
from trainables.keys import key_of

_STATUS = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "pruned": "KILLED",
    "diverged": "FAILED",
    "failed": "FAILED",
}
_RETRY_AFTER_S = 60
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # its pages then open on runs, not on traces


def _flat(value: Any, prefix: str = "") -> dict[str, str]:
    if not isinstance(value, Mapping):
        return {prefix: str(value)[:5000]}
    return {
        k: v for name, item in value.items() for k, v in _flat(item, f"{prefix}.{name}".lstrip(".")).items()
    }


def _legal(name: str) -> str:
    return re.sub(r"[^\w.\- /]", "_", name)  # one illegal key would reject its whole batch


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
    """A fault of MLflow's never stops a sweep. What was missed is logged once it is back, or by the next run."""

    def __init__(self, spec: Spec, folder: RunFolder, warn: Callable[[str], None]) -> None:
        self._spec, self._folder, self._warn = spec, folder, warn
        self._uri = tracking_server(spec)
        self._missed: dict[Unit, None] = {}
        self._client: Any = None
        self._experiment = self._parent = ""
        self._runs: dict[str, Any] = {}  # by row
        self._down_since: float | None = None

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
        self, units: Sequence[Unit], marks: Sequence[Mapping[str, Any]], files: Sequence[Path]
    ) -> None:
        with self._guarded():
            self._connect()
            for unit, own in zip(units, marks, strict=True):
                self._follow(unit, {name: str(bool(value)).lower() for name, value in own.items()})
            current = {self._row(unit) for unit in units}
            for row, run in self._runs.items():  # of settings that the spec no longer has
                for name in marks[0] if row not in current else ():
                    if run.data.tags.get(name) == "true":
                        self._client.set_tag(run.info.run_id, name, "false")
            for file in files:
                if file.is_dir():
                    self._client.log_artifacts(self._parent, str(file), file.name)
                elif file.exists():
                    self._client.log_artifact(self._parent, str(file))
            chosen = [unit.id for unit, own in zip(units, marks, strict=True) if own["chosen"]]
            self._log(self._client, self._parent, tags={"chosen_trials": " ".join(chosen)[:5000] or "none"})

    def close(self, status: str, interrupted: Sequence[Unit] = ()) -> None:
        """End the parent run, and any child that is still open. `interrupted` units may not have one yet."""
        if self._parent:
            with self._guarded():
                if status == "KILLED":
                    self._client = None  # Ctrl-C may have come amid a write, so the runs are read again
                self._connect()
                for unit in dict.fromkeys([*self._missed, *interrupted]):
                    self._follow(unit)
                for run in self._children():
                    if run.info.status == "RUNNING":
                        self._client.set_terminated(run.info.run_id, "KILLED")
                self._client.set_terminated(self._parent, status)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
            self._down_since = None
        except Exception as error:
            if self._down_since is None:
                # The message may quote the address with its password, so only the type is shown.
                self._warn(
                    f"MLflow cannot be written ({type(error).__name__}). The run folder keeps every result, "
                    "and the same command brings MLflow up to date once it works again."
                )
            # A write may have arrived without its answer, so the runs are read again.
            self._down_since, self._client = time.time(), None

    def _connect(self) -> None:
        if self._client is not None:
            return
        path = self._folder.local
        client = mlflow_client(self._uri or f"sqlite:///{path / 'mlflow.db'}")
        name = self._spec.mlflow.experiment or self._spec.name
        found = client.get_experiment_by_name(name)
        artifacts = None if self._uri else (path / "mlflow-artifacts").as_uri()
        self._experiment = found.experiment_id if found else client.create_experiment(name, artifacts, _KIND)
        sweep = self._folder.manifest()["id"]
        parents = client.search_runs([self._experiment], f"tags.sweep = '{sweep}'")
        parent = (
            parents[0]
            if parents
            else client.create_run(self._experiment, tags={"sweep": sweep}, run_name=name)
        )
        self._parent = parent.info.run_id
        client.update_run(self._parent, status="RUNNING")
        # The spec may change between runs, and a parameter cannot, so the parent holds it as tags.
        self._log(client, self._parent, tags=_flat(self._spec.resolved(), "spec"))
        self._client = client
        self._runs = {run.data.tags.get("row"): run for run in self._children()}

    def _children(self) -> list[Any]:
        runs, page = [], None
        while True:
            query = f"tags.`mlflow.parentRunId` = '{self._parent}'"
            found = self._client.search_runs([self._experiment], query, page_token=page)
            runs += found
            if not (page := found.token):
                return runs

    @staticmethod
    def _row(unit: Unit) -> str:
        return key_of(unit.id, unit.case.data, unit.case.model, unit.case.task.scope)

    def _follow(self, unit: Unit, marks: Mapping[str, str] | None = None) -> None:
        record, row = unit.folder.record(), self._row(unit)
        if record is None and unit.method is not None:
            return
        attempt, status = (str(record.started), record.status) if record else ("", "finished")
        run = self._runs.get(row)
        if run is not None and (run.data.tags.get("attempt") != attempt or not run.data.params):
            self._client.delete_run(run.info.run_id)  # of an attempt that was thrown away, or only half made
            run = None
        if run is None:
            run = self._runs[row] = self._create(unit, row, attempt)
        logged = float(run.data.tags.get("logged_step", -1))
        curves = [point for point in (record.curves if record else []) if point["step"] > logged]
        metrics = [
            (name, v, int(point["step"])) for point in curves for name, v in point.items() if name != "step"
        ]
        tags = {"status": status, **(marks or {})} | (
            {"logged_step": str(curves[-1]["step"])} if curves else {}
        )
        if status != "running":
            tags |= {"flags": text} if (text := flags(unit)) else {}
            final = {name: value for name, value in scores(unit).items() if value is not None}
            latest = run.data.metrics | {name: value for name, value, _ in metrics}
            metrics += [
                (n, v, record.done if record else 0) for n, v in final.items() if latest.get(_legal(n)) != v
            ]
        tags = {name: value for name, value in tags.items() if run.data.tags.get(name) != value}
        stale = run.info.status != _STATUS[status]
        if metrics or tags or stale:
            self._log(self._client, run.info.run_id, metrics=metrics, tags=tags)
            if stale and status == "running":  # it has resumed
                self._client.update_run(run.info.run_id, status="RUNNING")
            elif stale:
                self._client.set_terminated(run.info.run_id, _STATUS[status])
            self._runs[row] = self._client.get_run(run.info.run_id)

    def _create(self, unit: Unit, row: str, attempt: str) -> Any:
        case = unit.case
        tags = {
            "mlflow.parentRunId": self._parent,
            "row": row,
            "attempt": attempt,
            "trial": unit.id,
            "setting": unit.setting,
        }
        run = self._client.create_run(self._experiment, tags=tags, run_name=f"{unit.name}-{unit.id[:6]}")
        where = {"data": case.data, "model": case.model, "method": unit.name, "scope": case.task.scope}
        params = (unit.method.resolved() if unit.method else {}) | where | {"seed": unit.seed}
        self._log(
            self._client, run.info.run_id, params={k: str(v) for k, v in params.items() if v is not None}
        )
        return self._client.get_run(run.info.run_id)

    @staticmethod
    def _log(
        client: Any,
        run_id: str,
        metrics: Sequence[tuple[str, float, int]] = (),
        params: Mapping[str, str] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        now = int(time.time() * 1000)
        client.log_batch(
            run_id,
            metrics=[Metric(_legal(name), value, now, step) for name, value, step in metrics],
            params=[Param(_legal(name), value) for name, value in (params or {}).items()],
            tags=[RunTag(_legal(name), value) for name, value in (tags or {}).items()],
        )
