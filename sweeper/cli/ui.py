"""`sweeper ui`: MLflow's pages for a run folder, on loopback."""

import os
import socket
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace
from typing import NoReturn

from sweeper.store import storage
from sweeper.store.folder import RunFolder
from sweeper.store.storage import Remote
from trainables.errors import InputError
from trainables.files import user_cache


def serve(folder: RunFolder, port: int | None) -> NoReturn:
    folder.manifest()
    if isinstance(folder.path, Remote):  # a copy of its own, which no run takes for its mirror
        folder = RunFolder(replace(folder.path, mirror=user_cache() / "ui" / folder.local.name))
    if not (store := storage.fetched(folder.path / "mlflow.db")).exists():
        raise InputError(f"{folder.path} has no mlflow.db. If its spec names an MLflow server, open that.")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port or 5000))
        except OSError as error:
            if port:
                raise InputError(f"--port {port}: {error.strerror}. Name another.") from None
            probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with closing(sqlite3.connect(store)) as database:
        (latest,) = database.execute("select max(experiment_id) from experiments").fetchone()
    print(
        f"The runs will be at http://127.0.0.1:{port}/#/experiments/{latest}/runs. Ctrl-C ends it.",
        flush=True,
    )
    # By default the server starts several workers and a job runner, which take 2.5 GB.
    options = "--host", "127.0.0.1", "--port", str(port), "--workers", "1", "--no-serve-artifacts"
    stores = (
        "--backend-store-uri",
        f"sqlite:///{store}",
        "--default-artifact-root",
        str(folder.local / "mlflow-artifacts"),
    )
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, [sys.executable, "-m", "mlflow", "server", *options, *stores], environment)
