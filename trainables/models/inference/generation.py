"""Answers probes in batches that fit into memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trainables.distributed.ranks import Ranks
from trainables.example import Example
from trainables.keys import rng_for
from trainables.models.inference.attention import Packed, Store
from trainables.models.inference.decoding import Decoding
from trainables.models.inference.packing import Row, Tree, in_order, runs
from trainables.models.inference.speculative import Drafter
from trainables.models.memory import cache_room

if TYPE_CHECKING:
    from trainables.models.model import Model

_MOST_ROWS = 512
_TOKENS_A_PASS = {"cpu": 2048, "cuda": 16384}  # of prompts. On a CPU, longer passes fall out of its caches.
# A pass over fewer tokens than these waits on reading the weights, so guesses fill it at little cost.
_CHEAP_TOKENS = {"cpu": 32, "cuda": 256}
_KEPT_SHARE = 0.75  # finished rows are retired once no more than this share goes on


class Generation:
    """At a temperature, an answer's random numbers come from its example's id, whatever batch it is in."""

    def __init__(self, model: Model, max_new_tokens: int, temperature: float, drafter: Drafter) -> None:
        self._model, self._steps, self._temperature = model, max_new_tokens, temperature
        self._drafter = drafter
        config = model.network.config.get_text_config()
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        per_token = 2 * config.num_hidden_layers * heads * width * model.network.dtype.itemsize
        self._room = min(model.of_ranks_in_lockstep(cache_room(model.network))) // per_token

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
        packs = model.packs(rows, self._steps) and not model.in_lockstep
        outputs = [list[int]()] * len(own)
        for group in model.passes(own):
            order, costs = self._ordered([rows[at] for at in group], packs)
            order, limit = [group[at] for at in order], most or _MOST_ROWS
            while order:
                size = self._fitting(len(rows[order[0]].ids), costs[:limit])
                if model.in_lockstep:
                    work = partial(self._synced_batch, [(own[at], rows[at]) for at in order])
                else:
                    work = partial(self._batch, [(own[at], rows[at]) for at in order[:size]], packs)
                tokens, fitted = model.backing_off(work, size)
                for at, new in zip(order, tokens, strict=False):
                    outputs[at] = rows[at].ids[rows[at].prompt :] + new
                order, costs = order[len(tokens) :], costs[len(tokens) :]
                limit = fitted if fitted < size else limit
        texts = dict(zip(distinct, map(model.chat.decode, outputs), strict=True))
        return [texts[question] for question in asked]

    def _ordered(self, rows: list[Row], packs: bool) -> tuple[list[int], list[int]]:
        """The rows' order, and the tokens of cache that each adds to a batch."""
        if packs:
            order, common = in_order(rows)
            return order, [len(rows[at].ids) - shared for at, shared in zip(order, common, strict=True)]
        order = sorted(range(len(rows)), key=lambda at: -len(rows[at].ids))
        family, plain = self._model.family, self._model.image_features.plain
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
        return (self._packed if packs else self._padded)(examples, rows, luck)

    def _synced_batch(self, pairs: list[tuple[Example, Row]], size: int) -> list[list[int]]:
        """Each rank answers `size` of the first pairs. One that is dealt none repeats another's, to keep in step."""
        ranks = Ranks.current()

        def answer(share: list[tuple[Example, Row]]) -> list[list[int]]:
            return self._batch(share or pairs[:1], False, size)

        return ranks.map(answer, pairs[: size * ranks.size])

    def _picked(
        self, logits: Tensor, luck: Tensor | None, rows: Tensor | slice, steps: Tensor | int
    ) -> Tensor:
        if luck is None:
            return logits.argmax(-1)
        below = (logits.float() / self._temperature).softmax(-1).cumsum(-1) < luck[rows, steps][:, None]
        return below.sum(-1).clamp(max=logits.shape[-1] - 1)

    def _padded(
        self, examples: Sequence[Example], rows: Sequence[Row], luck: Tensor | None
    ) -> list[list[int]]:
        inputs = self._model.inputs(examples, [row.ids for row in rows], pad_left=True)
        width = inputs["input_ids"].shape[1]

        def sampled(ids: Tensor, logits: Tensor) -> Tensor:
            picked = self._picked(logits, luck, slice(None), ids.shape[1] - width)
            return torch.zeros_like(logits).scatter_(1, picked[:, None], 1.0)

        output = self._model.network.generate(
            **inputs,
            max_new_tokens=self._steps,
            logits_processor=[] if luck is None else [sampled],
            synced_gpus=self._model.in_lockstep,
        )
        return list(output[:, width:].tolist())

    def _read(self, tree: Tree, store: Store) -> tuple[Tensor, Tensor]:
        """Fill the store with the prompts. Returns the hidden state and the position of each one's last token."""
        model, device = self._model, self._model.device
        last, lasts, places = torch.tensor([leaf.places[-1] for leaf in tree.leaves], device=device), [], []
        for run in runs(tree.segments, _TOKENS_A_PASS.get(device.type, 2048)):
            positions = model.positions(tree, run)
            layout = Packed(run, device, store, tree.size)
            hidden = model.line(tree.ids(run), positions, tree.pictures(run), layout)
            own = last[(last >= run[0].offset) & (last < run[-1].places.stop)].sort().values - run[0].offset
            lasts.append(hidden[own])
            places.append(positions[..., own])
        rank = last.argsort().argsort()
        return torch.cat(lasts)[rank], torch.cat(places, -1)[..., rank]

    def _packed(
        self, examples: Sequence[Example], rows: Sequence[Row], luck: Tensor | None
    ) -> list[list[int]]:
        model, tree, device = self._model, Tree(rows), self._model.device
        store: Store = {}
        hidden, positions = self._read(tree, store)
        decoding = Decoding(tree, store, self._steps - 1, device)
        head, stops = model.network.get_output_embeddings(), set(model.chat.stops)
        outputs = [[token] for token in self._picked(head(hidden), luck, slice(None), 0).tolist()]
        texts = (model.chat.tokens(example) for example in examples)
        held = [(said, text.answer[text.given : -1]) for said, text in zip(outputs, texts, strict=True)]

        def goes_on(said: list[int]) -> bool:
            return said[-1] not in stops and len(said) < self._steps

        while going := [at for at, (said, _) in enumerate(held) if goes_on(said)]:
            if len(going) <= _KEPT_SHARE * len(held):
                decoding.keep(kept := torch.tensor(going, device=device))
                held = [held[at] for at in going]
                positions, luck = positions[..., kept], None if luck is None else luck[kept]
            spare = _CHEAP_TOKENS.get(device.type, 0) // len(going) - 1
            fed = [self._fed(said, expected, spare) if goes_on(said) else [] for said, expected in held]
            owners, steps = decoding.advance([len(said) - 1 for said, _ in held], list(map(len, fed)))
            hidden = model.line(list(chain(*fed)), positions[..., owners] + 1 + steps, [], decoding)
            picked = iter(self._picked(head(hidden), luck, owners, steps + 1).tolist())
            for (said, _), own in zip(held, fed, strict=True):
                for token, following in zip(own, list(islice(picked, len(own))), strict=True):
                    if token != said[-1] or not goes_on(said):
                        break
                    said.append(following)
        return outputs

    def _fed(self, said: list[int], expected: list[int], spare: int) -> list[int]:
        """A row's last token, and a guess at those that follow."""
        most = min(spare, self._steps - 1 - len(said))
        return said[-1:] + (self._drafter.following(said, expected, most) if most > 0 else [])
