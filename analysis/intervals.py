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
_MANY = 30  # so many people have about one probe each, and a rate is a count of them
_FEWEST_TO_DIFFER = 6  # five that all go one way have p = 0.0625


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


@lru_cache(maxsize=16)
def _seed_weights(seeds: int) -> np.ndarray:
    """[draws, seeds]. With them any scores' deviations add up to Student's t times their standard error."""
    from scipy.special import chdtri

    generator, half = _generator("seeds", seeds), DRAWS // 2
    spreads = np.sqrt(chdtri(seeds - 1, (np.arange(half) + 0.5) / half) * seeds)
    weights = generator.standard_normal((half, seeds)) / spreads[:, None]
    return np.asarray(generator.permutation(np.concatenate([weights, -weights])))


def over_seeds(scores: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Draws of a setting's mean, from its seeds' scores and their [seeds, draws]. They pair over seeds too."""
    luck = _seed_weights(len(scores)) @ (scores - scores.mean()) if len(scores) > 1 else 0
    return np.asarray(draws.mean(0) + luck)


def interval(draws: np.ndarray) -> tuple[float, float]:
    """Of a score, which lies in 0..1."""
    low, high = np.quantile(draws, _TAILS).clip(0, 1)
    return float(low), float(high)


def bound_of_none(count: int) -> float:
    """The upper end of the exact (Clopper–Pearson) interval after 0 of `count`."""
    return float(1 - _TAILS[0] ** (1 / count))


def rate_interval(rate: float, draws: np.ndarray, count: int) -> tuple[float, float]:
    """Resampling understates a rate near 0 or 1, so there the exact interval holds."""
    from scipy.special import betaincinv

    low, high = interval(draws)
    low, high = min(low, rate, 1 - bound_of_none(count)), max(high, rate, bound_of_none(count))
    if count >= _MANY and 0 < (hits := rate * count) < count:
        low = min(low, float(betaincinv(hits, count - hits + 1, _TAILS[0])))
        high = max(high, float(betaincinv(hits + 1, count - hits, _TAILS[1])))
    return low, high


def tied(one: np.ndarray, other: np.ndarray, count: int = 0) -> bool:
    """Whether the interval of the difference holds 0, or of `count` people too few differ for a sign test."""
    low, high = np.quantile(one - other, _TAILS)
    too_few = count >= _MANY and abs(np.mean(one - other)) * count < _FEWEST_TO_DIFFER - 0.5
    return bool(too_few or (low <= 1e-9 and high >= -1e-9))
