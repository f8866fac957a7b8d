"""The one model interface: encode an example, give its answer's log-probabilities, generate."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from trainables.data.pictures import Picture
from trainables.errors import InputError, suggest
from trainables.example import Example
from trainables.models.adapters import Adapters
from trainables.models.chat import Chat
from trainables.models.families import families
from trainables.models.features import FeatureCache, Seen
from trainables.models.source import Source

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_GENERATION_MEMORY = 2**31  # bytes of attention cache for one batch of probes
_LARGEST_BATCH = 128


class Model:
    def __init__(self, network: Any, processor: Any, name: str, features: Path | None = None) -> None:
        self.name = name
        self.network = network.eval().requires_grad_(False)
        self.family = families()[network.config.model_type](network, processor)
        self.chat = Chat(processor)
        self.adapters = Adapters(network, self.family.language_model)
        self._features = FeatureCache(self._see, features)
        self._placeholder = processor.tokenizer.encode(self.family.placeholder, add_special_tokens=False)
        self._text_config = network.config.get_text_config()
        # A checkpoint's own sampling settings and penalties would otherwise reach every answer.
        network.generation_config = transformers.GenerationConfig(
            do_sample=False, eos_token_id=self.chat.stops, pad_token_id=self.chat.pad
        )

    @classmethod
    def load(cls, source: Source, features_root: Path | None = None, device: str = "cpu") -> "Model":
        folder = source.folder()
        processor = transformers.AutoProcessor.from_pretrained(folder)
        for option in source.image_processor:
            if not hasattr(processor.image_processor, option):
                known = processor.image_processor.to_dict()
                raise InputError(
                    f"{source.name} has no image_processor option '{option}'. {suggest(option, known)}"
                )
        if source.image_processor:
            options = processor.image_processor.to_dict() | source.image_processor
            processor.image_processor = type(processor.image_processor).from_dict(options)
        network = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=_DTYPES[source.dtype]
        )
        return cls(network.to(device), processor, source.name, features_root and features_root / source.key)

    @property
    def device(self) -> torch.device:
        return self.network.device

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        """The tokens of the prompt, with each image's in place, and of the answer."""
        tokens, pictures, width = self.chat.tokens(example), list(example.pictures), len(self._placeholder)
        prompt, position = [], 0
        while position < len(tokens.prompt):
            if tokens.prompt[position : position + width] == self._placeholder:
                prompt += self._features[pictures.pop(0)]["ids"].tolist()
                position += width
            else:
                prompt.append(tokens.prompt[position])
                position += 1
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

    def log_probs(self, examples: Sequence[Example]) -> Tensor:
        """The next-token distribution at each answer position, row after row: [answer tokens, vocabulary]."""
        encoded = [self.encode(example) for example in examples]
        inputs = self._inputs(examples, [prompt + answer[:-1] for prompt, answer in encoded], pad_left=False)
        hidden = self.network.model(**inputs, use_cache=False).last_hidden_state
        at_answers = [hidden[row, len(p) - 1 : len(p) + len(a) - 1] for row, (p, a) in enumerate(encoded)]
        return self.network.get_output_embeddings()(torch.cat(at_answers)).float().log_softmax(-1)

    @torch.no_grad()
    def generate(
        self, examples: Sequence[Example], max_new_tokens: int, batch_size: int | None = None
    ) -> list[str]:
        """Greedy answers, in the examples' order."""
        prompts = [self.encode(example)[0] for example in examples]
        order = sorted(range(len(examples)), key=lambda row: -len(prompts[row]))
        answers = [""] * len(examples)
        while order:
            size = batch_size or self._batch_size(len(prompts[order[0]]) + max_new_tokens)
            rows, order = order[:size], order[size:]
            inputs = self._inputs([examples[r] for r in rows], [prompts[r] for r in rows], pad_left=True)
            output = self.network.generate(**inputs, max_new_tokens=max_new_tokens)
            for row, ids in zip(rows, output[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
                answers[row] = self.chat.decode(ids)
        return answers

    def _batch_size(self, length: int) -> int:
        config = self._text_config
        per_token = 2 * config.num_hidden_layers * config.hidden_size * self.network.dtype.itemsize
        return max(1, min(_LARGEST_BATCH, _GENERATION_MEMORY // (per_token * length)))

    def _inputs(self, examples: Sequence[Example], rows: list[list[int]], pad_left: bool) -> dict[str, Any]:
        width = max(map(len, rows))

        def padded(values: list[list[int]], filler: int) -> Tensor:
            gaps = ([filler] * (width - len(row)) for row in values)
            lines = [gap + row if pad_left else row + gap for row, gap in zip(values, gaps, strict=True)]
            return torch.tensor(lines, device=self.device)

        ids = padded(rows, self.chat.pad)
        images = [[self._features[picture] for picture in example.pictures] for example in examples]
        mask = padded([[1] * len(row) for row in rows], 0)
        return {"input_ids": ids, "attention_mask": mask, **self.family.image_inputs(ids, images)}

    @torch.no_grad()
    def _see(self, picture: Picture) -> Seen:
        # One image at a time, so that its features do not depend on which others were wanted with it.
        seen = self.family.see(self.family.process(picture.load()))
        return {name: tensor.cpu().contiguous().clone() for name, tensor in seen.items()}
