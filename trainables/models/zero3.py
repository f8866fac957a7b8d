"""A model under DeepSpeed's ZeRO-3, whose hooks gather each module's weights while it runs.

A gather is a collective, so all ranks must run the partitioned modules in the same order. Ranks differ in their
images and in how long their answers take. So this file tells DeepSpeed which weights to keep gathered: those
of the vision side and the adapters always, and all of them for a round of generation.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from torch import nn

from trainables.distributed.deepspeed_config import deepspeed_config
from trainables.distributed.ranks import Ranks
from trainables.distributed.startup import start_deepspeed
from trainables.distributed.strategy import Strategy
from trainables.models.families import Family
from trainables.models.memory import device_memory
from trainables.models.source import Source

_HELD = -1  # stands among the ids of the modules that use a weight; DeepSpeed's own start at 0
_MOST_OF_MEMORY = 0.75  # for weights, so that a round of generation has room for its attention cache


@contextmanager
def zero_init(source: Source, dtype: torch.dtype, device: torch.device, strategy: Strategy) -> Iterator[None]:
    """Have `from_pretrained` build the network with `deepspeed.zero.Init`. Only rank 0 reads the weights."""
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    start_deepspeed(device)
    # A class that is first imported inside `zero.Init` loses its decorators' part of `__init__` afterwards.
    config = transformers.AutoConfig.from_pretrained(
        source.folder(), trust_remote_code=source.trust_remote_code
    )
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        transformers.MODEL_MAPPING.get(type(part), None)  # imports its classes
    precisions = {"bf16": {"enabled": dtype == torch.bfloat16}, "fp16": {"enabled": dtype == torch.float16}}
    held = HfDeepSpeedConfig(deepspeed_config(strategy) | precisions)
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        del held  # transformers knows it by a weak reference


@contextmanager
def _kept_gathered(weights: Iterable[Any]) -> Iterator[None]:
    """`GatheredParameters` alone does not do: DeepSpeed's hooks release a weight as soon as its module has run."""
    from deepspeed.runtime.zero import GatheredParameters

    weights = list(weights)
    with ExitStack() as stack:
        for dtype in sorted({weight.dtype for weight in weights}, key=str):
            stack.enter_context(GatheredParameters(w for w in weights if w.dtype == dtype))
        for weight in weights:
            weight.ds_active_sub_modules.add(_HELD)
        try:
            yield
        finally:
            for weight in weights:
                weight.ds_active_sub_modules.clear()


class Zero3:
    """All ranks call each method together."""

    def __init__(self, family: Family, strategy: Strategy) -> None:
        self._family, self._network = family, family.network
        self._engine: Any = None
        self._small_weights = ExitStack()
        self.is_gathered = False
        # Until a trial has an adapter, an engine without an optimiser provides the hooks. The list keeps
        # DeepSpeed from checking at each pass of `generate` that all ranks have run the same modules.
        self.initialize(model=nn.ModuleList([self._network]), config=deepspeed_config(strategy))

    def initialize(self, **arguments: Any) -> tuple[Any, ...]:
        """`deepspeed.initialize`, whose engine takes the place of the last one."""
        with self.partitioned():
            if self._engine is not None:
                self._engine.destroy()
            for module in self._network.modules():  # a new engine would reuse these, which call the old one
                vars(module).pop("pre_bwd_fn", None)
                vars(module).pop("post_bwd_fn", None)
            made = start_deepspeed(self._network.device).initialize(**arguments)
            self._engine = made[0]
        return tuple(made)

    @contextmanager
    def partitioned(self) -> Iterator[None]:
        """Leave every weight to the engine, as its steps and checkpoints need."""
        self._small_weights.close()
        yield  # after an error the other ranks are elsewhere, so nothing is gathered again
        self._small_weights.enter_context(_kept_gathered(self._weights(large=False)))

    def fits_whole(self) -> bool:
        """Whether every rank has room for the whole model beside its own partition."""
        device, weights = self._network.device, self._weights(large=True) + self._weights(large=False)
        whole = sum(weight.ds_numel * weight.element_size() for weight in weights)
        part = sum(weight.ds_tensor.nbytes for weight in weights if weight.ds_tensor.device == device)
        ranks = Ranks.current()
        room = device_memory(device) / (ranks.size if device.type == "cpu" else 1)
        return all(ranks.gather(whole + part <= _MOST_OF_MEMORY * room))

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside the block a pass needs no other rank."""
        with _kept_gathered(self._weights(large=True)):
            self.is_gathered = True
            try:
                yield
            finally:
                self.is_gathered = False
        # DeepSpeed gathers in a backward pass by this count of forward passes, which now differs by rank.
        for module in self._network.modules():
            module.applied_pre_backward_ref_cnt = 0

    def _weights(self, large: bool) -> list[Any]:
        """The language model's frozen matrices, or all the rest. A new adapter is not yet DeepSpeed's."""
        head = self._network.get_output_embeddings().weight

        def is_large(name: str, weight: Any) -> bool:
            in_language_model = name.startswith(f"{self._family.language_model}.") or weight is head
            return in_language_model and len(weight.ds_shape) > 1 and ".lora_" not in name

        return [
            weight
            for name, weight in self._network.named_parameters()
            if hasattr(weight, "ds_id") and is_large(name, weight) == large
        ]
