"""Turns examples into rows of tokens, with the tokens of their images, and rows into padded batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from more_itertools import map_reduce
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainables.data.pictures import BLANK, Picture
from trainables.errors import InputError
from trainables.example import Example
from trainables.models.cache.image_features import ImageFeatures
from trainables.models.chat import Chat
from trainables.models.families import Family
from trainables.models.families.modes import RunMode


@dataclass
class Row:
    """The tokens that the model reads for one example: the prompt, then some of the answer."""

    example: Example
    ids: list[int]
    prompt_length: int
    pictures: dict[int, Picture]  # by the index of the image's first token
    blend: int = 0  # which of its pass's models it meets


def pad(rows: Sequence[Sequence[int]], value: int, device: torch.device, side: str = "right") -> Tensor:
    """Return rows of unequal length as one tensor: [rows, longest row]."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side).to(
        device, non_blocking=True
    )


def context_length(network: Any) -> float:
    """Return the most tokens that a prompt and its answer may have together."""
    return getattr(network.config.get_text_config(), "max_position_embeddings", math.inf)


class Collator:
    """Puts each image's tokens in place of its placeholder, and brings the image in as its features."""

    def __init__(self, family: Family, chat: Chat, features: ImageFeatures, model_name: str) -> None:
        self._family = family
        self._chat = chat
        self._features = features
        self._name = model_name
        self.max_tokens = context_length(family.network)
        self._image_ids = lru_cache(2**12)(
            lambda picture, after_image: family.image_ids(features.base[picture], after_image)
        )

    @cached_property
    def _placeholder(self) -> list[int]:
        return self._family.processor.tokenizer.encode(self._family.placeholder, add_special_tokens=False)

    def _prepare(self, examples: Sequence[Example]) -> None:
        self._features.prepare(picture for example in examples for picture in example.pictures)

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        """Return the tokens of the prompt, with those of each image in place, and the tokens of the answer."""
        row = self._row(example, with_answer=False)
        return row.ids[: row.prompt_length], self._chat.tokens(example).answer

    def rows(self, examples: Sequence[Example], with_answer: bool) -> list[Row]:
        """Return each prompt followed by its answer up to the end token, or else by the answer's given part."""
        self._prepare(examples)
        return [self._row(example, with_answer) for example in examples]

    def _prompt(self, example: Example) -> tuple[list[int], dict[int, Picture]]:
        tokens = self._chat.tokens(example)
        if not example.pictures:
            return tokens.prompt, {}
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
        return prompt, pictures

    def _row(self, example: Example, with_answer: bool) -> Row:
        tokens = self._chat.tokens(example)
        prompt, pictures = self._prompt(example)
        length = len(prompt) + len(tokens.answer)
        if length > self.max_tokens:
            room = self.max_tokens
            raise InputError(f"{example.id} takes {length} tokens, and {self._name} has room for {room}.")
        answer = tokens.answer[:-1] if with_answer else tokens.answer[: tokens.given]
        return Row(example, prompt + answer, len(prompt), pictures)

    def check(self, examples: Sequence[Example], max_new_tokens: int) -> None:
        """Raise an error that names any example which training or generation would cut short."""
        self._prepare(examples)
        for example in examples:
            _, answer = self.encode(example)
            if len(answer) > max_new_tokens:
                raise InputError(
                    f"The answer to {example.id} takes {len(answer)} tokens of {self._name}, so probes could not "
                    f"repeat it. Raise benchmark.max_new_tokens, which is {max_new_tokens}."
                )

    @property
    def takes_any_batch(self) -> bool:
        return self._family.mixes_image_counts

    def group_keys(self, examples: Sequence[Example]) -> list[int]:
        """Return a number for each example, which is the same for those that can share a batch."""
        return [0 if self.takes_any_batch else len(example.pictures) for example in examples]

    def groups(self, examples: Sequence[Example]) -> list[list[int]]:
        """Return the examples' indices, in groups that can share a batch."""
        keys = self.group_keys(examples)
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


class ProcessorCollator(Collator):
    """The general way: the processor makes each prompt's tokens, and each batch's pixels."""

    def __init__(
        self, family: Family, chat: Chat, features: ImageFeatures, model_name: str, way: RunMode
    ) -> None:
        super().__init__(family, chat, features, model_name)
        self._way = way
        self._prompt_ids = lru_cache(2**13)(lambda example: chat.processed([example])["input_ids"][0])

    def _prepare(self, examples: Sequence[Example]) -> None:
        """No features are cached."""

    def _prompt(self, example: Example) -> tuple[list[int], dict[int, Picture]]:
        if example.goes_on:  # the processor makes only whole turns, and such a row has no image
            return self._chat.tokens(example).prompt, {}
        question = Example("", example.pictures, example.prompt, history=example.history)
        return self._prompt_ids(question).tolist(), {}

    @property
    def takes_any_batch(self) -> bool:
        return self._way == RunMode.TOGETHER

    def group_keys(self, examples: Sequence[Example]) -> list[int]:
        return list(range(len(examples))) if self._way == RunMode.ALONE else super().group_keys(examples)

    @cached_property
    def _per_token(self) -> set[str]:
        """The names of the processor's tensors that have an entry for each token, and so grow with the prompt."""
        pictures = (BLANK,) if self._family.sees_images else ()
        short, long = (self._chat.processed([Example("", pictures, text)]) for text in ("a", "a, b or c"))
        tensors = [name for name in short if torch.is_tensor(short[name])]
        return {name for name in tensors if short[name].shape[1:2] != long[name].shape[1:2]}

    def collate(
        self, examples: Sequence[Example], rows: list[list[int]], side: str = "right"
    ) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        per_token: dict[str, dict[int, Tensor]] = {}
        # Many processors refuse a batch in which only some rows have images.
        for group in map_reduce(range(len(examples)), lambda index: bool(examples[index].pictures)).values():
            processed = self._chat.processed([examples[index] for index in group])
            mask = processed.get("attention_mask", torch.ones_like(processed["input_ids"])).bool()
            processed.pop("labels", None)  # some processors add them
            for name, value in processed.items():
                if name in self._per_token:
                    for index, padded, kept in zip(group, value, mask, strict=True):
                        per_token.setdefault(name, {})[index] = extended(name, padded[kept], len(rows[index]))
                elif examples[group[0]].pictures or name not in inputs:
                    inputs[name] = value
        for name, by_row in per_token.items():
            some = next(iter(by_row.values()))
            tensors = [by_row.get(i, some.new_zeros(len(row), *some.shape[1:])) for i, row in enumerate(rows)]
            inputs[name] = pad_sequence(tensors, batch_first=True, padding_side=side)
        inputs["input_ids"] = pad(rows, self._chat.pad, self._family.network.device, side)
        inputs["attention_mask"] = pad([[1] * len(row) for row in rows], 0, self._family.network.device, side)
        return {name: self._placed(value) for name, value in inputs.items()}

    def _placed(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._placed(item) for item in value]
        return self._family.placed(value) if torch.is_tensor(value) else value


def extended(name: str, entries: Tensor, length: int) -> Tensor:
    """Continue a prompt's entries over its answer, as `generate` does: its tokens are text, and see the same."""
    entries = entries[:length]  # a turn that goes on ends before its prompt would
    further = entries[-1:].expand(length - len(entries), *entries.shape[1:])
    return torch.cat([entries, torch.zeros_like(further) if name.endswith("token_type_ids") else further])
