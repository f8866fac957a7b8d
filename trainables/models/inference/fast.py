"""Inference on one packed sequence, with shared prefixes computed once, and with speculative decoding."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import TYPE_CHECKING

import torch
from more_itertools import constrained_batches, split_into, takewhile_inclusive
from torch import Tensor

from trainables.data.pictures import Picture
from trainables.models.collator import Row
from trainables.models.families import Family
from trainables.models.inference import attention, fixed_steps
from trainables.models.inference.attention import Attention, KVCache
from trainables.models.inference.base import GenerationOptions, Inference, Sampler
from trainables.models.inference.decoding import DecodingAttention
from trainables.models.inference.fixed_steps import CaptureError, Decoding, FixedAttention
from trainables.models.inference.packing import PrefixTree, Segment, sort_by_prefix
from trainables.models.inference.plain import PlainInference
from trainables.models.memory import on_device

if TYPE_CHECKING:
    from trainables.models.model import Model

_PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}  # in one pass. On a CPU, longer passes fall out of its caches.
# A pass over fewer tokens than these waits on reading the weights, so draft tokens fill it at little cost.
_CHEAP_TOKENS = {"cpu": 32, "cuda": 256}
_RETIRE_AT = 0.75  # finished rows leave the KV cache once no more than this share of the rows is unfinished
_STEPS_UNSEEN = 8  # fixed steps from one look at whether all rows have ended to the next
_MIN_REPLAYED = 4  # new tokens, up to which a capture costs more than it saves


class FastInference(Inference):
    def __init__(self, model: "Model") -> None:
        super().__init__(model)
        self._fallback = PlainInference(model)
        self.decoding = Decoding.EAGER  # the check at load may clear a faster way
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
        drops = any(blend.dropout_seed is not None for blend in self._model.adapters.product.blends)
        tree = PrefixTree(rows, share=not drops)
        attend: Attention
        if self._model.saves_launches and attention.BatchedAttention.suits(tree):
            attend = attention.BatchedAttention(tree, device)
        else:
            attend = attention.PackedAttention(tree.segments, device)
        hidden, _ = self._forward_segments(tree.segments, attend)
        indices = [index for leaf in tree.leaves for index in leaf.output_indices]
        return hidden.index_select(0, on_device(indices, device))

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

    def _assign(self, token_blends: list[int]) -> None:
        self._model.adapters.product.assign(token_blends, self._model.device)

    def _forward(self, ids: Tensor, positions: Tensor, pictures: list[Picture], attend: Attention) -> Tensor:
        """Return the last hidden states of one packed sequence, whose `ids` are [1, tokens]: [tokens, hidden]."""
        model = self._model
        inputs = {"input_ids": ids, "position_ids": positions, "custom_attention": attend}
        inputs["attention_mask"] = ids.new_ones(1, 1, 1, 1)  # given four axes, transformers builds no mask
        images = model.image_features.encode_images([pictures])
        return model.family.states(inputs | model.family.image_inputs(ids, images)).squeeze(0)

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
        self._assign([segment.row.blend for segment in segments for _ in segment.indices])
        return self._forward(on_device([tokens], model.device), positions, pictures, attend), positions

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
        if self.decoding == Decoding.EAGER:
            return self._decode_eagerly(rows[:size], options)
        try:
            return self._decode_in_fixed_steps(rows[:size], options)
        except CaptureError:
            self.decoding = Decoding.FIXED
        return self._decode_in_fixed_steps(rows[:size], options)

    def _decode_in_fixed_steps(self, rows: Sequence[Row], options: GenerationOptions) -> list[list[int]]:
        model, device, limit = self._model, self._model.device, options.max_new_tokens
        tree = PrefixTree(rows)
        kv_cache: KVCache = {}
        hidden, positions = self._prefill(tree, kv_cache)
        attend = FixedAttention(tree, kv_cache, limit - 1, model.text_config.num_attention_heads)
        sampler = Sampler(rows, options, device)
        self._assign([row.blend for row in rows])
        # A step reads and writes only these tensors, and in place.
        latest = sampler.pick(model.family.logits(hidden), slice(None), 0)
        outputs = latest[:, None].repeat(1, limit)
        number = latest.new_zeros(1)
        row_numbers = torch.arange(len(rows), device=device)

        def step() -> None:
            attend.advance()
            states = self._forward(latest[None], positions.add_(1), [], attend)
            latest.copy_(sampler.pick(model.family.logits(states), row_numbers, number.add_(1)))
            outputs.index_copy_(1, number, latest[:, None])

        stops = on_device(model.chat.stops, device, torch.long)
        take_step: Callable[[], None] = step
        for done in range(1, limit):
            # The only wait for the device. Columns that are still to come hold the first token.
            if done % _STEPS_UNSEEN == 1 and torch.isin(outputs, stops).any(1).all():
                break
            if done == 1 and self.decoding == Decoding.REPLAYED and limit > _MIN_REPLAYED:
                take_step = fixed_steps.capture(step, device)
            else:
                take_step()
        ends = set(model.chat.stops)
        return [list(takewhile_inclusive(lambda token: token not in ends, row)) for row in outputs.tolist()]

    def _decode_eagerly(self, rows: Sequence[Row], options: GenerationOptions) -> list[list[int]]:
        model, device = self._model, self._model.device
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
            self._assign([rows[row].blend for row, tokens in zip(batch, inputs, strict=True) for _ in tokens])
            hidden = self._forward(on_device([list(chain(*inputs))], device), positions, [], attend)
            picked = sampler.pick(lm_head(hidden), token_rows, steps + 1).tolist()
            for row, tokens, next_tokens in zip(batch, inputs, split_into(picked, lengths), strict=True):
                for token, next_token in zip(tokens, next_tokens, strict=True):
                    # A prediction counts only while each draft token before it is the one that the model picked.
                    if token != outputs[row][-1] or not is_unfinished(row):
                        break
                    outputs[row].append(next_token)
        return outputs
