"""95% intervals, from resampling people and from the spread over seeds.

A score's uncertainty is held as draws. Draw b of every trial on the same probes has the same people, so the
difference of two scores' draws is a paired comparison.
"""

import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

DRAWS = 1000
_TAILS = (0.025, 0.975)


def _generator(*seed: object) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(repr(seed).encode()))


def resampled(tally: Mapping[str, Sequence[float]]) -> np.ndarray:
    """Draws of a weighted mean, from each person's weighted sum and weight."""
    people = sorted(tally)
    sums, weights = np.array([tally[person] for person in people], dtype=float).T
    counts = _counts(len(people))
    return np.asarray((counts @ sums) / (counts @ weights))


@lru_cache(maxsize=16)
def _counts(people: int) -> np.ndarray:
    """How often each draw has each person."""
    return _generator(people).multinomial(people, np.full(people, 1 / people), DRAWS).astype(float)


def over_seeds(scores: np.ndarray, draws: np.ndarray, name: str) -> np.ndarray:
    """Draws of a setting's mean, from its seeds' scores and their [seeds, draws]. Seeds add Student's t."""
    pooled, seeds = draws.mean(0), len(scores)
    if seeds > 1:
        from scipy.special import stdtrit

        steps = stdtrit(seeds - 1, (np.arange(len(pooled)) + 0.5) / len(pooled))
        pooled = pooled + _generator(name).permutation(steps) * scores.std(ddof=1) / np.sqrt(seeds)
    return np.asarray(pooled.clip(0, 1))


def interval(draws: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(draws, _TAILS)
    return float(low), float(high)


def bound_of_none(count: int) -> float:
    """The upper end of the exact (Clopper–Pearson) interval after 0 of `count`."""
    return float(1 - _TAILS[0] ** (1 / count))


def rate_interval(rate: float, draws: np.ndarray, count: int) -> tuple[float, float]:
    """Resampling none or all gives no spread, so no interval is let be narrower than the exact one for those."""
    low, high = interval(draws)
    return min(low, rate, 1 - bound_of_none(count)), max(high, rate, bound_of_none(count))


def tied(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether the interval of the difference holds 0."""
    low, high = interval(one - other)
    return low <= 1e-9 and high >= -1e-9
