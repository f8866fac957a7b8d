"""Attention while decoding, in which rows that share a long prefix read one copy of its KV cache.

A row attends separately to that prefix and to its suffix, which is the rest of its prompt and its new tokens.
Rows with the same prefix form prefix groups. All groups have equally many slots, so that one matmul serves all.
"""

import math
from typing import Any

import torch
from more_itertools import map_reduce
from torch import Tensor
from torch.nn import functional

from trainables.models.collator import pad
from trainables.models.inference.attention import KVCache
from trainables.models.inference.packing import PrefixTree, Segment

_SHORT_SUFFIX = 64  # tokens of its prompt that a row may always keep a copy of


def split_prompt(leaf: Segment) -> tuple[Segment | None, list[Segment]]:
    """Return the last segment of a row's prefix, or None if the row is short, and the segments of its suffix."""
    path = leaf.path()
    max_suffix = max(_SHORT_SUFFIX, leaf.stop // 3)
    if leaf.stop <= max_suffix:
        return None, path
    last = next(index for index, segment in enumerate(path) if leaf.stop - segment.stop <= max_suffix)
    return path[last], path[last + 1 :]


def _padded_indices(paths: list[list[Segment]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each path's indices in the packed sequence, and a mask of the padding. Both are [paths, tokens]."""
    indices = pad([[index for segment in path for index in segment.indices] for path in paths], -1, device)
    return indices.clamp(min=0), indices < 0


def _gather(packed: Tensor, indices: Tensor) -> Tensor:
    """Return [2, kv_heads, paths, tokens, head_dim] from one layer's packed KV cache."""
    return packed.index_select(2, indices.flatten()).unflatten(2, indices.shape)


def _attend(query: Tensor, cache: Tensor, masked: Tensor) -> tuple[Tensor, Tensor]:
    """Return attention's output, [kv_heads, batch, queries, head_dim], and its scores' log-sum-exp, [..., 1]."""
    scores = (query @ cache[0].mT).float()
    scores.unflatten(2, (masked.shape[1], -1)).masked_fill_(masked[:, :, None], -math.inf)
    weights = scores.softmax(-1)
    log_sum_exp = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    return weights.to(query.dtype) @ cache[1], log_sum_exp


class DecodingAttention:
    """Holds a batch's KV cache for `steps` new tokens a row. It empties the prefill's `kv_cache` as it reads it."""

    def __init__(self, tree: PrefixTree, kv_cache: KVCache, steps: int, device: torch.device) -> None:
        prefixes, suffixes = zip(*map(split_prompt, tree.leaves), strict=True)
        with_prefix = [row for row, prefix in enumerate(prefixes) if prefix is not None]
        rows_by_prefix = map_reduce(with_prefix, prefixes.__getitem__)
        self._group_size = math.ceil(len(with_prefix) / len(rows_by_prefix)) if with_prefix else 1
        groups: list[list[Segment]] = []
        slots = [-1] * len(prefixes)  # group * group size + index in the group, or -1 without a prefix
        for prefix, rows in rows_by_prefix.items():
            for slot, row in enumerate(rows, len(groups) * self._group_size):
                slots[row] = slot
            groups += [prefix.path()] * math.ceil(len(rows) / self._group_size)
        self._set_slots(torch.tensor(slots, device=device))

        prefix_indices, self._prefix_padding = _padded_indices(groups or [[]], device)
        suffix_indices, suffix_padding = _padded_indices(list(suffixes), device)
        self._prompt_width = suffix_indices.shape[1]
        self._suffix_padding = functional.pad(suffix_padding, (0, steps))
        self._prefix_cache: KVCache = {}  # [2, kv_heads, groups, tokens, head_dim]
        self._suffix_cache: KVCache = {}  # [2, kv_heads, rows, tokens, head_dim]
        for layer in list(kv_cache):
            packed = kv_cache.pop(layer)
            self._suffix_cache[layer] = _gather(packed, functional.pad(suffix_indices, (0, steps)))
            self._prefix_cache[layer] = _gather(packed, prefix_indices)

    def _set_slots(self, slots: Tensor) -> None:
        self._slots = slots
        self._grouped_rows = (slots >= 0).nonzero()[:, 0]
        self._used_slots = slots[self._grouped_rows]

    def advance(self, cached: list[int], lengths: list[int]) -> tuple[Tensor, Tensor]:
        """Prepare a pass in which each row keeps `cached` of its new tokens, and brings `lengths` more.

        Return, for each token of the pass, its row and its index among that row's new tokens.
        """
        device = self._slots.device
        depth = max(lengths)
        # The pass's tokens fill some cells of a [rows, depth] grid.
        cells = [row * depth + index for row, length in enumerate(lengths) for index in range(length)]
        self._cells = torch.tensor(cells, device=device)
        first_columns = self._prompt_width + torch.tensor(cached, device=device)
        columns = first_columns[:, None] + torch.arange(depth, device=device)  # in the suffix cache
        self._token_rows = self._cells // depth
        self._token_columns = columns.flatten()[self._cells]
        width = self._prompt_width + max(map(sum, zip(cached, lengths, strict=True)))
        is_later = torch.arange(width, device=device) > columns[..., None]
        self._masked = self._suffix_padding[:, None, :width] | is_later  # [rows, depth, width]
        return self._token_rows, self._token_columns - self._prompt_width

    def keep(self, rows: Tensor) -> None:
        """Drop all other rows from the KV cache, and the prefix groups that they leave empty."""
        slots = self._slots[rows]
        grouped = slots >= 0
        groups, new_groups = (slots[grouped] // self._group_size).unique(return_inverse=True)
        slots[grouped] = new_groups * self._group_size + slots[grouped] % self._group_size
        self._set_slots(slots)
        for layer in self._suffix_cache:
            self._suffix_cache[layer] = self._suffix_cache[layer].index_select(2, rows)
            if len(groups) < len(self._prefix_padding):
                self._prefix_cache[layer] = self._prefix_cache[layer].index_select(2, groups)
        self._suffix_padding = self._suffix_padding[rows]
        self._prefix_padding = self._prefix_padding[groups]

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        rows, depth, width = self._masked.shape
        suffix_cache = self._suffix_cache[module.layer_idx][:, :, :, :width]
        suffix_cache[:, :, self._token_rows, self._token_columns] = torch.cat([key, value])
        query = (query[0] * scaling).unflatten(0, (key.shape[1], -1)).transpose(1, 2)
        kv_heads, tokens, heads_per_kv, head_dim = query.shape
        if tokens < rows * depth:
            grid = query.new_zeros(kv_heads, rows * depth, heads_per_kv, head_dim)
            query = grid.index_copy_(1, self._cells, query)
        query = query.reshape(kv_heads, rows, depth * heads_per_kv, head_dim)
        output, suffix_lse = _attend(query, suffix_cache, self._masked)
        grouped = self._grouped_rows
        if len(grouped):
            prefix_output, prefix_lse = self._attend_to_prefixes(query, module.layer_idx)
            # Each part counts by its share of the softmax's denominator.
            share = (prefix_lse - suffix_lse.index_select(1, grouped)).sigmoid().to(output.dtype)
            output.index_copy_(1, grouped, output.index_select(1, grouped).lerp(prefix_output, share))
        by_cell = output.view(kv_heads, -1, heads_per_kv, head_dim).transpose(0, 1)
        return by_cell[self._cells].flatten(1, 2)[None]

    def _attend_to_prefixes(self, query: Tensor, layer: int) -> list[Tensor]:
        """Take queries as [kv_heads, rows, queries, head_dim], and `_attend` each grouped row to its prefix."""
        kv_heads, _, queries, head_dim = query.shape
        groups = len(self._prefix_padding)
        by_slot = query.new_zeros(kv_heads, groups * self._group_size, queries, head_dim)
        by_slot.index_copy_(1, self._used_slots, query.index_select(1, self._grouped_rows))
        by_group = by_slot.view(kv_heads, groups, -1, head_dim)
        parts = _attend(by_group, self._prefix_cache[layer], self._prefix_padding[:, None])
        return [part.view(*by_slot.shape[:3], -1).index_select(1, self._used_slots) for part in parts]
