"""The one model interface: encode an example, give its answer's hidden states and log-probabilities, generate."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from trainables.errors import InputError, suggest
from trainables.example import Example
from trainables.models.adapters import Adapters
from trainables.models.chat import Chat
from trainables.models.families import Family
from trainables.models.features import Eyes
from trainables.models.shards import Shards, loading_in_parts
from trainables.models.source import Source
from trainables.strategy import Strategy

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_GENERATION_MEMORY = 2**31  # bytes of attention cache for one batch of probes
_LARGEST_BATCH = 128


class Model:
    def __init__(self, family: Family, name: str, features: Path | None = None) -> None:
        self.name, self.family = name, family
        self.network = network = family.network.eval().requires_grad_(False)
        self.chat = Chat(family.processor, family.rewrite)
        self.adapters = Adapters(family)
        self.eyes = Eyes(family, self.adapters, features)
        self.gradient_checkpointing = False
        self._blocks = [
            module for module in network.modules() if isinstance(module, GradientCheckpointingLayer)
        ]
        self._placeholder = family.processor.tokenizer.encode(family.placeholder, add_special_tokens=False)
        self._text_config = network.config.get_text_config()
        # A checkpoint's own sampling settings and penalties would otherwise reach every answer.
        network.generation_config = transformers.GenerationConfig(
            do_sample=False, eos_token_id=self.chat.stops, pad_token_id=self.chat.pad
        )

    @classmethod
    def load(
        cls,
        source: Source,
        features_root: Path | None = None,
        device: str = "cpu",
        strategy: Strategy | None = None,
    ) -> "Model":
        kind, dtype, strategy = source.family_class(), _DTYPES[source.dtype], strategy or Strategy()
        in_parts = strategy.zero_stage == 3
        with loading_in_parts(dtype, torch.device(device), strategy.offload) if in_parts else nullcontext():
            network, processor = kind.load(source.folder(), dtype, source.trust_remote_code)
        if in_parts:
            Shards(network, torch.device(device))
        for option in source.image_processor:
            if not hasattr(processor.image_processor, option):
                known = processor.image_processor.to_dict()
                raise InputError(
                    f"{source.name} has no image_processor option '{option}'. {suggest(option, known)}"
                )
        if source.image_processor:
            options = processor.image_processor.to_dict() | source.image_processor
            processor.image_processor = type(processor.image_processor).from_dict(options)
        model = cls(
            kind(network.to(device), processor), source.name, features_root and features_root / source.key
        )
        # Without it, the backward pass would keep every gathered block.
        model.gradient_checkpointing = strategy.gradient_checkpointing or in_parts
        return model

    @property
    def device(self) -> torch.device:
        return self.network.device

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        """The tokens of the prompt, with each image's in place, and of the answer."""
        tokens, pictures, width = self.chat.tokens(example), list(example.pictures), len(self._placeholder)
        prompt, position, after_image = [], 0, False
        while position < len(tokens.prompt):
            if is_image := tokens.prompt[position : position + width] == self._placeholder:
                prompt += self.family.image_ids(self.eyes.plain[pictures.pop(0)], after_image)
            else:
                prompt.append(tokens.prompt[position])
            position, after_image = position + (width if is_image else 1), is_image
        length, limit = len(prompt) + len(tokens.answer), self._text_config.max_position_embeddings
        if length > limit:
            raise InputError(f"{example.id} takes {length} tokens, and {self.name} has room for {limit}.")
        return prompt, tokens.answer

    def check(self, examples: Iterable[Example], max_new_tokens: int) -> None:
        """Fail, by name, on an example that training or generation would cut short."""
        for example in examples:
            if (length := len(self.encode(example)[1])) > max_new_tokens:
                raise InputError(
                    f"The answer to {example.id} takes {length} tokens of {self.name}, so probes could not "
                    f"repeat it. Raise benchmark.max_new_tokens, which is {max_new_tokens}."
                )

    def states(self, examples: Sequence[Example], block: int | None = None) -> Tensor:
        """The last hidden states, or a decoder block's output, at each answer position, row after row."""
        encoded = [self.encode(example) for example in examples]
        at_answers: dict[int, Tensor] = {}
        with nullcontext() if block is None else self.family.ending_at(block), self._checkpointed():
            for rows in self.passes(examples):
                tokens = [encoded[row][0] + encoded[row][1][:-1] for row in rows]
                hidden = self.family.states(self.inputs([examples[row] for row in rows], tokens))
                # One gather, since each slice would cost a whole tensor of zeros in the backward pass.
                places = [
                    index * hidden.shape[1] + position
                    for index, row in enumerate(rows)
                    for position in range(len(encoded[row][0]) - 1, len(tokens[index]))
                ]
                picked = hidden.flatten(0, 1)[torch.tensor(places, device=self.device)]
                at_answers.update(
                    zip(rows, picked.split([len(encoded[row][1]) for row in rows]), strict=True)
                )
        return torch.cat([at_answers[row] for row in range(len(examples))])

    def log_probs(self, examples: Sequence[Example]) -> Tensor:
        """The next-token distribution at each answer position, row after row: [answer tokens, vocabulary]."""
        return self.predictions(self.states(examples))

    def predictions(self, states: Tensor) -> Tensor:
        return self.network.get_output_embeddings()(states).float().log_softmax(-1)

    @torch.no_grad()
    def generate(
        self, examples: Sequence[Example], max_new_tokens: int, batch_size: int | None = None
    ) -> list[str]:
        """Greedy answers, in the examples' order."""
        prompts = [self.encode(example)[0] for example in examples]
        answers = [""] * len(examples)
        for order in self.passes(examples):
            order.sort(key=lambda row: -len(prompts[row]))
            while order:
                longest = examples[order[0]], len(prompts[order[0]]) + max_new_tokens
                size = batch_size or self._batch_size(*longest)
                rows, order = order[:size], order[size:]
                inputs = self.inputs([examples[r] for r in rows], [prompts[r] for r in rows], pad_left=True)
                output = self.network.generate(**inputs, max_new_tokens=max_new_tokens)
                for row, ids in zip(rows, output[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
                    answers[row] = self.chat.decode(ids)
        return answers

    def passes(self, examples: Sequence[Example]) -> list[list[int]]:
        """The examples' indices, in groups that can share a forward pass."""
        groups = defaultdict(list)
        for row, example in enumerate(examples):
            groups[self.family.mixes_image_counts or len(example.pictures)].append(row)
        return list(groups.values())

    def inputs(
        self, examples: Sequence[Example], rows: list[list[int]], pad_left: bool = False
    ) -> dict[str, Any]:
        """The keywords of one forward pass over these rows of tokens, with the examples' images."""
        width = max(map(len, rows))

        def padded(values: list[list[int]], filler: int) -> Tensor:
            gaps = ([filler] * (width - len(row)) for row in values)
            lines = [gap + row if pad_left else row + gap for row, gap in zip(values, gaps, strict=True)]
            return torch.tensor(lines, device=self.device)

        ids = padded(rows, self.chat.pad)
        seen = self.eyes.see(picture for example in examples for picture in example.pictures)
        images = [[seen[picture] for picture in example.pictures] for example in examples]
        mask = padded([[1] * len(row) for row in rows], 0)
        return {"input_ids": ids, "attention_mask": mask, **self.family.image_inputs(ids, images)}

    def _batch_size(self, example: Example, length: int) -> int:
        config = self._text_config
        length += sum(self.family.cache_beyond_ids(self.eyes.plain[picture]) for picture in example.pictures)
        width = config.hidden_size * getattr(config, "num_key_value_heads", config.num_attention_heads)
        per_token = (
            2 * config.num_hidden_layers * width // config.num_attention_heads * self.network.dtype.itemsize
        )
        return max(1, min(_LARGEST_BATCH, _GENERATION_MEMORY // (per_token * length)))

    @contextmanager
    def _checkpointed(self) -> Iterator[None]:
        # A block recomputes only in training mode. The flag goes on the blocks alone, so their dropout stays off.
        blocks = self._blocks if self.gradient_checkpointing and torch.is_grad_enabled() else []
        for block in blocks:
            block.training = block.gradient_checkpointing = True
            block._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)
        try:
            yield
        finally:
            for block in blocks:
                block.training = block.gradient_checkpointing = False
