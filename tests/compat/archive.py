"""Unpacks a release's run folders, which also serve other tests as finished sweeps that need no Ray."""

import hashlib
import sqlite3
import tarfile
from contextlib import closing

from tests.compat.write_runs import HOME


def unpack(release_folder, home, name="runs.tar.xz"):
    """Unpack the archive into `home`, with the recorded absolute paths pointing into it."""
    with tarfile.open(release_folder / name) as archive:
        archive.extractall(home, filter="data")
    for path in [*home.glob("runs/*/*.json"), *home.glob("runs/*/erase.yaml")]:
        path.write_text(path.read_text().replace(str(HOME), str(home)))
        checksum = path.with_name(f".{path.name}.sha256")
        if checksum.exists():
            checksum.write_text(hashlib.sha256(path.read_bytes()).hexdigest())
    for path in home.glob("runs/*/mlflow.db"):
        with closing(sqlite3.connect(path)) as store, store:
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                store.execute(
                    f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (str(HOME), str(home))
                )
    return home
