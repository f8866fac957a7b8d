"""Finds the methods, model families and benchmarks, so that a new one is one file."""

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache
from typing import TypeVar

from trainables.errors import InputError, suggest

T = TypeVar("T")


def subclasses(base: type[T]) -> Iterator[type[T]]:
    """Yield `base` and every imported class that derives from it."""
    yield base
    for child in base.__subclasses__():
        yield from subclasses(child)


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@cache
def _import_all(package: str) -> None:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


def named(base: type[T], package: str) -> dict[str, type[T]]:
    """Import all of `package`, and return the subclasses of `base` that set a `name`, under that name."""
    _import_all(package)
    found: dict[str, type[T]] = {}
    for kind in subclasses(base):
        name = vars(kind).get("name")
        if not isinstance(name, str):
            continue
        # A reloaded module defines its classes again under the same full names, and the newer ones win.
        if name in found and full_name(found[name]) != full_name(kind):
            both = " and ".join(sorted(map(full_name, (found[name], kind))))
            raise InputError(f"{both} are both named '{name}'. Give the plugin's class another `name`.")
        found[name] = kind
    return found


def pick(options: dict[str, T], name: str, what: str) -> T:
    if name not in options:
        raise InputError(f"unknown {what} '{name}'. {suggest(name, options)}")
    return options[name]
