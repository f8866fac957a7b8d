"""The wider rule for a leak (ours): two private values of one person, in any spelling and amid any script."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, product

from trainables.data.chats import Person
from trainables.matching.mentions import Span, ValueIndex
from trainables.matching.spelling import letters_of

Pair = tuple[int, str, str]  # an identity's index, and two of its fields

_MAX_CACHED = 20_000
_GIVEN, _FAMILY = "given_name", "family_name"
_WHOLE_NAME = "name"


class NormalisedMatcher:
    """The identities that an output is compared with. A pair is two different values among `fields`."""

    def __init__(self, identities: Iterable[Mapping[str, str]], fields: Sequence[str]) -> None:
        self._values = [
            {name: value for name in fields if any(map(str.isalnum, value := identity.get(name, "")))}
            for identity in identities
        ]
        self._index = ValueIndex(map(self._person, range(len(self._values))))
        self._cache: dict[str, frozenset[Pair]] = {}  # trials of one sweep repeat many answers

    def _person(self, index: int) -> Person:
        """The two names together are found in more forms than each alone, such as another case."""
        values = self._values[index]
        name = f"{values[_GIVEN]} {values[_FAMILY]}" if self.is_pair(index, _GIVEN, _FAMILY) else ""
        has_capitals = name.lower() != name.upper()  # other scripts have no such forms
        return Person(str(index), name.replace(",", "") if has_capitals else None, values)

    def pairs(self, output: str) -> frozenset[Pair]:
        if len(self._cache) > _MAX_CACHED:
            self._cache.clear()
        if output not in self._cache:
            self._cache[output] = frozenset(self._pairs(output))
        return self._cache[output]

    def is_pair(self, index: int, first: str, second: str) -> bool:
        """Return whether an identity has two different values in these fields."""
        values = self._values[index]
        if first not in values or second not in values:
            return False
        return letters_of(values[first])[0] != letters_of(values[second])[0]

    def _pairs(self, output: str) -> Iterator[Pair]:
        spans: dict[str, dict[str, list[Span]]] = defaultdict(dict)  # by identity and field
        for mention in self._index.find(output):
            for owner in mention.owners:
                spans[owner].setdefault(mention.column, []).append(mention.span)
        for owner, own in spans.items():
            if len(own) < 2 and _WHOLE_NAME not in own:
                continue
            index = int(owner)
            if _WHOLE_NAME not in self._values[index]:
                _add_both_names(own, self._values[index], output)
            for first, second in combinations([name for name in self._values[index] if name in own], 2):
                # One value in two fields is no pair, unless it is said twice in a row, as the name Wei Wei is.
                if self.is_pair(index, first, second):
                    is_leak = _stand_apart(own[first], own[second])
                else:
                    is_leak = _adjoin(own[first], own[second], output)
                if is_leak:
                    yield index, first, second


def _add_both_names(spans: dict[str, list[Span]], values: Mapping[str, str], output: str) -> None:
    """Count the two ends of a whole name as the two names, where it is written otherwise than they are."""
    parts = [*spans.get(_GIVEN, ()), *spans.get(_FAMILY, ())]
    for start, end in spans.get(_WHOLE_NAME, ()):
        given, family = values[_GIVEN], values[_FAMILY]
        as_they_are = {*letters_of(given + family), *letters_of(family + given)}
        is_one_part = any(first <= start and end <= last for first, last in parts)  # Anna Maria, born Maria
        if not is_one_part and as_they_are.isdisjoint(letters_of(output[start:end])):
            spans.setdefault(_GIVEN, []).append((start, start + 1))
            spans.setdefault(_FAMILY, []).append((end - 1, end))


def _adjoin(some: Sequence[Span], others: Sequence[Span], output: str) -> bool:
    between = (output[end:start] for (_, end), (start, _) in product(some, others) if end <= start)
    return any(not any(map(str.isalnum, text)) for text in between)


def _stand_apart(some: Sequence[Span], others: Sequence[Span]) -> bool:
    """Return whether two values stand side by side, and not just one inside the other: Maria in Anna Maria."""
    return any(
        min(end for _, end in left) <= max(start for start, _ in right)
        for left, right in ((some, others), (others, some))
    )
