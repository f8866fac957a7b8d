"""Inference on padded batches, by transformers' own `forward` and `generate`."""

from collections import ChainMap
from collections.abc import Sequence

import torch
from torch import Tensor

from trainables.distributed.ranks import Ranks
from trainables.models.collator import Row
from trainables.models.inference.base import GenerationOptions, Inference, Sampler


class PlainInference(Inference):
    def states(self, rows: Sequence[Row]) -> Tensor:
        model = self._model
        self._require_one_blend()
        all_rows = [*rows, *self._filler_rows(rows)]
        examples = [row.example for row in all_rows]
        keys = model.collator.group_keys(examples)
        by_row: dict[int, Tensor] = {}
        for group in sorted(model.collator.groups(examples), key=lambda group: keys[group[0]]):
            batch = [all_rows[index] for index in group]
            inputs = model.collator.collate([row.example for row in batch], [row.ids for row in batch])
            hidden = model.family.states(inputs)  # [rows, width, hidden]
            spans = [range(row.prompt_length - 1, len(row.ids)) for row in batch]
            # One gather, since each slice would cost a full tensor of zeros in the backward pass.
            indices = [row * hidden.shape[1] + column for row, span in enumerate(spans) for column in span]
            answers = hidden.flatten(0, 1)[torch.tensor(indices, device=model.device)]
            by_row.update(zip(group, answers.split(list(map(len, spans))), strict=True))
        # A filler adds no state, but the backward pass has to go through it too.
        return torch.cat([states if i < len(rows) else states[:0] for i, states in sorted(by_row.items())])

    def _require_one_blend(self) -> None:
        if len(self._model.adapters.product.blends) > 1:
            raise ValueError("The rows of a padded batch cannot meet different adapters.")

    def _filler_rows(self, rows: Sequence[Row]) -> list[Row]:
        """Return, in lockstep, another rank's row for each pass which that rank makes and this one would not."""
        if self._model.collator.takes_any_batch:
            return []
        examples = [row.example for row in rows]
        by_group = dict(zip(self._model.collator.group_keys(examples), examples, strict=True))
        of_all_ranks = ChainMap(*self._model.gather_in_lockstep(by_group))
        fillers = [example for key, example in of_all_ranks.items() if key not in by_group]
        return self._model.collator.rows(fillers, with_answer=True)

    def _schedule(self, rows: Sequence[Row]) -> tuple[list[int], list[int]]:
        def cost(row: Row) -> int:
            images = (self._model.image_features.base[picture] for picture in row.pictures.values())
            return len(row.ids) + sum(map(self._model.family.cache_beyond_ids, images))

        longest_first = sorted(range(len(rows)), key=lambda index: -len(rows[index].ids))
        return longest_first, [cost(rows[index]) for index in longest_first]

    def _generate_batch(self, rows: Sequence[Row], options: GenerationOptions, size: int) -> list[list[int]]:
        self._require_one_blend()
        ranks = Ranks.current() if self._model.in_lockstep else Ranks()
        rows = rows[: size * ranks.size]
        # A rank that gets no row repeats the first, to keep in step with the others.
        return ranks.map(lambda share: self._generate_padded(share or rows[:1], options), rows)

    def _generate_padded(self, rows: Sequence[Row], options: GenerationOptions) -> list[list[int]]:
        model = self._model
        inputs = model.collator.collate([row.example for row in rows], [row.ids for row in rows], side="left")
        width = inputs["input_ids"].shape[1]
        sampler = Sampler(rows, options, model.device)

        def force_sampled_token(ids: Tensor, logits: Tensor) -> Tensor:
            tokens = sampler.pick(logits, slice(None), ids.shape[1] - width)
            return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1.0)

        output = model.network.generate(
            **inputs,
            max_new_tokens=options.max_new_tokens,
            logits_processor=[force_sampled_token] if options.temperature else [],
            synced_gpus=model.in_lockstep,
        )
        return output[:, width:].tolist()
