"""The one model interface: the hidden states and log-probabilities of given answers, and generated answers."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from trainables.data.pictures import Picture
from trainables.distributed.ranks import Ranks
from trainables.distributed.strategy import Strategy
from trainables.example import Example
from trainables.models.adapters import Adapters, Blend
from trainables.models.cache.image_features import ImageFeatures
from trainables.models.cache.teacher import Teacher
from trainables.models.chat import Chat
from trainables.models.checks.choice import choose
from trainables.models.collator import Collator, ProcessorCollator, Row
from trainables.models.families import Family
from trainables.models.families.general import General
from trainables.models.families.modes import RunMode
from trainables.models.inference import (
    Drafter,
    FastInference,
    GenerationOptions,
    Inference,
    PlainInference,
    products,
)
from trainables.models.memory import PassBudget, recomputing, run_with_backoff
from trainables.models.source import Source
from trainables.models.zero3 import Zero3, zero_init

T = TypeVar("T")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPU_STATES_PER_PASS = 700_000  # tokens times hidden size
_CPU_LOGITS_PER_PASS = 7_000_000  # glibc takes each tensor of over 32 MB from the system anew, page by page


def _saves_launches(device: torch.device) -> bool:
    """A GPU waits for the host to launch each kernel, so it takes fewer and larger ones than suit a CPU."""
    return device.type == "cuda"


class Model:
    def __init__(
        self,
        family: Family,
        source: Source,
        cache_folder: Path | None = None,
        cache_bytes: int | None = None,
        way: RunMode | None = None,
    ) -> None:
        """Without `way` it takes the shortcuts of the model's own family on trust. `load` checks them."""
        if way is None and isinstance(family, General):
            way = RunMode.TOGETHER
        elif way is None:
            way = (
                RunMode.PACKED
                if source.inference == "fast" and FastInference.supports(family)
                else RunMode.CACHED
            )
        if way.is_general and not isinstance(family, General):
            family = General.in_place_of(family)
        self.way = way
        self.notice: str | None = None  # why it runs in a slower way
        self.family = family
        self.network = family.network.eval().requires_grad_(False)
        self.text_config = self.network.config.get_text_config()
        self.chat = Chat(family.processor, str if way.is_general else family.rewrite, family.stops)
        self.adapters = Adapters(family, source)
        self.saves_launches = _saves_launches(self.device)
        self.image_features = ImageFeatures(
            family, self.adapters, cache_folder, cache_bytes, self.saves_launches
        )
        parts = family, self.chat, self.image_features, source.name
        self.collator = ProcessorCollator(*parts, way) if way.is_general else Collator(*parts)
        self.teacher = Teacher(self, cache_folder and cache_folder / "teacher")
        self.inference: Inference = FastInference(self) if way == RunMode.PACKED else PlainInference(self)
        self.gradient_checkpointing: bool | None = None  # by default, only in a pass that would not fit
        self.budget = PassBudget(self.network, lambda: self.adapters.large_bytes)
        self.zero3: Zero3 | None = None
        self._max_lockstep_rows = sys.maxsize
        self._blocks = [m for m in self.network.modules() if isinstance(m, GradientCheckpointingLayer)]
        # A checkpoint's own sampling settings and penalties would otherwise reach every answer.
        self.network.generation_config = GenerationConfig(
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
        family_class = source.family_class()
        dtype = DTYPES[source.dtype]
        strategy = strategy or Strategy()
        partitioned = strategy.zero_stage == 3
        with zero_init(source, dtype, torch.device(device), strategy) if partitioned else nullcontext():
            network, processor = source.load(dtype)
        source.configure_processor(processor)
        family = family_class(network.to(device), processor)
        zero3 = Zero3(family, strategy) if partitioned else None
        if device == "cpu" and source.inference == "fast" and not partitioned and products.is_faster_here():
            products.install(family.network)

        def on_trial(way: RunMode) -> Model:
            candidate = cls(family, source, way=way)
            candidate.collator.max_tokens = math.inf  # the made-up rows are no reason to refuse a model
            # A model that fails here cannot run a row without images, which the comparison reports.
            with suppress(Exception):
                candidate._follow_own_logits()
            return candidate

        folder = features_root and features_root / source.key
        choice = choose(family, source, on_trial, folder, partitioned)
        model = cls(family, source, folder, feature_cache_bytes, choice.way)
        model.notice = choice.notice
        if isinstance(model.inference, FastInference):
            model.inference.decoding = choice.decoding
        model._follow_own_logits()
        # Without checkpointing, ZeRO-3's backward pass would keep every gathered block.
        model.gradient_checkpointing = partitioned or strategy.gradient_checkpointing
        if partitioned:
            model.zero3 = zero3
            model._max_lockstep_rows = strategy.max_micro_batch_size or sys.maxsize
        return model

    def _follow_own_logits(self) -> None:
        if isinstance(self.family, General):
            self.family.follow_own_logits()

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def input_rules(self) -> list[object]:
        """For the keys of stored results: what earlier versions did not hold fixed in this model's inputs."""
        general = isinstance(self.family, General) and General.name  # they may hold a wrong family's results
        return [rule for rule in (self.chat.date, self.image_features.image_cap, general) if rule]

    @property
    def mixes_adapters(self) -> bool:
        """Whether the rows of one pass can meet different adapters."""
        return isinstance(self.inference, FastInference) and not self.zero3

    def _rows(
        self, examples: Sequence[Example], blends: Sequence[Blend], with_answer: bool
    ) -> tuple[list[Row], list[Blend]]:
        """Return the examples' rows, and the distinct blends to which their numbers refer."""
        numbers = {blend: number for number, blend in enumerate(dict.fromkeys(blends))}
        rows = self.collator.rows(examples, with_answer)
        for row, blend in zip(rows, blends, strict=True):
            row.blend = numbers[blend]
        return rows, list(numbers) or [Blend()]

    def states(
        self, examples: Sequence[Example], block: int | None = None, blends: Sequence[Blend] = ()
    ) -> Tensor:
        """Return the last hidden states, or a decoder block's, that predict the answers: [tokens, hidden].

        `blends` has the model that each example meets, by default the one in effect.
        """
        rows, blends = self._rows(examples, blends or [self.adapters.next_blend()] * len(examples), True)
        with self.adapters.applied(blends), ExitStack() as stack:
            if block is not None:
                stack.enter_context(self.family.ending_at(block))
            if torch.is_grad_enabled() and self._recomputes(rows):
                stack.enter_context(
                    recomputing(self._blocks, partial(self.adapters.again, self.adapters.product))
                )
            if torch.is_grad_enabled() and self.zero3 and self.in_lockstep and self.adapters.trains_vision:
                stack.enter_context(self.zero3.full_backward())
            return self.inference.states(rows)

    def _recomputes(self, rows: Sequence[Row]) -> bool:
        if self.gradient_checkpointing is not None:
            return self.gradient_checkpointing
        return self._share_of_budget(rows) > 1

    def share_of_a_pass(self, examples: Sequence[Example]) -> float:
        """Return how much of the memory for a training pass these examples take."""
        return self._share_of_budget(self.collator.rows(examples, with_answer=True))

    def _share_of_budget(self, rows: Sequence[Row]) -> float:
        tokens = sum(len(row.ids) for row in rows)
        predicted = sum(len(row.ids) - row.prompt_length + 1 for row in rows)
        return self.budget.share(tokens, predicted, recomputed=bool(self.gradient_checkpointing))

    def see(self, picture: Picture) -> None:
        """Run the vision side on one image, for the hooks that watch it."""
        if self.way.is_general:
            self.states([Example("", (picture,), "?")])
        else:
            self.family.encode_images([self.image_features.processed[picture]])

    def log_probs(self, examples: Sequence[Example]) -> Tensor:
        """Return the distribution of each token of the answers, row after row: [tokens, vocabulary]."""
        return self.predictions(self.states(examples))

    def predictions(self, states: Tensor, base: bool = False) -> Tensor:
        """Return the next token's log-probabilities for these last hidden states.

        With `base` they are Base's states, and go through its output layer, which a user's adapter may change.
        """
        with self.adapters.disabled() if base else nullcontext():
            return self.family.logits(states).float().log_softmax(-1)

    @torch.no_grad()
    def generate(
        self,
        examples: Sequence[Example],
        max_new_tokens: int,
        batch_size: int | None = None,
        temperature: float = 0,
        drafter: Drafter | None = None,
        blends: Sequence[Blend] = (),
    ) -> list[str]:
        """Return greedy answers, or at a temperature sampled ones, in the examples' order.

        `blends` has the model that each example meets, by default the one in effect.
        Under ZeRO-3 all ranks bring the same examples, share the work, and get all the answers.
        """
        options = GenerationOptions(max_new_tokens, batch_size, temperature, drafter or Drafter())
        asked = list(zip(examples, blends or [self.adapters.next_blend()] * len(examples), strict=True))
        if self.zero3 and self.zero3.can_gather():
            with self.zero3.gathered():
                return Ranks.current().map(lambda share: self._generate(share, options), asked)
        return self._generate(asked, options)

    def _generate(self, asked: Sequence[tuple[Example, Blend]], options: GenerationOptions) -> list[str]:
        # One model's greedy answers to the same question are the same, so each is generated once.
        questions = [
            (
                replace(
                    e, id=e.id if options.temperature else "", answer=e.answer if e.given else "", spans=()
                ),
                blend,
            )
            for e, blend in asked
        ]
        distinct = dict(zip(questions, (example for example, _ in asked), strict=True))
        rows, blends = self._rows(list(distinct.values()), [blend for _, blend in distinct], False)
        with self.adapters.applied(blends), self._requiring_finite() if len(blends) > 1 else nullcontext():
            generated = self.inference.generate(rows, options)
        answers = {}
        for question, row, new in zip(distinct, rows, generated, strict=True):
            answers[question] = self.chat.decode(row.ids[row.prompt_length :] + new)
        return [answers[question] for question in questions]

    @contextmanager
    def _requiring_finite(self) -> Iterator[None]:
        """Raise if a state was not finite. 0 × NaN is NaN, so one broken adapter spoils the others' answers too."""
        total = torch.zeros((), device=self.device)

        def add(head: object, inputs: tuple[Tensor, ...]) -> None:
            total.add_(inputs[0].sum(dtype=torch.float32))

        with self.network.get_output_embeddings().register_forward_pre_hook(add):
            yield
        if not total.isfinite():
            raise FloatingPointError("An adapter of the batch gives states that are not finite.")

    @property
    def in_lockstep(self) -> bool:
        """Whether a pass needs the other ranks, so that all must make the same passes in the same order."""
        return self.zero3 is not None and not self.zero3.is_gathered and Ranks.current().size > 1

    def gather_in_lockstep(self, value: T) -> list[T]:
        """Return this value from each rank that has to make the same passes as this one."""
        return Ranks.current().gather(value) if self.in_lockstep else [value]

    def all_ranks_agree(self, condition: bool) -> bool:
        return all(self.gather_in_lockstep(condition))

    def run_with_backoff(self, work: Callable[[int], T], size: int) -> tuple[T, int]:
        """Call `work` with this micro-batch size, or a smaller one that fits. Return the result and the size."""
        if self.in_lockstep:
            return run_with_backoff(work, min(size, self._max_lockstep_rows), in_lockstep=True)
        return run_with_backoff(work, size)

    def map_micro_batches(
        self, work: Callable[[Sequence[Example]], T], examples: Sequence[Example], size: int
    ) -> Iterator[T]:
        """Yield the result of `work` on each micro-batch of `size` examples, or of as many as fit into memory."""

        def work_on_first(count: int) -> T:
            return work(examples[:count])

        while examples:
            result, size = self.run_with_backoff(work_on_first, min(size, len(examples)))
            examples = examples[size:]
            yield result

    def default_micro_batch_size(self, batches: Sequence[Sequence[Example]]) -> int:
        """Return as many rows as fit on a GPU. A CPU is fastest, and needs least, on passes that fit its caches."""
        rows = self.collator.rows([example for batch in batches for example in batch], with_answer=True)
        if not rows:
            return sys.maxsize
        if self.saves_launches:
            return max(1, int(max(map(len, batches)) / self._share_of_budget(rows)))
        states = self.text_config.hidden_size * sum(len(row.ids) for row in rows)
        logits = self.text_config.vocab_size * sum(len(row.ids) - row.prompt_length + 1 for row in rows)
        share = min(_CPU_STATES_PER_PASS / states, _CPU_LOGITS_PER_PASS / logits)
        return max(1, int(share * len(rows)))
