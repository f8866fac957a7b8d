"""Sweeps of machine unlearning methods. These names are its Python interface."""

from sweeper.runtime.import_path import working_folder_last

with working_folder_last():
    from sweeper.api import answers, audit, erase, export, front, load_results, plan, run
    from sweeper.outputs.export_findings import CheckError
    from trainables.errors import InputError

__all__ = [
    "CheckError",
    "InputError",
    "answers",
    "audit",
    "erase",
    "export",
    "front",
    "load_results",
    "plan",
    "run",
]
