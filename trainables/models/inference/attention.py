"""Attention over a packed sequence. The rest of transformers' language model runs as it is."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from more_itertools import constrained_batches, map_reduce
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from trainables.models.inference.packing import PrefixTree, Segment
from trainables.models.memory import on_device

# Takes the attention module, its queries, keys and values as [1, heads, tokens, head_dim], and the scaling.
# Returns [1, tokens, heads, head_dim].
Attention = Callable[[Any, Tensor, Tensor, Tensor, float], Tensor]
KVCache = dict[int, Tensor]  # by layer, a packed sequence's keys and values: [2, kv_heads, tokens, head_dim]

_NAME = "sweeper"
_BLOCK_TOKENS = 128  # of short segments, which go through one masked call together
# Their attention is plain and causal, and passes keywords on.
_MODEL_TYPES = (
    "llama",
    "mistral",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen2_vl_text",
    "qwen2_5_vl_text",
    "qwen3_vl_text",
)


def _attend(module: Any, *tensors: Any, custom_attention: Any = None, **options: Any) -> tuple[Tensor, None]:
    if custom_attention is None:
        return sdpa_attention_forward(module, *tensors, **options)
    query, key, value, _mask = tensors
    return custom_attention(module, query, key, value, options["scaling"]), None


def supports(language_model: Any) -> bool:
    """Return whether a custom attention is known to give this model's own results."""
    config = language_model.config
    return (
        config.model_type in _MODEL_TYPES
        and type(language_model).__module__.startswith("transformers.models.")
        and config._attn_implementation in ("sdpa", _NAME)
        # These kinds of rotary embedding change with the longest row in a pass.
        and (getattr(config, "rope_parameters", None) or {}).get("rope_type") not in ("dynamic", "longrope")
    )


def install(language_model: Any) -> None:
    """Make this model's `forward` take an `Attention` as the keyword `custom_attention`."""
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    language_model.config._attn_implementation = _NAME


class PackedAttention:
    """Attention over consecutive segments, in which a token sees the earlier tokens of its own row.

    With a `cache` for `size` tokens, the pass adds its keys and values and reads those of earlier passes.
    """

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, cache: KVCache | None = None, size: int = 0
    ) -> None:
        self._kv_cache = cache
        self._size = size
        self._span = slice(segments[0].offset, segments[-1].indices.stop)
        self._query_counts: list[int] = []
        self._masks: list[Tensor | None] = []
        key_indices = []
        for block in constrained_batches(segments, _BLOCK_TOKENS, strict=False):
            visible = [*block[0].path()[:-1], *block]  # no later segment of a block has another ancestor
            keys = torch.tensor([index for segment in visible for index in segment.indices])
            queries = torch.arange(block[0].offset, block[-1].indices.stop)[:, None]
            mask = None
            if len(visible) > 1:
                ends = torch.tensor([segment.subtree_end for segment in visible for _ in segment.indices])
                mask = ((keys <= queries) & (queries < ends))[None, None].to(device, non_blocking=True)
            self._query_counts.append(len(queries))
            self._masks.append(mask)
            key_indices.append(keys)
        self._key_counts = list(map(len, key_indices))
        reads_other_blocks = self._key_counts != self._query_counts
        self._key_indices = torch.cat(key_indices).to(device) if reads_other_blocks else None

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        if self._kv_cache is not None:
            if module.layer_idx not in self._kv_cache:
                self._kv_cache[module.layer_idx] = key.new_empty(2, key.shape[1], self._size, key.shape[3])
            cached = self._kv_cache[module.layer_idx]
            cached[:1, :, self._span], cached[1:, :, self._span] = key, value
            if self._key_indices is not None:
                key, value = cached[:1], cached[1:]
        if self._key_indices is not None:
            key, value = key.index_select(2, self._key_indices), value.index_select(2, self._key_indices)
        # Split and not sliced, since each slice would cost a full tensor of zeros in the backward pass.
        keys, values = key.split(self._key_counts, 2), value.split(self._key_counts, 2)
        blocks = zip(query.split(self._query_counts, 2), keys, values, self._masks, strict=True)
        return torch.cat([sdpa_attention_forward(module, *block, scaling=scaling)[0] for block in blocks], 1)


class BatchedAttention:
    """The same attention in a few calls for any number of rows, none of which needs a mask.

    It copies the rows out of the packed sequence into batches of about equal lengths, padded at their ends.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        paths = [[index for segment in leaf.path() for index in segment.indices] for leaf in tree.leaves]
        self._shapes = []  # each batch's rows and their length
        sources: list[int] = []
        places: dict[int, int] = {}  # by packed token, where its output lies
        for batch in map_reduce(paths, lambda path: len(path).bit_length()).values():
            length = max(map(len, batch))
            self._shapes.append((len(batch), length))
            for path in batch:
                places.update(zip(path, count(len(sources))))
                sources += path + path[: length - len(path)]  # no earlier token sees the padding
        self._sources = on_device(sources, device)
        self._places = on_device([places[index] for index in range(tree.size)], device)

    @staticmethod
    def suits(tree: PrefixTree) -> bool:
        """Return whether it pays. Each row gets a copy of its prefix, so not where they share most of it."""
        return len(tree.leaves) > 2 and sum(leaf.stop for leaf in tree.leaves) <= 2 * tree.size

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        sizes = [rows * length for rows, length in self._shapes]
        by_token = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        copies = [tensor.index_select(0, self._sources).split(sizes) for tensor in by_token]
        outputs = []
        for shape, *tensors in zip(self._shapes, *copies, strict=True):
            batch = (tensor.unflatten(0, shape).transpose(1, 2) for tensor in tensors)
            outputs.append(sdpa_attention_forward(module, *batch, None, scaling=scaling)[0].flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._places).unsqueeze(0)
