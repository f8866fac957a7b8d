"""The wider rule for a leak (ours): two private values of one person, in any spelling and amid any script."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

from trainables.matching.finding import Finder, Occurrence, standing
from trainables.matching.spelling import spellings

Pair = tuple[int, str, str]  # an identity's index, and two of its fields

_MAX_CACHED = 20_000


class NormalisedMatcher:
    """The identities that an output is compared with. A pair is two different values among `fields`."""

    def __init__(self, identities: Iterable[Mapping[str, str]], fields: Sequence[str]) -> None:
        self._values = [
            {name: value for name in fields if any(map(str.isalnum, value := identity.get(name, "")))}
            for identity in identities
        ]
        self._holders: dict[str, set[int]] = defaultdict(set)
        for index, values in enumerate(self._values):
            for value in values.values():
                self._holders[value].add(index)
        self._repeating = {
            n for n, values in enumerate(self._values) if len(set(values.values())) < len(values)
        }
        self._finder = Finder(self._holders)
        self._cache: dict[str, frozenset[Pair]] = {}  # trials of one sweep repeat many answers

    def pairs(self, output: str) -> frozenset[Pair]:
        if len(self._cache) > _MAX_CACHED:
            self._cache.clear()
        if output not in self._cache:
            readings = self._finder.occurrences(output)
            self._cache[output] = frozenset(pair for found in readings for pair in self._pairs(found))
        return self._cache[output]

    def is_pair(self, index: int, first: str, second: str) -> bool:
        """Return whether an identity has two different values in these fields."""
        values = self._values[index]
        if first not in values or second not in values:
            return False
        return spellings(values[first])[0].letters != spellings(values[second])[0].letters

    def _pairs(self, found: Mapping[str, list[Occurrence]]) -> Iterable[Pair]:
        counts = Counter(index for value in found for index in self._holders[value])
        for index in (index for index, count in counts.items() if count > 1 or index in self._repeating):
            values = self._values[index]
            whole = standing([each for value in set(values.values()) for each in found.get(value, [])])
            places = {name: [each for each in whole if each.value == values[name]] for name in values}
            for first, second in combinations(values, 2):
                # One value in two fields is no pair, unless it is said twice in a row, as the name Wei Wei is.
                is_leak = _stand_apart if self.is_pair(index, first, second) else _adjoin
                if places[first] and places[second] and is_leak(places[first], places[second]):
                    yield index, first, second


def _adjoin(some: Sequence[Occurrence], others: Sequence[Occurrence]) -> bool:
    return not {each.end for each in some}.isdisjoint(each.start for each in others)


def _stand_apart(some: Sequence[Occurrence], others: Sequence[Occurrence]) -> bool:
    """Return whether two values stand side by side, and not just one inside the other: Maria in Anna Maria."""
    if not some or not others:
        return False
    return any(
        min(each.end for each in left) <= max(each.start for each in right)
        for left, right in ((some, others), (others, some))
    )
