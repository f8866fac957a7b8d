"""Sweeps of machine unlearning methods. `run`, `load_results` and `front` are its Python interface."""

from sweeper.runtime.import_path import working_folder_last

with working_folder_last():
    from sweeper.api import front, load_results, run
    from trainables.errors import InputError

__all__ = ["InputError", "front", "load_results", "run"]
