"""Decides which trials of one study to stop early: ASHA, but never for having forgotten little so far."""

from collections import defaultdict
from statistics import median

_FALLEN = 0.9  # of Vanilla's leak
_COLLAPSED = 0.5  # of the utility floor


def merit(leak: float, utility: float, least_utility: float) -> float:
    """Ranks trials as selection does: those above the utility floor by their leak, then the rest by utility."""
    return -leak if utility >= least_utility else utility - least_utility - 1


class Rungs:
    """A rung lies at the first evaluation, and wherever the share of steps done has doubled."""

    def __init__(self, evaluations: int) -> None:
        first = max(1, 100 // evaluations)
        self._rungs = [first * 2**power for power in range(7) if first * 2**power < 100]
        self._merits: dict[int, dict[str, tuple[float, float]]] = defaultdict(dict)
        self._leaks: dict[str, float] = {}

    def stops(
        self,
        setting: str,
        percent: float,
        leak: float,
        utility: float,
        vanilla_leak: float,
        least_utility: float,
    ) -> bool:
        """Note an evaluation, and say whether its trial should end there."""
        before, self._leaks[setting] = self._leaks.get(setting, vanilla_leak), leak
        rung = max((rung for rung in self._rungs if rung <= percent), default=None)
        if rung is None or setting in self._merits[rung]:
            return False
        if utility < _COLLAPSED * least_utility:
            return True
        others = list(self._merits[rung].values())
        # By its merit, and by the area that it dominates: a trial that forgets often dips below the floor at first.
        own = self._merits[rung][setting] = merit(leak, utility, least_utility), (1 - leak) * utility
        behind = bool(others) and all(
            mine < median(theirs) for mine, *theirs in zip(own, *others, strict=True)
        )
        # A trial that keeps its utility may yet forget, unless its leak has fallen and then stalled.
        return behind and (utility < least_utility or before <= leak <= _FALLEN * vanilla_leak)
