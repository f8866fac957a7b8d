"""Lays rows of tokens out in one line without padding, where a beginning that rows share stands once."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from trainables.data.pictures import Picture

_LEAST_SAVING = (
    1 / 16
)  # of a group's tokens. What follows a shared part needs a mask, and so a slower kernel.


@dataclass
class Row:
    ids: list[int]
    prompt: (
        int  # the prompt's length. Its last token is the first whose output is wanted, and is never shared.
    )
    pictures: dict[int, Picture]  # by the place of the image's first token


@dataclass(eq=False)
class Segment:
    """The tokens `start:stop` of a row, and of every other row that passes through it."""

    row: int
    start: int
    stop: int
    offset: int  # in the line
    parent: "Segment | None" = field(repr=False)
    reach: int = 0  # where, in the line, the last segment that continues it ends

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def places(self) -> range:
        return range(self.offset, self.offset + len(self))

    def path(self) -> list["Segment"]:
        """From a row's beginning to this segment."""
        path = [self]
        while parent := path[-1].parent:
            path.append(parent)
        return path[::-1]


def in_order(rows: Sequence[Row]) -> tuple[list[int], list[int]]:
    """The rows' indices with like beginnings together, and how many tokens each shares with the one before."""
    numbers: dict[Picture, int] = {}
    keys = [row.ids[: row.prompt - 1] for row in rows]
    for key, row in zip(keys, rows, strict=True):
        # Two images then differ at their first token, so a shared part never ends inside one.
        for place, picture in row.pictures.items():
            key[place] = -1 - numbers.setdefault(picture, len(numbers))

    def common(one: list[int], other: list[int]) -> int:
        lengths = range(1, min(len(one), len(other)) + 1)
        return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])

    order = sorted(range(len(rows)), key=keys.__getitem__)
    return order, [0, *(common(keys[a], keys[b]) for a, b in pairwise(order))][: len(rows)]


class Tree:
    """`segments` stand in the line's order, each before those that continue it. Every row ends in a leaf."""

    def __init__(self, rows: Sequence[Row], share: bool = True) -> None:
        self.rows, self.size = rows, 0
        self.segments: list[Segment] = []
        leaves: dict[int, Segment] = {}
        order, common = in_order(rows) if share else (list(range(len(rows))), [0] * len(rows))
        waiting: list[tuple[int, int, Segment | None]] = [(0, len(rows), None)]
        while waiting:
            first, end, parent = waiting.pop()
            depth, row = parent.stop if parent else 0, order[first]
            if end - first == 1:
                leaves[row] = self._add(row, depth, len(rows[row].ids), parent)
                continue
            shared = min(common[first + 1 : end])
            left = sum(len(rows[index].ids) - depth for index in order[first:end])
            if (shared - depth) * (end - first - 1) > _LEAST_SAVING * left:
                parent = self._add(row, depth, shared, parent)
            cuts = [first, *(at for at in range(first + 1, end) if common[at] == shared), end]
            waiting += [(a, b, parent) for a, b in reversed(list(pairwise(cuts)))]
        self.leaves = [leaves[row] for row in range(len(rows))]

    def _add(self, row: int, start: int, stop: int, parent: Segment | None) -> Segment:
        self.segments.append(segment := Segment(row, start, stop, self.size, parent))
        self.size += len(segment)
        for each in segment.path():
            each.reach = self.size
        return segment

    def outputs(self, row: int) -> range:
        """The places of a row's last prompt token and of all that follows it."""
        leaf = self.leaves[row]
        return leaf.places[self.rows[row].prompt - 1 - leaf.start :]

    def ids(self, segments: Sequence[Segment]) -> list[int]:
        return [token for own in segments for token in self.rows[own.row].ids[own.start : own.stop]]

    def pictures(self, segments: Sequence[Segment]) -> list[Picture]:
        return [
            picture
            for own in segments
            for place, picture in self.rows[own.row].pictures.items()
            if own.start <= place < own.stop
        ]


def runs(segments: Sequence[Segment], most: int) -> Iterator[list[Segment]]:
    """Neighbouring segments, as many as have `most` tokens together. A longer one stands alone."""
    run: list[Segment] = []
    for segment in segments:
        if run and segment.places.stop - run[0].offset > most:
            yield run
            run = []
        run.append(segment)
    yield run
