"""Answers probes in batches that fit into memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trainables.example import Example
from trainables.keys import rng_for
from trainables.models.attention import Packed, Store
from trainables.models.decoding import Decoding
from trainables.models.memory import backing_off, cache_room
from trainables.models.packing import Row, Tree, in_order, runs

if TYPE_CHECKING:
    from trainables.models.model import Model

_MOST_ROWS = 512
_TOKENS_A_PASS = {"cpu": 2048, "cuda": 16384}  # of prompts. On a CPU, longer passes fall out of its caches.
_KEPT_SHARE = 0.75  # finished rows are retired once no more than this share goes on


class Generation:
    """At a temperature, an answer's random numbers come from its example's id, whatever batch it is in."""

    def __init__(self, model: Model, max_new_tokens: int, temperature: float) -> None:
        self._model, self._steps, self._temperature = model, max_new_tokens, temperature
        config = model.network.config.get_text_config()
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        per_token = 2 * config.num_hidden_layers * heads * width * model.network.dtype.itemsize
        self._room = cache_room(model.network) // per_token

    def answers(self, examples: Sequence[Example], most: int | None) -> list[str]:
        model = self._model
        # Greedy answers to the same question are the same.
        asked = [
            replace(e, id=e.id if self._temperature else "", answer=e.answer if e.given else "", spans=())
            for e in examples
        ]
        distinct = dict(zip(asked, examples, strict=True))
        own = list(distinct.values())
        rows = model.rows(own, answered=False)
        packs, outputs = model.packs(rows, self._steps), [list[int]()] * len(own)
        for group in model.passes(own):
            order, costs = self._ordered([rows[at] for at in group], packs)
            order, limit = [group[at] for at in order], most or _MOST_ROWS
            while order:
                size = self._fitting(len(rows[order[0]].ids), costs[:limit])
                work = partial(self._batch, [(own[at], rows[at]) for at in order[:size]], packs)
                tokens, done = backing_off(work, size)
                for at, new in zip(order, tokens, strict=False):
                    outputs[at] = rows[at].ids[rows[at].prompt :] + new
                order, costs, limit = order[done:], costs[done:], done if done < size else limit
        texts = dict(zip(distinct, map(model.chat.decode, outputs), strict=True))
        return [texts[question] for question in asked]

    def _ordered(self, rows: list[Row], packs: bool) -> tuple[list[int], list[int]]:
        """The rows' order, and the tokens of cache that each adds to a batch."""
        if packs:
            order, common = in_order(rows)
            return order, [len(rows[at].ids) - shared for at, shared in zip(order, common, strict=True)]
        order = sorted(range(len(rows)), key=lambda at: -len(rows[at].ids))
        family, plain = self._model.family, self._model.eyes.plain
        beyond = [sum(family.cache_beyond_ids(plain[p]) for p in rows[at].pictures.values()) for at in order]
        return order, [len(rows[at].ids) + more for at, more in zip(order, beyond, strict=True)]

    def _fitting(self, first: int, costs: list[int]) -> int:
        used = max(first, costs[0]) + self._steps
        for count, cost in enumerate(costs[1:], 1):
            if (used := used + cost + self._steps) > self._room:
                return count
        return len(costs)

    def _batch(self, pairs: list[tuple[Example, Row]], packs: bool, size: int) -> list[list[int]]:
        examples, rows = zip(*pairs[:size], strict=True)
        luck = None
        if self._temperature:
            generators = (rng_for("sample", example.id) for example in examples)
            numbers = [[generator.random() for _ in range(self._steps)] for generator in generators]
            luck = torch.tensor(numbers, device=self._model.device)
        return self._packed(rows, luck) if packs else self._padded(examples, rows, luck)

    def _picked(self, logits: Tensor, luck: Tensor | None, step: int) -> Tensor:
        if luck is None:
            return logits.argmax(-1)
        below = (logits.float() / self._temperature).softmax(-1).cumsum(-1) < luck[:, step, None]
        return below.sum(-1).clamp(max=logits.shape[-1] - 1)

    def _padded(
        self, examples: Sequence[Example], rows: Sequence[Row], luck: Tensor | None
    ) -> list[list[int]]:
        inputs = self._model.inputs(examples, [row.ids for row in rows], pad_left=True)
        width = inputs["input_ids"].shape[1]

        def sampled(ids: Tensor, logits: Tensor) -> Tensor:
            picked = self._picked(logits, luck, ids.shape[1] - width)
            return torch.zeros_like(logits).scatter_(1, picked[:, None], 1.0)

        output = self._model.network.generate(
            **inputs, max_new_tokens=self._steps, logits_processor=[] if luck is None else [sampled]
        )
        return list(output[:, width:].tolist())

    def _packed(self, rows: Sequence[Row], luck: Tensor | None) -> list[list[int]]:
        model, tree, device = self._model, Tree(rows), self._model.device
        store: Store = {}
        last, lasts, places = torch.tensor([leaf.places[-1] for leaf in tree.leaves], device=device), [], []
        for run in runs(tree.segments, _TOKENS_A_PASS.get(device.type, 2048)):
            positions = model.positions(tree, run)
            layout = Packed(run, device, store, tree.size)
            hidden = model.line(tree.ids(run), positions, tree.pictures(run), layout)
            own = last[(last >= run[0].offset) & (last < run[-1].places.stop)].sort().values - run[0].offset
            lasts.append(hidden[own])
            places.append(positions[..., own])
        rank = last.argsort().argsort()
        hidden, positions = torch.cat(lasts)[rank], torch.cat(places, -1)[..., rank]

        decoding = Decoding(tree, store, self._steps - 1, device)
        head, stops = model.network.get_output_embeddings(), set(model.chat.stops)
        outputs: list[list[int]] = [[] for _ in rows]
        held = list(outputs)
        for step in range(self._steps):
            tokens = self._picked(head(hidden), luck, step).tolist()
            for output, token in zip(held, tokens, strict=True):
                if not output or output[-1] not in stops:
                    output.append(token)
            going = [at for at, output in enumerate(held) if output[-1] not in stops]
            if not going or step + 1 == self._steps:
                break
            if len(going) <= _KEPT_SHARE * len(held):
                decoding.keep(kept := torch.tensor(going, device=device))
                held, tokens = [held[at] for at in going], [tokens[at] for at in going]
                positions, luck = positions[..., kept], None if luck is None else luck[kept]
            decoding.advance()
            positions = positions + 1
            hidden = model.line(tokens, positions, [], decoding)
        return outputs
