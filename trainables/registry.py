"""Finds the methods, model families and benchmarks, so that a new one is one file."""

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache
from typing import Any, TypeVar

from trainables.errors import InputError, suggest

T = TypeVar("T")


def _descendants(base: type) -> Iterator[type]:
    children: list[type] = base.__subclasses__()
    for child in children:
        yield child
        yield from _descendants(child)


@cache
def _import_all(package: str) -> None:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


def named(base: type[T], package: str) -> dict[str, type[T]]:
    """The subclasses of `base` that set a `name` of their own, once `package` is imported whole."""
    _import_all(package)
    found: list[Any] = [child for child in _descendants(base) if isinstance(vars(child).get("name"), str)]
    return {child.name: child for child in found}


def pick(options: dict[str, T], name: str, what: str) -> T:
    if name not in options:
        raise InputError(f"unknown {what} '{name}'. {suggest(name, options)}")
    return options[name]
