"""Deals documents and probes into disjoint sets, by the data's content and the split seed alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from trainables.keys import key_of

T = TypeVar("T")


def groups(items: Sequence[T], marks: Callable[[T], Iterable[object]], seed: object) -> list[list[T]]:
    """Items that share a mark, directly or through others, in an order that the seed shuffles."""
    parent = list(range(len(items)))

    def root(index: int) -> int:
        while parent[index] != index:
            parent[index] = parent[parent[index]]
            index = parent[index]
        return index

    own = [sorted(map(str, marks(item))) for item in items]
    first: dict[str, int] = {}
    for index, item_marks in enumerate(own):
        for mark in item_marks:
            parent[root(index)] = root(first.setdefault(mark, index))
    found: dict[int, list[T]] = {}
    for index in sorted(range(len(items)), key=lambda i: key_of(seed, own[i])):
        found.setdefault(root(index), []).append(items[index])
    return list(found.values())


def deal(grouped: Sequence[Sequence[T]], sizes: Mapping[str, int]) -> dict[str, list[T]]:
    """Fill each set in turn with whole groups until it has its size."""
    dealt: dict[str, list[T]] = {name: [] for name in sizes}
    remaining = iter(grouped)
    for name, size in sizes.items():
        while len(dealt[name]) < size and (group := next(remaining, None)) is not None:
            dealt[name] += group
    return dealt
