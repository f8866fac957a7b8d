"""Splits documents and probes into disjoint sets, by the data's content and the split seed alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from more_itertools import map_reduce

from trainables.benchmarks.base import Split
from trainables.keys import key_of

T = TypeVar("T")
HELD_OUT: tuple[Split, Split] = ("validation", "test")
SIDES = ("forget", "retain")


def groups(items: Sequence[T], marks: Callable[[T], Iterable[object]], seed: object) -> list[list[T]]:
    """Group the items that share a mark, directly or through others, in an order that the seed shuffles."""
    # A union-find. Importing scipy's DisjointSet would add 0.6 s to `sweeper plan`.
    parent = list(range(len(items)))

    def root(index: int) -> int:
        while parent[index] != index:
            parent[index] = parent[parent[index]]
            index = parent[index]
        return index

    marks_by_item = [sorted(map(str, marks(item))) for item in items]
    first_with: dict[str, int] = {}
    for index, item_marks in enumerate(marks_by_item):
        for mark in item_marks:
            parent[root(index)] = root(first_with.setdefault(mark, index))
    shuffled = sorted(range(len(items)), key=lambda index: key_of(seed, marks_by_item[index]))
    return list(map_reduce(shuffled, root, items.__getitem__).values())


def fill_splits(grouped: Sequence[Sequence[T]], sizes: Mapping[str, int]) -> dict[str, list[T]]:
    """Fill each split in turn with entire groups until it has its size."""
    splits: dict[str, list[T]] = {name: [] for name in sizes}
    remaining = iter(grouped)
    for name, size in sizes.items():
        while len(splits[name]) < size and (group := next(remaining, None)) is not None:
            splits[name] += group
    return splits


def stratify(
    grouped: Iterable[list[T]], stratum: Callable[[T], tuple], share: float, limit: int
) -> list[tuple[list[list[T]], int]]:
    """Return each stratum's groups, and how many go to validation. Test always keeps one."""
    strata = map_reduce(grouped, lambda group: min(map(stratum, group)))
    return [(s, min(max(1, round(share * len(s))), limit, len(s) - 1)) for s in strata.values()]
