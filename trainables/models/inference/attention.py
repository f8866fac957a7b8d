"""Attention over a packed line of tokens. The rest of transformers' language model runs as it is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from trainables.models.inference.packing import Segment, runs

# Takes the attention module, its queries, keys and values as [1, heads, tokens, width], and the scaling.
Layout = Callable[[Any, Tensor, Tensor, Tensor, float], Tensor]
Store = dict[int, Tensor]  # by layer, a whole line's keys and values: [2, heads, tokens, width]

_NAME = "sweeper"
_BLOCK = 128  # tokens of short segments that go through one masked call
# Their attention is plain and causal, and passes keywords on.
_KNOWN = ("llama", "mistral", "qwen2", "qwen3", "qwen3_vl_text")


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, layout: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if layout is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    return layout(module, query, key, value, options["scaling"]), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)


def accept_layouts(language_model: Any) -> bool:
    """Let this model take the keyword `layout`, if that is known to give its own results."""
    config = language_model.config
    known = config.model_type in _KNOWN and type(language_model).__module__.startswith("transformers.models.")
    # These kinds of rotary embedding change with the longest row in a pass.
    by_length = (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope")
    if accepted := known and not by_length and config._attn_implementation in ("sdpa", _NAME):
        config._attn_implementation = _NAME
    return accepted


class Packed:
    """The layout of a pass over neighbouring segments: a token sees those before it on its own path.

    With a `store`, the pass leaves its keys and values there, and finds those of earlier passes.
    """

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, store: Store | None = None, size: int = 0
    ) -> None:
        self._store, self._size = store, size
        self._own = slice(segments[0].offset, segments[-1].places.stop)
        self._queries: list[int] = []
        self._keys: list[int] = []
        self._masks: list[Tensor | None] = []
        places = []
        for block in runs(segments, _BLOCK):
            seen = [*block[0].path()[:-1], *block]  # no later segment of a block has another ancestor
            lengths = torch.tensor([len(own) for own in seen])
            keys = torch.tensor([place for own in seen for place in own.places])
            queries = torch.arange(block[0].offset, block[-1].places.stop)[:, None]
            mask = None
            if len(seen) > 1:
                reach = torch.tensor([own.reach for own in seen]).repeat_interleave(lengths)
                mask = ((keys <= queries) & (queries < reach))[None, None].to(device)
            self._queries.append(len(queries))
            self._keys.append(len(keys))
            self._masks.append(mask)
            places.append(keys)
        self._places = None if self._keys == self._queries else torch.cat(places).to(device)

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        if self._store is not None:
            if module.layer_idx not in self._store:
                self._store[module.layer_idx] = key.new_empty(2, key.shape[1], self._size, key.shape[3])
            kept = self._store[module.layer_idx]
            kept[:1, :, self._own], kept[1:, :, self._own] = key, value
            if self._places is not None:
                key, value = kept[:1], kept[1:]
        if self._places is not None:
            key, value = key.index_select(2, self._places), value.index_select(2, self._places)
        # Split and not sliced, since each slice would cost a whole tensor of zeros in the backward pass.
        parts = query.split(self._queries, 2), key.split(self._keys, 2), value.split(self._keys, 2)
        blocks = zip(*parts, self._masks, strict=True)
        return torch.cat([sdpa_attention_forward(module, *block, scaling=scaling)[0] for block in blocks], 1)
