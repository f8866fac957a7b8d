"""The settings that a spec allows one method: fixed values, lists and distributions."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, product
from typing import Any

from more_itertools import unique_everseen

from sweeper.spec.validation import validate
from trainables.errors import InputError, shortened, suggest
from trainables.keys import rng_for
from trainables.methods import Method

_KINDS = ("uniform", "loguniform", "randint", "lograndint")
_SURVEYED_CORNERS = 10_000
_SURVEYED_SAMPLES = 1000


@dataclass(frozen=True)
class Distribution:
    """A range to sample from, with both ends included."""

    kind: str
    low: float
    high: float

    @classmethod
    def parse(cls, value: Mapping[str, Any], key: str) -> "Distribution":
        if len(value) != 1:
            raise InputError(f"{key}: a distribution has one key, as in {{loguniform: [0.1, 10]}}.")
        ((kind, ends),) = value.items()
        if kind not in _KINDS:
            raise InputError(f"{key}: unknown distribution '{kind}'. {suggest(str(kind), _KINDS)}")
        types = (int,) if kind.endswith("int") else (int, float)
        is_pair = isinstance(ends, list) and len(ends) == 2 and all(type(end) in types for end in ends)
        if not is_pair or ends[0] >= ends[1]:
            noun = "numbers" if float in types else "whole numbers"
            raise InputError(f"{key}: {kind} takes two {noun}, [low, high], with low below high.")
        if kind.startswith("log") and ends[0] <= 0:
            raise InputError(f"{key}: {kind} needs a low end above 0.")
        return cls(kind, *ends)

    @property
    def is_integer(self) -> bool:
        return self.kind.endswith("int")

    @property
    def log(self) -> bool:
        return self.kind.startswith("log")

    def sample(self, rng: random.Random) -> float:
        low, high = (self.low - 0.5, self.high + 0.5) if self.is_integer else (self.low, self.high)
        value = math.exp(rng.uniform(math.log(low), math.log(high))) if self.log else rng.uniform(low, high)
        return min(max(round(value) if self.is_integer else value, self.low), self.high)

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, int | float) and self.low <= value <= self.high


@dataclass(frozen=True)
class Space:
    """A method's parameters, fixed or swept. A point gives each swept one a value, and so makes a setting."""

    method: type[Method]
    fixed: dict[str, Any]
    swept: dict[str, list[Any] | Distribution]
    # What `take` has returned. Checking a spec and planning it ask for the same, up to 100,000 settings.
    _taken: dict[tuple[int, int], list[Method]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @classmethod
    def parse(cls, method: type[Method], entries: Mapping[str, Any]) -> "Space":
        space = cls(method, {}, {})
        keys = {name: f"methods.{method.name}.{name}" for name in entries}
        for name, value in entries.items():
            if isinstance(value, dict):
                space.swept[name] = Distribution.parse(value, keys[name])
            elif not isinstance(value, list):
                space.fixed[name] = value
            elif not value:
                raise InputError(f"{keys[name]}: the list is empty.")
            else:
                space.swept[name] = list(unique_everseen(value, _comparable))
        return space

    @property
    def size(self) -> float:
        """The number of settings, which a distribution makes infinite."""
        return math.prod(len(axis) if isinstance(axis, list) else math.inf for axis in self.swept.values())

    def setting(self, point: Mapping[str, Any]) -> Method:
        values = self.fixed | dict(point)
        return validate(self.method, values, f"methods.{self.method.name}", name_point(point))

    def take(self, count: int, seed: int) -> list[Method]:
        """Return the full grid if it has at most `count` settings, and else that many random ones."""
        if (count, seed) not in self._taken:
            self._taken[count, seed] = self._take(count, seed)
        return list(self._taken[count, seed])

    def _take(self, count: int, seed: int) -> list[Method]:
        if self.size > count:
            return list(islice(self.samples(seed), count))
        combinations = product(*self._corners().values())
        return [self.setting(dict(zip(self.swept, values, strict=True))) for values in combinations]

    def rungs(self) -> list[tuple[int, Method]]:
        """Return the grid, the first values of each list first. A setting's rung is the sum of its positions."""
        axes = self._corners()
        places = sorted(product(*(range(len(axis)) for axis in axes.values())), key=sum)
        points = (
            {name: axes[name][index] for name, index in zip(axes, place, strict=True)} for place in places
        )
        return [(sum(place), self.setting(point)) for place, point in zip(places, points, strict=True)]

    def samples(self, seed: int) -> Iterator[Method]:
        """Yield distinct random settings. Asking for more never changes the first ones."""
        drawn: set[Method] = set()
        index = repeats = 0
        while len(drawn) < self.size and repeats < 1000 + 20 * len(drawn):
            point = {}
            for name, axis in self.swept.items():
                rng = rng_for(seed, self.method.name, name, index)
                point[name] = rng.choice(axis) if isinstance(axis, list) else axis.sample(rng)
            setting = self.setting(point)
            index += 1
            repeats += 1
            if setting not in drawn:
                drawn.add(setting)
                repeats = 0
                yield setting

    def extremes(self) -> list[Method]:
        """Return a few settings that between them take every listed value and both ends of every distribution."""
        return self._extremes

    @cached_property
    def _extremes(self) -> list[Method]:
        first = {name: values[0] for name, values in self._corners().items()}
        others = [first | {name: value} for name, values in self._corners().items() for value in values[1:]]
        return list(map(self.setting, [first, *others]))

    def survey(self, seed: int) -> list[Method]:
        """Return settings that stand in for all that an adaptive search could pick: corners, and samples."""
        corners = replace(self, swept={**self._corners()})
        return corners.take(_SURVEYED_CORNERS, seed) + self.take(_SURVEYED_SAMPLES, seed)

    def point_of(self, params: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the point that gives these resolved parameters, or None if they lie outside this space."""
        params = {**self.method.added_later, **params}  # an earlier release's record lacks those
        defaults = {
            name: field.default for name, field in self.method.model_fields.items() if field.exclude_if
        }
        point = {name: (defaults | params).get(name) for name in self.swept}
        inside = all(point[name] in axis for name, axis in self.swept.items())
        return point if inside and self.setting(point).resolved() == params else None

    def describe(self) -> dict[str, Any]:
        """Return the resolved parameters, with each swept one as the spec gives it."""
        params = next(self.samples(0)).resolved()
        for name, axis in self.swept.items():
            params[name] = axis if isinstance(axis, list) else {axis.kind: [axis.low, axis.high]}
        return params

    def _corners(self) -> dict[str, list[Any]]:
        return {
            name: axis if isinstance(axis, list) else [axis.low, axis.high]
            for name, axis in self.swept.items()
        }


def is_ordered(axis: list[Any] | Distribution) -> bool:
    return isinstance(axis, Distribution) or all(type(value) in (int, float) for value in axis)


def _comparable(value: Any) -> object:
    """Return a stand-in that a set can hold, so that a long list is not compared pair by pair."""
    if isinstance(value, list):
        return tuple(map(_comparable, value))
    if isinstance(value, dict):
        return frozenset((key, _comparable(item)) for key, item in value.items())
    return value


def name_point(point: Mapping[str, Any]) -> str:
    """Return a sentence that tells, after an error message, which point of the search caused it."""
    values = ", ".join(f"{name}={shortened(str(value))}" for name, value in point.items())
    return f" The search includes the point {values}." if point else ""
