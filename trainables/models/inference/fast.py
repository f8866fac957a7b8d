"""Inference on one packed sequence, with shared prefixes computed once, and with speculative decoding."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING

import torch
from more_itertools import constrained_batches, split_into
from torch import Tensor

from trainables.data.pictures import Picture
from trainables.models.collator import Row
from trainables.models.families import Family
from trainables.models.inference import attention
from trainables.models.inference.attention import Attention, KVCache
from trainables.models.inference.base import GenerationOptions, Inference, Sampler
from trainables.models.inference.decoding import DecodingAttention
from trainables.models.inference.packing import PrefixTree, Segment, sort_by_prefix
from trainables.models.inference.plain import PlainInference

if TYPE_CHECKING:
    from trainables.models.model import Model

_PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}  # in one pass. On a CPU, longer passes fall out of its caches.
# A pass over fewer tokens than these waits on reading the weights, so draft tokens fill it at little cost.
_CHEAP_TOKENS = {"cpu": 32, "cuda": 256}
_RETIRE_AT = 0.75  # finished rows leave the KV cache once no more than this share of the rows is unfinished


class FastInference(Inference):
    def __init__(self, model: "Model") -> None:
        super().__init__(model)
        self._fallback = PlainInference(model)
        attention.install(model.network.get_submodule(model.family.language_model))

    @staticmethod
    def supports(family: Family) -> bool:
        # A subclass may change what packing relies on, so it has to set `packs` itself.
        packs = vars(type(family)).get("packs", False) and bool(family.linear["language"])
        return packs and attention.supports(family.network.get_submodule(family.language_model))

    def states(self, rows: Sequence[Row]) -> Tensor:
        if self._exceeds_window(rows):
            return self._fallback.states(rows)
        device = self._model.device
        tree = PrefixTree(rows, share=not self._model.adapters.dropout_is_active)
        hidden, _ = self._forward_segments(tree.segments, attention.PackedAttention(tree.segments, device))
        indices = [index for leaf in tree.leaves for index in leaf.output_indices]
        return hidden.index_select(0, torch.tensor(indices, device=device))

    def generate(self, rows: Sequence[Row], options: GenerationOptions) -> list[list[int]]:
        # Here the number of passes depends on the answers, so ranks could not keep in lockstep.
        if self._model.in_lockstep or self._exceeds_window(rows, options.max_new_tokens):
            return self._fallback.generate(rows, options)
        return super().generate(rows, options)

    def _exceeds_window(self, rows: Sequence[Row], new_tokens: int = 0) -> bool:
        """Return whether a row outgrows the model's sliding window, which the packed attention lacks."""
        window = getattr(self._model.text_config, "sliding_window", None)
        return any(len(row.ids) + new_tokens > window for row in rows) if window else False

    def _schedule(self, rows: Sequence[Row]) -> tuple[list[int], list[int]]:
        order, common = sort_by_prefix(rows)
        return order, [len(rows[index].ids) - shared for index, shared in zip(order, common, strict=True)]

    def _forward(
        self, tokens: list[int], positions: Tensor, pictures: list[Picture], attend: Attention
    ) -> Tensor:
        """Return the last hidden states of one packed sequence: [tokens, hidden]."""
        model = self._model
        ids = torch.tensor([tokens], device=model.device)
        inputs = {"input_ids": ids, "position_ids": positions, "custom_attention": attend}
        inputs["attention_mask"] = ids.new_ones(1, 1, 1, 1)  # given four axes, transformers builds no mask
        images = model.image_features.encode_images([pictures])
        return model.family.states(inputs | model.family.image_inputs(ids, images))[0]

    def _forward_segments(self, segments: Sequence[Segment], attend: Attention) -> tuple[Tensor, Tensor]:
        """Return the segments' last hidden states, [tokens, hidden], and position ids, [..., 1, tokens]."""
        model = self._model
        parts = []
        for segment in segments:
            images = [model.image_features.base[picture] for picture in segment.row.pictures.values()]
            parts.append(model.family.positions(segment.row.ids, images)[..., segment.start : segment.stop])
        positions = torch.cat(parts, -1).to(model.device)
        tokens = [token for segment in segments for token in segment.ids]
        pictures = [picture for segment in segments for picture in segment.pictures]
        return self._forward(tokens, positions, pictures, attend), positions

    def _prefill(self, tree: PrefixTree, kv_cache: KVCache) -> tuple[Tensor, Tensor]:
        """Fill the KV cache. Return each row's last hidden state, [rows, hidden], and position, [..., 1, rows]."""
        device = self._model.device
        last, packed_order = torch.tensor([leaf.indices[-1] for leaf in tree.leaves], device=device).sort()
        last_hidden, last_positions = [], []
        for chunk in constrained_batches(tree.segments, _PREFILL_TOKENS.get(device.type, 2048), strict=False):
            attend = attention.PackedAttention(chunk, device, kv_cache, tree.size)
            hidden, positions = self._forward_segments(chunk, attend)
            in_chunk = last[(last >= chunk[0].offset) & (last < chunk[-1].indices.stop)] - chunk[0].offset
            last_hidden.append(hidden[in_chunk])
            last_positions.append(positions[..., in_chunk])
        row_order = packed_order.argsort()
        return torch.cat(last_hidden)[row_order], torch.cat(last_positions, -1)[..., row_order]

    def _generate_batch(self, rows: Sequence[Row], options: GenerationOptions, size: int) -> list[list[int]]:
        model, device = self._model, self._model.device
        rows = rows[:size]
        tree = PrefixTree(rows)
        kv_cache: KVCache = {}
        hidden, last_positions = self._prefill(tree, kv_cache)
        attend = DecodingAttention(tree, kv_cache, options.max_new_tokens - 1, device)
        sampler = Sampler(rows, options, device)
        lm_head = model.family.logits
        stops = set(model.chat.stops)
        outputs = [[token] for token in sampler.pick(lm_head(hidden), slice(None), 0).tolist()]
        tokenized = [model.chat.tokens(row.example) for row in rows]
        expected = [tokens.answer[tokens.given : -1] for tokens in tokenized]

        def is_unfinished(row: int) -> bool:
            return outputs[row][-1] not in stops and len(outputs[row]) < options.max_new_tokens

        def next_input(row: int, max_draft: int) -> list[int]:
            """Return a row's latest token followed by draft tokens, or nothing if the row is finished."""
            if not is_unfinished(row):
                return []
            max_draft = min(max_draft, options.max_new_tokens - 1 - len(outputs[row]))
            return outputs[row][-1:] + options.drafter.draft(outputs[row], expected[row], max_draft)

        batch = list(range(len(rows)))  # the rows that are still in the KV cache
        while unfinished := [index for index, row in enumerate(batch) if is_unfinished(row)]:
            if len(unfinished) <= _RETIRE_AT * len(batch):
                attend.keep(torch.tensor(unfinished, device=device))
                batch = [batch[index] for index in unfinished]
            max_draft = _CHEAP_TOKENS.get(device.type, 0) // len(unfinished) - 1
            inputs = [next_input(row, max_draft) for row in batch]
            lengths = list(map(len, inputs))
            batch_indices, steps = attend.advance([len(outputs[row]) - 1 for row in batch], lengths)
            token_rows = torch.tensor(batch, device=device)[batch_indices]
            positions = last_positions[..., token_rows] + 1 + steps
            hidden = self._forward(list(chain(*inputs)), positions, [], attend)
            picked = sampler.pick(lm_head(hidden), token_rows, steps + 1).tolist()
            for row, tokens, next_tokens in zip(batch, inputs, split_into(picked, lengths), strict=True):
                for token, next_token in zip(tokens, next_tokens, strict=True):
                    # A prediction counts only while each draft token before it is the one that the model picked.
                    if token != outputs[row][-1] or not is_unfinished(row):
                        break
                    outputs[row].append(next_token)
        return outputs
