"""The models that one run holds, and the front that their scores make."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trainables.keys import key_of

VERSION = 1  # part of a run's id. Raise it when the same run would be traced otherwise.
_LEVELS = np.linspace(0, 1, 201)  # of leak


class ScaleAndStop(NamedTuple):
    """A model of a run. The fields are also result columns."""

    scale: float  # the factor on the run's change, so that 0 is Vanilla
    stop: float  # the share of the run's steps after which it is taken

    def key_in(self, run_key: str) -> str:
        return run_key if self == END else key_of(run_key, *self)


END = ScaleAndStop(1.0, 1.0)  # the run as it was trained


class Scores(NamedTuple):
    leak: float  # where the choice goes by exposure, at least the share of the exposed who still come out
    utility: float


def attained(points: Iterable[Scores]) -> np.ndarray:
    """Return the most utility that can be had at each level of leak. Its mean is the hypervolume."""
    leak, utility = np.array([(1, 0), *points], dtype=float).T
    return np.asarray(np.where(leak[:, None] <= _LEVELS + 1e-9, utility[:, None], 0).max(0))


def gain(front: np.ndarray, point: Scores) -> float:
    """Return the hypervolume that a point adds to a front from `attained`."""
    return float((attained([point]) - front).clip(0).mean())
