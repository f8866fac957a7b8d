"""The settings that a spec allows one method: fixed values, lists and distributions."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from sweeper.spec.validation import validated
from trainables.errors import InputError, suggest
from trainables.keys import rng_for
from trainables.methods import Method

_KINDS = ("uniform", "loguniform", "randint", "lograndint")


@dataclass(frozen=True)
class Distribution:
    """Both ends are included."""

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
        types, noun = ((int,), "whole numbers") if kind.endswith("int") else ((int, float), "numbers")
        pair = isinstance(ends, list) and len(ends) == 2 and all(type(end) in types for end in ends)
        if not pair or ends[0] >= ends[1]:
            raise InputError(f"{key}: {kind} takes two {noun}, [low, high], with low below high.")
        if kind.startswith("log") and ends[0] <= 0:
            raise InputError(f"{key}: {kind} needs a low end above 0.")
        return cls(kind, *ends)

    @property
    def whole(self) -> bool:
        return self.kind.endswith("int")

    @property
    def log(self) -> bool:
        return self.kind.startswith("log")

    def sample(self, rng: random.Random) -> float:
        low, high = (self.low - 0.5, self.high + 0.5) if self.whole else (self.low, self.high)
        value = math.exp(rng.uniform(math.log(low), math.log(high))) if self.log else rng.uniform(low, high)
        return min(max(round(value) if self.whole else value, self.low), self.high)

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, int | float) and self.low <= value <= self.high


@dataclass(frozen=True)
class Space:
    method: type[Method]
    fixed: dict[str, Any]
    swept: dict[str, list[Any] | Distribution]

    @classmethod
    def parse(cls, method: type[Method], entries: Mapping[str, Any]) -> "Space":
        fixed, swept = {}, dict[str, list[Any] | Distribution]()
        for name, value in entries.items():
            key = f"methods.{method.name}.{name}"
            if isinstance(value, dict):
                swept[name] = Distribution.parse(value, key)
            elif not isinstance(value, list):
                fixed[name] = value
            elif not value:
                raise InputError(f"{key}: the list is empty.")
            else:
                swept[name] = [item for index, item in enumerate(value) if item not in value[:index]]
        space = cls(method, fixed, swept)
        space._check()
        return space

    @property
    def size(self) -> float:
        """The number of settings, which a distribution makes infinite."""
        return math.prod(len(axis) if isinstance(axis, list) else math.inf for axis in self.swept.values())

    def setting(self, point: Mapping[str, Any]) -> Method:
        return validated(self.method, self.fixed | dict(point), f"methods.{self.method.name}")

    def grid(self) -> Iterator[Method]:
        axes = [axis for axis in self.swept.values() if isinstance(axis, list)]
        return (self.setting(dict(zip(self.swept, values, strict=True))) for values in product(*axes))

    def samples(self, seed: int) -> Iterator[Method]:
        """Distinct random settings. Asking for more never changes the first ones."""
        seen: set[Method] = set()
        index = repeats = 0
        while len(seen) < self.size and repeats < 1000 + 20 * len(seen):
            point = {}
            for name, axis in self.swept.items():
                rng = rng_for(seed, self.method.name, name, index)
                point[name] = rng.choice(axis) if isinstance(axis, list) else axis.sample(rng)
            index, repeats = index + 1, repeats + 1
            if (setting := self.setting(point)) not in seen:
                seen.add(setting)
                repeats = 0
                yield setting

    def point_of(self, params: Mapping[str, Any]) -> dict[str, Any] | None:
        """Where resolved parameters lie in this space, or None if they lie outside it."""
        point = {name: params.get(name) for name in self.swept}
        inside = all(point[name] in axis for name, axis in self.swept.items())
        return point if inside and self.setting(point).resolved() == params else None

    def described(self) -> dict[str, Any]:
        """The resolved parameters, with each swept one as the spec gives it."""
        swept = {n: a if isinstance(a, list) else {a.kind: [a.low, a.high]} for n, a in self.swept.items()}
        return next(self.samples(0)).resolved() | swept

    def extremes(self) -> Iterator[Method]:
        """Settings that between them take every listed value and both ends of every distribution."""
        values = {n: a if isinstance(a, list) else [a.low, a.high] for n, a in self.swept.items()}
        first = {name: options[0] for name, options in values.items()}
        yield self.setting(first)
        for name, options in values.items():
            yield from (self.setting(first | {name: value}) for value in options[1:])

    def _check(self) -> None:
        resolved = list(self.extremes())[-1].resolved()
        for name, axis in self.swept.items():
            if isinstance(axis, Distribution) and not axis.whole and isinstance(resolved[name], int):
                raise InputError(
                    f"methods.{self.method.name}.{name} is a whole number: use randint or lograndint."
                )
