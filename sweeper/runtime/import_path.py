"""Keeps a file in the working folder, such as `analysis.py` or `random.py`, from hiding an installed module.

`python -m`, PYTHONPATH and Ray all put that folder first on `sys.path`. Here it goes last, where plugins are
still found. This file loads before the order is changed, so it imports little, and not even pathlib.
"""

# ruff: noqa: PTH109, PTH118, PTH120, PTH121
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import FileFinder

_INSTALLED_IN = os.path.join(os.path.dirname(__file__), os.pardir, os.pardir)


def _is_working_folder(entry: str) -> bool:
    try:
        return os.path.samefile(entry or os.curdir, os.curdir)
    except OSError:
        return False


def runs_from_working_folder() -> bool:
    """Say whether the working folder is the source tree of this Sweeper, which must then keep its place."""
    return _is_working_folder(_INSTALLED_IN)


@contextmanager
def working_folder_last() -> Iterator[None]:
    """In the block, import from the working folder only what is found nowhere else."""
    before = sys.path.copy()
    if not runs_from_working_folder():
        sys.path.sort(key=_is_working_folder)
    try:
        yield
    finally:
        sys.path[:] = before + [entry for entry in sys.path if entry not in before]


def pythonpath_for_ray() -> str:
    """Return PYTHONPATH without the working folder, which Ray's processes would read before any hook runs."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(
        entry for entry in entries if runs_from_working_folder() or not _is_working_folder(entry)
    )


def worker_runtime_env(has_plugins: bool = True) -> dict[str, Callable[[], None]]:
    """Return the part of a Ray runtime environment that puts the working folder last in each worker.

    Without plugins it is left out, since it may be someone else's and libraries import what they happen to find.
    """
    from ray import cloudpickle
    from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR

    if runs_from_working_folder() or WORKER_PROCESS_SETUP_HOOK_ENV_VAR in os.environ:
        return {}  # a job can have only one hook, and this one was submitted with the user's
    folder = os.getcwd()

    def put_working_folder_last() -> None:
        sys.path.sort(key=_is_working_folder)  # a Ray job's working_dir leads PYTHONPATH
        # Ray puts the driver's folder first only after this hook. A finder without loaders makes that entry
        # find nothing, and another spelling of the same folder goes last.
        sys.path_importer_cache[folder] = FileFinder(folder)
        if has_plugins:
            sys.path.append(folder + os.sep)

    # A worker could not yet be trusted to import Sweeper, and may lack it.
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    return {"worker_process_setup_hook": put_working_folder_last}
