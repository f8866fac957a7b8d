"""The layout of one pass of generation, in which rows read the cache of a shared prompt from one copy."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from trainables.models.inference.attention import Store
from trainables.models.inference.packing import Segment, Tree

_SHORT = 64  # tokens that a row may always hold for itself


def _divided(leaf: Segment) -> tuple[Segment | None, list[Segment]]:
    """Where a row's long beginning ends, if it has one, and the short rest of its path."""
    path, most = leaf.path(), max(_SHORT, leaf.stop // 3)
    if leaf.stop <= most:
        return None, path
    at = next(at for at, segment in enumerate(path) if leaf.stop - segment.stop <= most)
    return path[at], path[at + 1 :]


def _padded(paths: list[list[Segment]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Each path's places in the line, and where those are only padding."""
    lines = [[place for segment in path for place in segment.places] for path in paths]
    width = max(map(len, lines))
    places = torch.tensor([line + [-1] * (width - len(line)) for line in lines], dtype=torch.long)
    return places.clamp(min=0).to(device), (places < 0).to(device)


def _gathered(line: Tensor, places: Tensor, spare: int = 0) -> Tensor:
    """[2, heads, line, width] as [2, heads, paths, tokens, width], with room for `spare` more tokens."""
    places = torch.nn.functional.pad(places, (0, spare))
    return line.index_select(2, places.flatten()).unflatten(2, places.shape)


class Decoding:
    """A row attends to two parts: a beginning that lies in a bench with like rows', and its own tokens.

    Benches have equally many seats, so that one product serves them all. It empties the `store` as it reads it.
    """

    def __init__(self, tree: Tree, store: Store, steps: int, device: torch.device) -> None:
        ends, rests = zip(*map(_divided, tree.leaves), strict=True)
        cohorts = defaultdict(list)
        for row, end in enumerate(ends):
            if end is not None:
                cohorts[end].append(row)
        self._seats = math.ceil(sum(map(len, cohorts.values())) / len(cohorts)) if cohorts else 1
        benches: list[list[Segment]] = []
        seat_of = [-1] * len(ends)
        for end, rows in cohorts.items():
            for number, row in enumerate(rows):
                seat_of[row] = len(benches) * self._seats + number
            benches += [end.path()] * math.ceil(len(rows) / self._seats)
        own, padding = _padded(list(rests), device)
        self._prompt, self._own_padding = own.shape[1], torch.nn.functional.pad(padding, (0, steps))
        shared, self._shared_padding = _padded(benches or [[]], device)
        self._own: Store = {}
        self._shared: Store = {}
        for layer in list(store):
            line = store.pop(layer)
            self._own[layer], self._shared[layer] = _gathered(line, own, steps), _gathered(line, shared)
        self._seat(torch.tensor(seat_of, device=device))

    def _seat(self, seat_of: Tensor) -> None:
        self._seat_of, self._seated = seat_of, (seat_of >= 0).nonzero()[:, 0]
        self._taken = seat_of[self._seated]

    def advance(self, cached: list[int], counts: list[int]) -> tuple[Tensor, Tensor]:
        """Before a pass in which each row keeps so many `cached` new tokens, and brings so many more.

        Returns the row of each token in that pass, and its place among the row's new tokens.
        """
        device, depth = self._seat_of.device, max(counts)
        slots = [row * depth + nth for row, count in enumerate(counts) for nth in range(count)]
        self._slots = torch.tensor(slots, device=device)
        places = (
            self._prompt + torch.tensor(cached, device=device)[:, None] + torch.arange(depth, device=device)
        )
        self._rows, self._places = self._slots // depth, places.flatten()[self._slots]
        width = self._prompt + max(map(sum, zip(cached, counts, strict=True)))
        later = torch.arange(width, device=device) > places[..., None]
        self._unseen = self._own_padding[:, None, :width] | later
        return self._rows, self._places - self._prompt

    def keep(self, rows: Tensor) -> None:
        """Retire all other rows, and the benches that they leave empty."""
        seat_of, self._own_padding = self._seat_of[rows], self._own_padding[rows]
        seated = seat_of >= 0
        benches, bench_of = (seat_of[seated] // self._seats).unique(return_inverse=True)
        seat_of[seated] = bench_of * self._seats + seat_of[seated] % self._seats
        fewer = len(benches) < len(self._shared_padding)
        self._shared_padding = self._shared_padding[benches]
        for layer in self._own:
            self._own[layer] = self._own[layer].index_select(2, rows)
            if fewer:
                self._shared[layer] = self._shared[layer].index_select(2, benches)
        self._seat(seat_of)

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        rows, depth, filled = self._unseen.shape
        own = self._own[module.layer_idx][:, :, :, :filled]
        own[:, :, self._rows, self._places] = torch.cat([key, value])
        # [key heads, tokens, queries of that head, width]
        query = (query[0] * scaling).unflatten(0, (key.shape[1], -1)).transpose(1, 2)
        heads, tokens, each, width = query.shape
        if tokens < rows * depth:
            query = query.new_zeros(heads, rows * depth, each, width).index_copy_(1, self._slots, query)
        output, total = _attended(query := query.reshape(heads, rows, -1, width), own, self._unseen)
        if len(self._seated):
            benches, group = len(self._shared_padding), depth * each
            seats = query.new_zeros(heads, benches * self._seats, group, width)
            seats.index_copy_(1, self._taken, query.index_select(1, self._seated))
            other, other_total = (
                part.view(heads, -1, group, part.shape[-1]).index_select(1, self._taken)
                for part in _attended(
                    seats.view(heads, benches, -1, width),
                    self._shared[module.layer_idx],
                    self._shared_padding[:, None],
                )
            )
            # Each part counts by its share of the softmax's denominator.
            share = (other_total - total.index_select(1, self._seated)).sigmoid().to(output.dtype)
            output.index_copy_(1, self._seated, output.index_select(1, self._seated).lerp(other, share))
        return output.view(heads, -1, each, width).transpose(0, 1)[self._slots].flatten(1, 2)[None]


def _attended(query: Tensor, cache: Tensor, unseen: Tensor) -> tuple[Tensor, Tensor]:
    """Attention's output, and the logarithm of its softmax's denominator."""
    scores = (query @ cache[0].mT).float()
    scores.unflatten(2, (unseen.shape[1], -1)).masked_fill_(unseen[:, :, None], -math.inf)
    weights = scores.softmax(-1)
    total = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    return weights.to(query.dtype) @ cache[1], total
