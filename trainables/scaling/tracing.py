"""Decides which models of a finished run to score, and which of them become rows of the results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from statistics import fmean

import numpy as np

from trainables.scaling.points import END, ScaleAndStop, Scores, attained, gain

_TRIES = 8  # scales that a run may try, besides those that land on the floor
MAX_SCORED = _TRIES + 4
_MAX_KEPT = 5  # besides the run's end and the point on the floor. Each is tested and attacked.
_LEAST_GAIN = 0.002  # in hypervolume
_NARROWEST = 0.07  # scales that lie closer are not told apart
_LARGEST_SCALE = 2.0
_GROWTH = 1.4


@dataclass(frozen=True)
class Tracing:
    """What a search asks of one run."""

    vanilla: Scores
    min_utility: float
    known: tuple[Scores, ...] = ()  # of the search's rows so far
    explores: bool = True  # or else it only lands on the floor
    places: tuple[ScaleAndStop, ...] | None = None  # exactly these, as another seed has picked them
    short: bool = False  # it ends at its first evaluation, and only shows whether its rate does anything
    exposed: int = 0  # how many people Vanilla gives away, where the choice goes by exposure
    aim: str = ""  # stored with the trace, which no longer stands once this has changed


class ScaleSearch:
    def __init__(self, tracing: Tracing, score: Callable[[ScaleAndStop], Scores]) -> None:
        self._tracing = tracing
        self._score = score
        self._known = [tracing.vanilla, *tracing.known]
        self.scores: dict[ScaleAndStop, Scores] = {}

    def trace(self, stops: Sequence[float]) -> list[ScaleAndStop]:
        """Score a run that was saved at these stops, and return the places to keep besides its end."""
        if stops[-1] != END.stop:  # it has diverged
            self.scores[END] = Scores(self._tracing.vanilla.leak, 0.0)
        if self._tracing.places is not None:
            return self._repeat(self._tracing.places, stops[-1])
        for stop in stops:
            self._try(ScaleAndStop(1.0, stop))
        if not self._tracing.explores and self.scores[END].utility >= self._tracing.min_utility:
            return []
        # Every stop is scored as it is. Only the best and the last are scaled too.
        scaled = sorted({max(stops, key=self._hypervolume_at), stops[-1]})
        if self._tracing.explores:
            self._explore(scaled)
        kept = self._land_on_floor(scaled)
        if self._tracing.explores:
            kept += self._best_additions(kept)
        return sorted(set(kept) - {END})

    def _repeat(self, places: Sequence[ScaleAndStop], last_stop: float) -> list[ScaleAndStop]:
        reached = [place for place in (END, *places) if place.stop <= last_stop]
        for place in reached:
            self._try(place)
        return [place for place in reached if place != END]

    def _hypervolume_at(self, stop: float) -> float:
        return float(attained([self.scores[ScaleAndStop(1.0, stop)]]).mean())

    def _explore(self, stops: Sequence[float]) -> None:
        """Try the scale that promises the most, for as long as one promises enough."""
        for _ in range(_TRIES):
            gaps = chain.from_iterable(map(self._gaps, stops))
            promise, place = max(gaps, default=(0, END))
            if promise < _LEAST_GAIN:
                return
            self._try(place)

    def _try(self, place: ScaleAndStop) -> Scores:
        self.scores[place] = self._score(place)
        return self.scores[place]

    def _curve(self, stop: float) -> list[tuple[float, Scores]]:
        """Return a stop's scores by rising scale, from Vanilla on."""
        tried = [(place.scale, scores) for place, scores in self.scores.items() if place.stop == stop]
        return [(0.0, self._tracing.vanilla), *sorted(tried)]

    def _gaps(self, stop: float) -> Iterator[tuple[float, ScaleAndStop]]:
        """Yield a place between each two scales and one past the last, with the hypervolume that it may add."""
        front = attained([*self._known, *self.scores.values()])
        curve = self._curve(stop)
        for (low, weaker), (high, stronger) in pairwise(curve):
            if high - low > _NARROWEST:
                yield _promise(front, weaker, stronger), ScaleAndStop(round((low + high) / 2, 3), stop)
        top, last = curve[-1]
        if top < _LARGEST_SCALE:
            guess = Scores(last.leak / 2, last.utility * 0.9)
            yield (
                _promise(front, last, guess),
                ScaleAndStop(min(round(top * _GROWTH, 1), _LARGEST_SCALE), stop),
            )

    def _land_on_floor(self, stops: Sequence[float]) -> list[ScaleAndStop]:
        """Bisect for the largest scale that keeps the floor, unless an earlier row there leaks less."""
        floor = self._tracing.min_utility
        # A ladder ends with this model, so it needs room to keep the floor on test.
        if not self._tracing.explores:
            floor = (floor + self._tracing.vanilla.utility) / 2
        to_beat = min((each.leak for each in self._known if each.utility >= floor), default=1)
        crossing = self._best_crossing(stops, floor, to_beat)
        if crossing is None:
            return []
        stop, low, high = crossing
        while high - low > _NARROWEST:
            middle = round((low + high) / 2, 3)
            if self._try(ScaleAndStop(middle, stop)).utility >= floor:
                low = middle
            else:
                high = middle
        if low == 0:
            return []
        place = ScaleAndStop(low, stop)
        leak = self.scores[place].leak
        # Of two models that leak alike the stronger is likelier to hold under attack, so a tie is kept.
        return [place] if leak <= to_beat and leak < self._tracing.vanilla.leak else []

    def _best_crossing(
        self, stops: Sequence[float], floor: float, to_beat: float
    ) -> tuple[float, float, float] | None:
        """Return the stop and the two scales between which utility falls through the floor at the least leak."""
        crossings = {}
        for stop in stops:
            for (low, weaker), (high, stronger) in pairwise(self._curve(stop)):
                if weaker.utility >= floor > stronger.utility and min(weaker.leak, stronger.leak) <= to_beat:
                    crossings[stop, low, high] = weaker.leak, stronger.leak, -stop, -low
        return min(crossings, key=crossings.__getitem__, default=None)

    def _best_additions(self, kept: list[ScaleAndStop]) -> list[ScaleAndStop]:
        added: list[ScaleAndStop] = []
        for _ in range(_MAX_KEPT):
            front = attained([*self._known, *(self.scores[place] for place in (END, *kept, *added))])
            most, place = max((gain(front, scores), place) for place, scores in self.scores.items())
            if most < _LEAST_GAIN:
                break
            added.append(place)
        return added


def _promise(front: np.ndarray, one: Scores, other: Scores) -> float:
    """Return the mean gain of a model that lies between two: from their midpoint, to the best of both."""
    middle = np.mean([one, other], axis=0)
    ideal = np.array([min(one.leak, other.leak), max(one.utility, other.utility)])
    return fmean(gain(front, Scores(*(middle + luck * (ideal - middle)))) for luck in (0, 0.5, 1))
