"""Decides which trials of one study to stop early: ASHA, but never for having forgotten little so far."""

from collections import defaultdict
from statistics import median

_FALLEN = 0.9  # a leak at or below this fraction of Vanilla's has started to fall
_COLLAPSED = 0.5  # a utility below this fraction of the floor means that the model is destroyed


def merit(leak: float, utility: float, min_utility: float) -> float:
    """Rank trials as selection does: those above the utility floor by their leak, then the rest by utility."""
    return -leak if utility >= min_utility else utility - min_utility - 1


class Rungs:
    """ASHA's rungs. One lies at the first evaluation, and one wherever the share of steps done has doubled."""

    def __init__(self, evaluations: int) -> None:
        first = max(1, 100 // evaluations)
        self._rungs = [first * 2**power for power in range(7) if first * 2**power < 100]
        self._scores: dict[int, dict[str, tuple[float, float]]] = defaultdict(dict)
        self._leaks: dict[str, float] = {}

    def should_stop(
        self, key: str, percent: float, leak: float, utility: float, vanilla_leak: float, min_utility: float
    ) -> bool:
        """Note an evaluation of the setting with this key, and say whether its trial should end there."""
        previous_leak = self._leaks.get(key, vanilla_leak)
        self._leaks[key] = leak
        rung = max((rung for rung in self._rungs if rung <= percent), default=None)
        if rung is None or key in self._scores[rung]:
            return False
        if utility < _COLLAPSED * min_utility:
            return True
        # A trial that forgets often dips below the floor at first, so the area that it dominates counts too.
        scores = merit(leak, utility, min_utility), (1 - leak) * utility
        medians = [median(column) for column in zip(*self._scores[rung].values(), strict=True)]
        self._scores[rung][key] = scores
        behind = bool(medians) and scores[0] < medians[0] and scores[1] < medians[1]
        # A trial that keeps its utility may yet forget, unless its leak has fallen and then stalled.
        return behind and (utility < min_utility or previous_leak <= leak <= _FALLEN * vanilla_leak)
