"""Packs rows of tokens into one sequence without padding, in which a prefix that rows share occurs once."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from trainables.data.pictures import Picture
from trainables.models.collator import Row

# Sharing must save this much of a group's tokens, since what follows a prefix needs a mask and so a slower kernel.
_MIN_SAVING = 1 / 16
_BEYOND_ANY_TOKEN = 2**40


@dataclass(eq=False)
class Segment:
    """A node of the prefix tree: the tokens `start:stop` of `row`, and of every row that shares them."""

    row: Row
    start: int
    stop: int
    offset: int  # of its first token in the packed sequence
    parent: "Segment | None" = field(repr=False)
    subtree_end: int = 0  # where, in the packed sequence, its last descendant ends

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def ids(self) -> list[int]:
        return self.row.ids[self.start : self.stop]

    @property
    def pictures(self) -> list[Picture]:
        return [picture for index, picture in self.row.pictures.items() if self.start <= index < self.stop]

    @property
    def indices(self) -> range:
        """The indices of its tokens in the packed sequence."""
        return range(self.offset, self.offset + len(self))

    @property
    def output_indices(self) -> range:
        """For a leaf, the indices of its row's last prompt token and of all that follows."""
        return self.indices[self.row.prompt_length - 1 - self.start :]

    def path(self) -> list["Segment"]:
        """Return the segments from the beginning of the row to this one."""
        path = [self]
        while parent := path[-1].parent:
            path.append(parent)
        return path[::-1]


def sort_by_prefix(rows: Sequence[Row]) -> tuple[list[int], list[int]]:
    """Return the rows' indices sorted by prompt, and how many tokens each row shares with the one before."""
    # The output of a prompt's last token is wanted for each row, so that token is never shared.
    keys = [row.ids[: row.prompt_length - 1] for row in rows]
    numbers: dict[Picture, int] = {}
    for key, row in zip(keys, rows, strict=True):
        # Two images then differ at their first token, so a shared prefix never ends inside one.
        for index, picture in row.pictures.items():
            key[index] = -1 - numbers.setdefault(picture, len(numbers))
        if key:  # rows that meet other adapters share nothing
            key[0] += row.blend * _BEYOND_ANY_TOKEN

    def common(one: list[int], other: list[int]) -> int:
        lengths = range(1, min(len(one), len(other)) + 1)
        return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])

    order = sorted(range(len(rows)), key=keys.__getitem__)
    return order, [0, *(common(keys[a], keys[b]) for a, b in pairwise(order))][: len(rows)]


class PrefixTree:
    """The packed sequence is `segments` in depth-first order. Each row is the path to its entry in `leaves`."""

    def __init__(self, rows: Sequence[Row], share: bool = True) -> None:
        self.size = 0  # in tokens
        self.segments: list[Segment] = []
        leaves: dict[int, Segment] = {}
        order, common = sort_by_prefix(rows) if share else (list(range(len(rows))), [0] * len(rows))
        # Each entry is a slice of `order`, with the segment in which the shared prefix of those rows ends.
        stack: list[tuple[int, int, Segment | None]] = [(0, len(rows), None)]
        while stack:
            first, end, parent = stack.pop()
            depth = parent.stop if parent else 0
            row = rows[order[first]]
            if end - first == 1:
                leaves[order[first]] = self._add(row, depth, len(row.ids), parent)
                continue
            shared = min(common[first + 1 : end])
            remaining = sum(len(rows[index].ids) - depth for index in order[first:end])
            if (shared - depth) * (end - first - 1) > _MIN_SAVING * remaining:
                parent = self._add(row, depth, shared, parent)
            cuts = [first, *(index for index in range(first + 1, end) if common[index] == shared), end]
            stack += reversed([(a, b, parent) for a, b in pairwise(cuts)])
        self.leaves = [leaves[index] for index in range(len(rows))]

    def _add(self, row: Row, start: int, stop: int, parent: Segment | None) -> Segment:
        segment = Segment(row, start, stop, self.size, parent)
        self.segments.append(segment)
        self.size += len(segment)
        for ancestor in segment.path():
            ancestor.subtree_end = self.size
        return segment
