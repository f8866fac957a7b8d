"""The Python interface, for notebooks and scripts. Importing this loads no heavy library."""

from __future__ import annotations

import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeper.runtime.import_path import runs_from_working_folder, working_folder_last
from trainables.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

# `python -m sweeper`, but with the working folder last on the import path from the very start.
_START = "import sys; sys.path.append(''); from sweeper.__main__ import main; main()"


@working_folder_last()
def run(
    spec: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    profile: str | None = None,
) -> pd.DataFrame:
    """Run a sweep as `sweeper run` does, and return its results. Failed trials are rows, not errors.

    `spec` is a file, a shipped spec's name, or a dictionary, whose paths start at the working folder.
    `overrides` maps dotted keys to values. Bad input raises InputError.
    """
    from sweeper.spec.loading import load_spec

    if isinstance(spec, Mapping):
        with tempfile.NamedTemporaryFile(prefix=".spec-", suffix=".yaml", dir=".") as file:
            file.write(_yaml({"name": "sweep", **spec}).encode())
            file.flush()
            return run(file.name, out, overrides, profile)
    changes = [f"{key}={_yaml(value)}" for key, value in (overrides or {}).items()]
    out = out or load_spec(spec, changes, profile).default_folder
    options = [f"--set={change}" for change in changes]
    if profile:
        options.append(f"--profile={profile}")
    _run_command("run", f"--out={out}", *options, "--", str(spec))
    return load_results(out)


def _yaml(value: Any) -> str:
    def plain(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else str(other)  # numpy's types have `tolist`

    return json.dumps(value, ensure_ascii=False, default=plain)


def _run_command(*arguments: str) -> None:
    """Use a new process, since Ray reads its privacy switches on import and a notebook may have imported it."""
    start = ["-m", "sweeper"] if runs_from_working_folder() else ["-P", "-c", _START]
    command = [sys.executable, *start, *arguments]
    with tempfile.TemporaryFile() as errors:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, encoding="utf-8") as process:
            try:
                for line in process.stdout or ():
                    print(line, end="", flush=True)
            except KeyboardInterrupt:
                process.terminate()
                process.communicate()
                raise
        errors.seek(0)
        message = errors.read().decode(errors="replace").strip().removeprefix("Error: ")
    if process.returncode == 2:
        raise InputError(message)
    if process.returncode not in (0, 1) or (process.returncode and message):
        raise RuntimeError(f"The sweep ended with exit code {process.returncode}. {message}")


@working_folder_last()
def load_results(folder: str | Path) -> pd.DataFrame:
    """Return a run folder's results, with one row for each reference or trial."""
    import pandas as pd

    from sweeper.store.folder import RunFolder

    return pd.read_parquet(io.BytesIO(RunFolder.at(folder).result("results.parquet")))


@working_folder_last()
def front(results: pd.DataFrame | str | Path, by_method: bool = False) -> pd.DataFrame:
    """Return the settings on the validation front of each data set, model and scope, with means over seeds."""
    import pandas as pd

    from analysis.front import fronts

    return fronts(results if isinstance(results, pd.DataFrame) else load_results(results), by_method)
