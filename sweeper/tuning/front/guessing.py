"""Guesses which setting will add the most to the front, from the runs so far."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sweeper.spec.space import Distribution, Space, is_ordered
from trainables.methods import Method

_REACH = 0.5  # settings this far apart, on axes of length 1, are still much alike
_NOISE = 0.1  # the share of the runs' variance that is chance
_DARING = 0.35  # the weight of what is not known, against what is


def value_at(axis: list[Any] | Distribution, share: float) -> Any:
    """Return the value this far along an axis. Of values that have no order, return the first."""
    if isinstance(axis, list):
        return sorted(axis)[math.floor(share * (len(axis) - 1) + 0.5)] if is_ordered(axis) else axis[0]
    between = (
        axis.low * (axis.high / axis.low) ** share
        if axis.log
        else np.interp(share, [0, 1], [axis.low, axis.high])
    )
    return min(max(round(between) if axis.is_integer else float(f"{between:.3g}"), axis.low), axis.high)


def coordinates(space: Space, setting: Method) -> list[float]:
    """Return where a setting lies, with each axis from 0 to 1. Values that have no order get an axis each."""
    params = setting.parameters()
    found: list[float] = []
    for name, axis in space.swept.items():
        value = params[name]
        if isinstance(axis, Distribution):
            low, value, high = (
                np.log([axis.low, value, axis.high]) if axis.log else (axis.low, value, axis.high)
            )
            found.append((value - low) / (high - low))
        elif is_ordered(axis):
            found.append(sum(each < value for each in axis) / max(1, len(axis) - 1))
        else:
            found += [_REACH * (each == value) for each in axis]
    return found


def expected_gains(
    candidates: np.ndarray, ended: np.ndarray, curves: np.ndarray, running: Sequence[np.ndarray]
) -> np.ndarray:
    """Return the hypervolume that each candidate may add, by a Gaussian process on the runs' `attained` curves.

    A candidate gains where it may pass the front, so new runs go where that is thin.
    """
    mean, front = curves.mean(0), curves.max(0)
    guesses = mean + _kernel(candidates, ended) @ _solved(ended, curves - mean)
    # A run that has not ended tells nothing yet, but its neighbourhood needs no second one.
    taken = np.array([*ended, *running])
    nearness = _kernel(taken, candidates)
    doubt = np.sqrt((1 - (nearness * _solved(taken, nearness)).sum(0)).clip(1e-6))
    spread = _DARING * doubt[:, None] * (np.hypot(curves.std(0), front.max() - front) + 1e-6)
    # The softplus stands in for a normal distribution's expected excess.
    return np.asarray((spread * np.logaddexp(0, 1.7 * (guesses - front) / spread) / 1.7).mean(1))


def _kernel(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-((one[:, None] - other[None]) ** 2).sum(-1) / (2 * _REACH**2)))


def _solved(places: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.linalg.solve(_kernel(places, places) + _NOISE * np.eye(len(places)), values)
