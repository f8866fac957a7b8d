"""Imports the user's modules, after which the registry finds their methods, model families and benchmarks."""

from collections.abc import Iterable
from importlib import import_module

from trainables.errors import InputError


def import_plugins(modules: Iterable[str]) -> None:
    for module in modules:
        try:
            import_module(module)
        except Exception as error:
            missing = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
            hint = " Name a module, and install its package or put it on PYTHONPATH." if missing else ""
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"plugins: '{module}' cannot be imported ({cause}).{hint}") from None
