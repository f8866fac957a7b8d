"""A run folder's own MLflow database, which has to follow the folder and may be damaged.

MLflow keeps absolute addresses of artifacts and has no call that changes them, so this speaks SQL.
"""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

from trainables.errors import damaged

DATABASE = "mlflow.db"
ARTIFACTS = "mlflow-artifacts"
_ADDRESSES = (("experiments", "artifact_location"), ("runs", "artifact_uri"))
_ARTIFACT_ROOT = re.compile(rf"file://.*/{ARTIFACTS}(?=/|$)")
# SQLITE_ERROR is a missing table or column. A database that is locked or read-only is not damaged.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def is_whole(database: Path) -> bool:
    try:
        with closing(sqlite3.connect(database)) as store:
            for table, column in _ADDRESSES:
                store.execute(f"SELECT {column} FROM {table} LIMIT 1")
            return bool(store.execute("PRAGMA quick_check(1)").fetchone() == ("ok",))
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF not in _DAMAGE:
            raise
        return False


def require_whole(database: Path, folder: object) -> None:
    if not is_whole(database):
        raise damaged(folder, DATABASE)


def point_at(database: Path, folder: Path) -> None:
    """Make the database look for its artifacts in this run folder, wherever it was written."""
    root = (folder / ARTIFACTS).as_uri()
    with closing(sqlite3.connect(database)) as store, store:
        for table, column in _ADDRESSES:
            for row, address in store.execute(f"SELECT rowid, {column} FROM {table}").fetchall():
                former = _ARTIFACT_ROOT.match(address or "")
                if former and former[0] != root:
                    moved = root + address[former.end() :]
                    store.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (moved, row))


def latest_experiment(database: Path) -> int:
    query = "SELECT max(experiment_id) FROM experiments WHERE lifecycle_stage = 'active'"
    with closing(sqlite3.connect(database)) as store:
        return int(store.execute(query).fetchone()[0] or 0)
