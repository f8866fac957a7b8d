"""Decoding in steps of one fixed shape, which keep their state on the device, so that a CUDA graph can replay them.

A GPU would otherwise spend most of a token's time waiting for the host to launch its kernels.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import Any

import torch
from more_itertools import chunked, map_reduce, unique_everseen
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from trainables.models.collator import pad
from trainables.models.inference.attention import KVCache
from trainables.models.inference.decoding import split_prompt
from trainables.models.inference.packing import PrefixTree
from trainables.models.memory import on_device, out_of_memory

_MAX_GROUP = (
    16  # each query is also multiplied with the keys of its group's other rows, which the mask then hides
)
_ALIGNMENT = 16  # of a mask's rows, which the fused kernels would otherwise pad at each call


class Decoding(IntEnum):
    """The ways to decode a packed batch, from the fastest on a GPU to the plainest."""

    REPLAYED = 0  # fixed steps, in a CUDA graph
    FIXED = 1  # the same, launched from Python
    EAGER = 2  # steps that drop finished rows and check draft tokens, as suits a CPU


class CaptureError(RuntimeError):
    """The step cannot be held in a CUDA graph."""


def _groups(tree: PrefixTree) -> list[list[int]]:
    """Return the rows in groups that read one copy of their long prefix."""
    prefixes = [split_prompt(leaf)[0] or leaf for leaf in tree.leaves]
    by_prefix = map_reduce(range(len(prefixes)), prefixes.__getitem__).values()
    size = min(_MAX_GROUP, math.ceil(len(prefixes) / len(by_prefix)))
    return [group for rows in by_prefix for group in chunked(rows, size)]


class FixedAttention:
    """A static KV cache with room for `steps` new tokens a row. It empties the prefill's `kv_cache` as it reads it.

    A group is one entry of attention's batch. Its rows are that entry's queries, and a mask gives each its own keys.
    """

    def __init__(self, tree: PrefixTree, kv_cache: KVCache, steps: int, heads: int) -> None:
        some = next(iter(kv_cache.values()))
        device, dtype, self._heads_per_kv = some.device, some.dtype, heads // some.shape[1]
        del some
        groups = _groups(tree)
        self._slots = slots = max(map(len, groups))
        paths = [leaf.path() for leaf in tree.leaves]
        segments = [list(unique_everseen(part for row in rows for part in paths[row])) for rows in groups]
        sources = pad([[index for part in parts for index in part.indices] for parts in segments], 0, device)
        prompt_width = sources.shape[1]
        width = math.ceil((prompt_width + steps * slots) / _ALIGNMENT) * _ALIGNMENT
        sources = torch.nn.functional.pad(sources, (0, width - prompt_width)).flatten()
        # By layer: [2, kv_heads, groups × width, head_dim]
        self._cache = {layer: kv_cache.pop(layer).index_select(2, sources) for layer in list(kv_cache)}

        mask = torch.full((len(groups), slots, 1, width), -math.inf, dtype=dtype)
        places: dict[int, tuple[int, int]] = {}  # by row, its group and its slot
        for number, rows in enumerate(groups):
            mask[number, len(rows) :, :, 0] = 0  # an empty slot must see something, or it would give NaN
            start = 0
            for part in segments[number]:
                for slot, row in enumerate(rows):
                    if part in paths[row]:
                        mask[number, slot, :, start : start + len(part)] = 0
                start += len(part)
            places |= {row: (number, slot) for slot, row in enumerate(rows)}
        self._mask = mask.to(device).repeat(1, 1, self._heads_per_kv, 1)
        self._group, self._slot = on_device([places[row] for row in sorted(places)], device).T
        self._rows = on_device(
            [row for rows in groups for row in rows + rows[:1] * (slots - len(rows))], device
        )
        # Where each row's latest token lies, in the cache and in each of its heads' rows of the mask.
        column = prompt_width - slots + self._slot
        self._in_cache = self._group * width + column
        first_head = (self._group * slots + self._slot) * self._heads_per_kv
        mask_rows = first_head[:, None] + torch.arange(self._heads_per_kv, device=device)
        self._in_mask = (mask_rows * width + column[:, None]).flatten()

    def advance(self) -> None:
        """Make room for one more token in each row."""
        self._in_cache.add_(self._slots)
        self._mask.view(-1).index_fill_(0, self._in_mask.add_(self._slots), 0)

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        cached = self._cache[module.layer_idx].index_copy_(2, self._in_cache, torch.cat([key, value]))
        groups, slots, heads_per_kv, _ = self._mask.shape
        keys, values = cached.unflatten(2, (groups, -1)).transpose(1, 2)
        # The heads that share their keys count as further queries, which every fused kernel takes.
        by_slot = query[0].index_select(1, self._rows).unflatten(1, (groups, slots))
        queries = by_slot.unflatten(0, (-1, heads_per_kv)).permute(2, 0, 3, 1, 4).flatten(2, 3)
        mask = self._mask.flatten(1, 2)[:, None]
        output = scaled_dot_product_attention(queries, keys, values, mask, scale=scaling)
        by_row = output.unflatten(2, (slots, heads_per_kv)).transpose(1, 2)[self._group, self._slot]
        return by_row.flatten(1, 2)[None]


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def capture(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Take one step, which warms the libraries up, and return a function that replays further ones."""
    try:
        graph, side = torch.cuda.CUDAGraph(), _side_stream(device)
        side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(side):
            step()
            # NCCL's watchdog makes calls of its own meanwhile, on another thread.
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                step()
        torch.cuda.current_stream(device).wait_stream(side)
    except Exception as error:
        if out_of_memory(error):
            raise
        raise CaptureError(f"{type(error).__name__}: {error}") from None
    return graph.replay
