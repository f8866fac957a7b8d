"""Unpacks a release's run folders, which also serve other tests as finished sweeps that need no Ray."""

import hashlib
import sqlite3
import tarfile
from contextlib import closing

import pandas as pd

from tests.compat.write_runs import HOME


def renew_checksum(path):
    checksum = path.with_name(f".{path.name}.sha256")
    if checksum.exists():
        checksum.write_text(hashlib.sha256(path.read_bytes()).hexdigest())


def unpack(release_folder, home, name="runs.tar.xz"):
    """Unpack the archive into `home`, with the recorded absolute paths pointing into it."""
    with tarfile.open(release_folder / name) as archive:
        archive.extractall(home, filter="data")
    for path in [*home.glob("runs/*/*.json"), *home.glob("runs/*/erase.yaml")]:
        path.write_text(path.read_text().replace(str(HOME), str(home)))
        renew_checksum(path)
    for path in [*home.glob("runs/erased/results.parquet"), *home.glob("runs/erased/people.parquet")]:
        table = pd.read_parquet(path)  # a user's model goes by its path
        table.assign(model=table["model"].str.replace(str(HOME), str(home))).to_parquet(path)
        renew_checksum(path)
    for path in home.glob("runs/*/mlflow.db"):
        with closing(sqlite3.connect(path)) as store, store:
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                store.execute(
                    f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (str(HOME), str(home))
                )
    return home
