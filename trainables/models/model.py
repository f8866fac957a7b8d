"""The one model interface: encode an example, give its answer's hidden states and log-probabilities, generate."""

import sys
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from trainables.data.pictures import Picture
from trainables.distributed.ranks import Ranks
from trainables.distributed.strategy import Strategy
from trainables.errors import InputError, suggest
from trainables.example import Example
from trainables.models.adapters import Adapters
from trainables.models.cache.image_features import ImageFeatures
from trainables.models.cache.teacher import Teacher
from trainables.models.chat import Chat
from trainables.models.families import Family
from trainables.models.inference.attention import Layout, Packed, accept_layouts
from trainables.models.inference.generation import Generation
from trainables.models.inference.packing import Row, Segment, Tree
from trainables.models.inference.speculative import Drafter
from trainables.models.memory import backing_off
from trainables.models.source import Source
from trainables.models.zero3 import Zero3, zero_init

T = TypeVar("T")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPU_STATES = 700_000  # tokens times width, in one pass


class Model:
    def __init__(
        self, family: Family, name: str, features: Path | None = None, disk: int | None = None
    ) -> None:
        self.name, self.family = name, family
        self.network = network = family.network.eval().requires_grad_(False)
        self.chat = Chat(family.processor, family.rewrite)
        self.adapters = Adapters(family)
        self.image_features = ImageFeatures(family, self.adapters, features, disk)
        self.teacher = Teacher(self, features and features / "teacher")
        self.gradient_checkpointing = False
        self.zero3: Zero3 | None = None
        self.most_rows = sys.maxsize  # of one pass in lockstep
        self.packing = vars(type(family)).get("packs", False) and accept_layouts(
            network.get_submodule(family.language_model)
        )
        self._image_ids = lru_cache(2**12)(
            lambda picture, after: family.image_ids(self.image_features.plain[picture], after)
        )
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
        feature_cache_bytes: int | None = None,
    ) -> "Model":
        kind, dtype, strategy = source.family_class(), _DTYPES[source.dtype], strategy or Strategy()
        in_parts = strategy.zero_stage == 3
        with zero_init(source, dtype, torch.device(device), strategy) if in_parts else nullcontext():
            network, processor = kind.load(source.folder(), dtype, source.trust_remote_code)
        for option in source.image_processor:
            if not hasattr(processor.image_processor, option):
                known = processor.image_processor.to_dict()
                raise InputError(
                    f"{source.name} has no image_processor option '{option}'. {suggest(option, known)}"
                )
        if source.image_processor:
            options = processor.image_processor.to_dict() | source.image_processor
            processor.image_processor = type(processor.image_processor).from_dict(options)
        features = features_root and features_root / source.key
        model = cls(kind(network.to(device), processor), source.name, features, feature_cache_bytes)
        # Without it, the backward pass would keep every gathered block.
        model.gradient_checkpointing = strategy.gradient_checkpointing or in_parts
        model.most_rows = strategy.most_rows or sys.maxsize
        if in_parts:
            model.zero3 = Zero3(model.family, strategy)
        return model

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def input_rules(self) -> list[object]:
        """For the keys of stored results: what earlier versions did not hold fixed in this model's inputs."""
        return [rule for rule in (self.chat.date, self.image_features.image_cap) if rule]

    @property
    def in_lockstep(self) -> bool:
        """Whether a pass needs the other ranks, so that all must make the same passes in the same order."""
        return self.zero3 is not None and not self.zero3.is_gathered and Ranks.current().size > 1

    def of_ranks_in_lockstep(self, value: T) -> list[T]:
        """This value on each rank that has to make the same passes as this one."""
        return Ranks.current().gather(value) if self.in_lockstep else [value]

    def agreed(self, condition: bool) -> bool:
        return all(self.of_ranks_in_lockstep(condition))

    def backing_off(self, work: Callable[[int], T], rows: int) -> tuple[T, int]:
        """What `work` gives with so many rows in a pass, or with as many as fit into memory, and that number."""
        if self.in_lockstep:
            return backing_off(work, min(rows, self.most_rows), in_lockstep=True)
        return backing_off(work, rows)

    def in_passes(
        self, work: Callable[[Sequence[Example]], T], rows: Sequence[Example], most: int
    ) -> Iterator[T]:
        """What `work` gives for each run of `most` rows, or of as many as fit into memory."""

        def first(count: int) -> T:
            return work(rows[:count])

        while rows:
            result, most = self.backing_off(first, min(most, len(rows)))
            rows = rows[most:]
            yield result

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        """The tokens of the prompt, with each image's in place, and of the answer."""
        row = self._row(example, answered=False)
        return row.ids[: row.prompt], self.chat.tokens(example).answer

    def rows(self, examples: Sequence[Example], answered: bool) -> list[Row]:
        """What the model reads: the prompt, and all of the answer but its end, or else the given part of it."""
        self.image_features.prepare(picture for example in examples for picture in example.pictures)
        return [self._row(example, answered) for example in examples]

    def _row(self, example: Example, answered: bool) -> Row:
        tokens, width = self.chat.tokens(example), len(self._placeholder)
        prompt: list[int] = []
        pictures: dict[int, Picture] = {}
        position, after_image = 0, False
        while position < len(tokens.prompt):
            if is_image := tokens.prompt[position : position + width] == self._placeholder:
                picture = pictures[len(prompt)] = example.pictures[len(pictures)]
                prompt += self._image_ids(picture, after_image)
            else:
                prompt.append(tokens.prompt[position])
            position, after_image = position + (width if is_image else 1), is_image
        length, limit = len(prompt) + len(tokens.answer), self._text_config.max_position_embeddings
        if length > limit:
            raise InputError(f"{example.id} takes {length} tokens, and {self.name} has room for {limit}.")
        return Row(prompt + tokens.answer[: -1 if answered else tokens.given], len(prompt), pictures)

    def check(self, examples: Sequence[Example], max_new_tokens: int) -> None:
        """Fail, by name, on an example that training or generation would cut short."""
        self.image_features.prepare(picture for example in examples for picture in example.pictures)
        for example in examples:
            if (length := len(self.encode(example)[1])) > max_new_tokens:
                raise InputError(
                    f"The answer to {example.id} takes {length} tokens of {self.name}, so probes could not "
                    f"repeat it. Raise benchmark.max_new_tokens, which is {max_new_tokens}."
                )

    def states(self, examples: Sequence[Example], block: int | None = None) -> Tensor:
        """The last hidden states, or a decoder block's output, at each answer position, row after row."""
        rows = self.rows(examples, answered=True)
        ending = nullcontext() if block is None else self.family.ending_at(block)
        with ending, self._checkpointed(), self._whole_backward():
            if not self.packs(rows):
                return self._padded_states(examples, rows)
            tree = Tree(rows, share=not self.adapters.dropping)
            run = tree.segments
            hidden = self.line(
                tree.ids(run), self.positions(tree, run), tree.pictures(run), Packed(run, self.device)
            )
        places = [place for row in range(len(rows)) for place in tree.outputs(row)]
        return hidden.index_select(0, torch.tensor(places, device=self.device))

    def _padded_states(self, examples: Sequence[Example], rows: Sequence[Row]) -> Tensor:
        count, fillers = len(examples), self._fillers(examples)
        examples, rows = [*examples, *fillers], [*rows, *self.rows(fillers, answered=True)]
        at_answers: dict[int, Tensor] = {}
        for group in sorted(self.passes(examples), key=lambda group: len(examples[group[0]].pictures)):
            inputs = self.inputs([examples[at] for at in group], [rows[at].ids for at in group])
            hidden = self.family.states(inputs)
            spans = [range(rows[at].prompt - 1, len(rows[at].ids)) for at in group]
            # One gather, since each slice would cost a whole tensor of zeros in the backward pass.
            places = [index * hidden.shape[1] + place for index, span in enumerate(spans) for place in span]
            picked = hidden.flatten(0, 1)[torch.tensor(places, device=self.device)]
            at_answers.update(zip(group, picked.split(list(map(len, spans))), strict=True))
        # A filler adds no state, but the backward pass has to go through it too.
        return torch.cat([at_answers[at][: None if at < count else 0] for at in range(len(examples))])

    def _fillers(self, examples: Sequence[Example]) -> list[Example]:
        """In lockstep, another rank's row for each pass that it makes and this rank would not."""
        if self.family.mixes_image_counts:
            return []
        by_count = {len(example.pictures): example for example in examples}
        everyones = ChainMap(*self.of_ranks_in_lockstep(by_count))
        return [example for count, example in everyones.items() if count not in by_count]

    def default_micro_batch_size(self, batches: Sequence[Sequence[Example]]) -> int:
        """A GPU takes all that fits. A CPU is fastest, and needs least memory, on passes that stay near its caches."""
        rows = self.rows([example for batch in batches for example in batch], answered=True)
        if self.device.type != "cpu" or not rows:
            return sys.maxsize
        return (
            _CPU_STATES * len(rows) // (self._text_config.hidden_size * sum(len(row.ids) for row in rows))
            or 1
        )

    def packs(self, rows: Sequence[Row], more: int = 0) -> bool:
        """Whether these rows, with so many `more` tokens, can stand in one line."""
        window = getattr(self._text_config, "sliding_window", None)
        return bool(self.packing and not (window and any(len(row.ids) + more > window for row in rows)))

    def positions(self, tree: Tree, segments: Sequence[Segment]) -> Tensor:
        parts = []
        for segment in segments:
            row = tree.rows[segment.row]
            whole = self.family.positions(
                row.ids, [self.image_features.plain[p] for p in row.pictures.values()]
            )
            parts.append(whole[..., segment.start : segment.stop])
        return torch.cat(parts, -1).to(self.device)

    def line(self, tokens: list[int], positions: Tensor, pictures: list[Picture], layout: Layout) -> Tensor:
        """The last hidden states of one line of tokens, in which `layout` says who attends to whom."""
        ids, seen = torch.tensor([tokens], device=self.device), self.image_features.encode_images(pictures)
        inputs = {"input_ids": ids, "position_ids": positions, "layout": layout}
        inputs["attention_mask"] = ids.new_ones(1, 1, 1, 1)  # with four axes, transformers builds none
        return self.family.states(inputs | self.family.image_inputs(ids, [[seen[p] for p in pictures]]))[0]

    def log_probs(self, examples: Sequence[Example]) -> Tensor:
        """The next-token distribution at each answer position, row after row: [answer tokens, vocabulary]."""
        return self.predictions(self.states(examples))

    def predictions(self, states: Tensor) -> Tensor:
        return self.network.get_output_embeddings()(states).float().log_softmax(-1)

    @torch.no_grad()
    def generate(
        self,
        examples: Sequence[Example],
        max_new_tokens: int,
        batch_size: int | None = None,
        temperature: float = 0,
        drafter: Drafter | None = None,
    ) -> list[str]:
        """Greedy answers, or at a temperature sampled ones, in the examples' order.

        Under ZeRO-3 all ranks bring the same examples, share the work, and get all the answers.
        """

        def answers(share: Sequence[Example]) -> list[str]:
            generation = Generation(self, max_new_tokens, temperature, drafter or Drafter())
            return generation.answers(share, batch_size)

        if self.zero3 and self.zero3.fits_whole():
            with self.zero3.gathered():
                return Ranks.current().map(answers, examples)
        return answers(examples)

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
        seen = self.image_features.encode_images(
            picture for example in examples for picture in example.pictures
        )
        images = [[seen[picture] for picture in example.pictures] for example in examples]
        mask = padded([[1] * len(row) for row in rows], 0)
        return {"input_ids": ids, "attention_mask": mask, **self.family.image_inputs(ids, images)}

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

    @contextmanager
    def _whole_backward(self) -> Iterator[None]:
        """While the vision side trains in lockstep, a rank without images goes back through every block too."""
        if not (self.in_lockstep and self.adapters.vision_changes is None and torch.is_grad_enabled()):
            yield
            return
        zero = torch.zeros((), device=self.device, dtype=self.network.dtype, requires_grad=True)
        embeddings = self.network.get_input_embeddings()
        with embeddings.register_forward_hook(lambda module, inputs, output: output + zero):
            yield
