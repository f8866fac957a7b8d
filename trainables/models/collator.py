"""Turns examples into rows of tokens, with the tokens of their images, and rows into padded batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from more_itertools import map_reduce
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainables.data.pictures import Picture
from trainables.errors import InputError
from trainables.example import Example
from trainables.models.cache.image_features import ImageFeatures
from trainables.models.chat import Chat
from trainables.models.families import Family


@dataclass
class Row:
    """The tokens that the model reads for one example: the prompt, then some of the answer."""

    example: Example
    ids: list[int]
    prompt_length: int
    pictures: dict[int, Picture]  # by the index of the image's first token


def pad(rows: Sequence[Sequence[int]], value: int, device: torch.device, side: str = "right") -> Tensor:
    """Return rows of unequal length as one tensor: [rows, longest row]."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side).to(device)


class Collator:
    def __init__(self, family: Family, chat: Chat, features: ImageFeatures, model_name: str) -> None:
        self._family = family
        self._chat = chat
        self._features = features
        self._name = model_name
        self._placeholder = family.processor.tokenizer.encode(family.placeholder, add_special_tokens=False)
        self._image_ids = lru_cache(2**12)(
            lambda picture, after_image: family.image_ids(features.base[picture], after_image)
        )

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        """Return the tokens of the prompt, with those of each image in place, and the tokens of the answer."""
        row = self._row(example, with_answer=False)
        return row.ids[: row.prompt_length], self._chat.tokens(example).answer

    def rows(self, examples: Sequence[Example], with_answer: bool) -> list[Row]:
        """Return each prompt followed by its answer up to the end token, or else by the answer's given part."""
        self._features.prepare(picture for example in examples for picture in example.pictures)
        return [self._row(example, with_answer) for example in examples]

    def _row(self, example: Example, with_answer: bool) -> Row:
        tokens = self._chat.tokens(example)
        prompt: list[int] = []
        pictures: dict[int, Picture] = {}
        index = 0
        after_image = False
        while index < len(tokens.prompt):
            is_image = tokens.prompt[index : index + len(self._placeholder)] == self._placeholder
            if is_image:
                picture = pictures[len(prompt)] = example.pictures[len(pictures)]
                prompt += self._image_ids(picture, after_image)
            else:
                prompt.append(tokens.prompt[index])
            index += len(self._placeholder) if is_image else 1
            after_image = is_image
        length = len(prompt) + len(tokens.answer)
        limit = self._family.network.config.get_text_config().max_position_embeddings
        if length > limit:
            raise InputError(f"{example.id} takes {length} tokens, and {self._name} has room for {limit}.")
        answer = tokens.answer[:-1] if with_answer else tokens.answer[: tokens.given]
        return Row(example, prompt + answer, len(prompt), pictures)

    def check(self, examples: Sequence[Example], max_new_tokens: int) -> None:
        """Raise an error that names any example which training or generation would cut short."""
        self._features.prepare(picture for example in examples for picture in example.pictures)
        for example in examples:
            _, answer = self.encode(example)
            if len(answer) > max_new_tokens:
                raise InputError(
                    f"The answer to {example.id} takes {len(answer)} tokens of {self._name}, so probes could not "
                    f"repeat it. Raise benchmark.max_new_tokens, which is {max_new_tokens}."
                )

    def groups(self, examples: Sequence[Example]) -> list[list[int]]:
        """Return the examples' indices, in groups that can share a batch."""
        keys = [0 if self._family.mixes_image_counts else len(example.pictures) for example in examples]
        return list(map_reduce(range(len(examples)), keys.__getitem__).values())

    def collate(
        self, examples: Sequence[Example], rows: list[list[int]], side: str = "right"
    ) -> dict[str, Any]:
        """Return the keywords of a forward pass over these tokens, padded on `side`, and the examples' images."""
        device = self._family.network.device
        ids = pad(rows, self._chat.pad, device, side)
        mask = pad([[1] * len(row) for row in rows], 0, device, side)
        images = self._features.encode_images([example.pictures for example in examples])
        return {"input_ids": ids, "attention_mask": mask, **self._family.image_inputs(ids, images)}
