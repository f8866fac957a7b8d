"""A model under DeepSpeed's ZeRO-3, whose hooks gather each module's weights while it runs.

A gather is a collective, so all ranks must run the partitioned modules in the same order. Ranks differ in their
images and in how long their answers take. So this file tells DeepSpeed which weights to keep gathered: those
of the vision side and the adapters always, and all of them for a round of generation.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers import MODEL_MAPPING, AutoConfig

from trainables.distributed.deepspeed_config import deepspeed_config
from trainables.distributed.ranks import Ranks
from trainables.distributed.startup import start_deepspeed
from trainables.distributed.strategy import Strategy
from trainables.models.families import Family
from trainables.models.memory import device_memory
from trainables.models.source import Source

_PINNED = -1  # a pretended id among those of the modules that use a weight; DeepSpeed's start at 0
_MAX_WEIGHT_SHARE = 0.75  # for weights, so that a round of generation has room for its KV cache


@contextmanager
def zero_init(source: Source, dtype: torch.dtype, device: torch.device, strategy: Strategy) -> Iterator[None]:
    """Have `from_pretrained` build the network with `deepspeed.zero.Init`. Only rank 0 reads the weights."""
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    start_deepspeed(device)
    source.family_class().register()
    # A class that is first imported inside `zero.Init` loses its decorators' part of `__init__` afterwards.
    config = AutoConfig.from_pretrained(source.folder(), trust_remote_code=source.trust_remote_code)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        MODEL_MAPPING.get(type(part), None)  # imports its classes
    precisions = {"bf16": {"enabled": dtype == torch.bfloat16}, "fp16": {"enabled": dtype == torch.float16}}
    hf_config = HfDeepSpeedConfig(deepspeed_config(strategy) | precisions)
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        del hf_config  # kept until here, since transformers has only a weak reference to it


@contextmanager
def _pinned(weights: Iterable[Any]) -> Iterator[None]:
    """Gather these weights and pin them, or DeepSpeed's hooks would release each once its module has run."""
    from deepspeed.runtime.zero import GatheredParameters

    weights = list(weights)
    with ExitStack() as stack:
        for dtype in sorted({weight.dtype for weight in weights}, key=str):
            stack.enter_context(GatheredParameters(w for w in weights if w.dtype == dtype))
        for weight in weights:
            weight.ds_active_sub_modules.add(_PINNED)
        try:
            yield
        finally:
            for weight in weights:
                weight.ds_active_sub_modules.clear()


class Zero3:
    """Holds the DeepSpeed engine of a partitioned network. All ranks call each method together."""

    def __init__(self, family: Family, strategy: Strategy) -> None:
        self._family = family
        self._network = family.network
        self._engine: Any = None
        self._small_weights = ExitStack()
        self.is_gathered = False
        # The list keeps DeepSpeed from checking at each pass of `generate` that all ranks have run the same modules.
        self.module = nn.ModuleList([self._network])
        # Until a trial has an adapter, an engine without an optimiser provides the hooks.
        self.initialize(model=self.module, config=deepspeed_config(strategy))

    def initialize(self, **arguments: Any) -> tuple[Any, ...]:
        """Call `deepspeed.initialize`, whose engine replaces the previous one."""
        with self.partitioned():
            if self._engine is not None:
                self._engine.destroy()
            for module in self.module.modules():  # a new engine would reuse these, which call the old one
                vars(module).pop("pre_bwd_fn", None)
                vars(module).pop("post_bwd_fn", None)
            result = start_deepspeed(self._network.device).initialize(**arguments)
            self._engine = result[0]
        return tuple(result)

    @contextmanager
    def partitioned(self) -> Iterator[None]:
        """Leave every weight to the engine, as its steps and checkpoints need."""
        self._small_weights.close()
        yield  # after an error the other ranks are elsewhere, so nothing is gathered again
        self._small_weights.enter_context(_pinned(self._weights(large=False)))

    def can_gather(self) -> bool:
        """Return whether every rank has memory for the full model beside its partition."""
        device = self._network.device
        weights = self._weights(large=True) + self._weights(large=False)
        model_bytes = sum(weight.ds_numel * weight.element_size() for weight in weights)
        partition = sum(weight.ds_tensor.nbytes for weight in weights if weight.ds_tensor.device == device)
        ranks = Ranks.current()
        available = device_memory(device) / (ranks.size if device.type == "cpu" else 1)
        return all(ranks.gather(model_bytes + partition <= _MAX_WEIGHT_SHARE * available))

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Gather all the weights, so that a pass needs no other rank."""
        with _pinned(self._weights(large=True)):
            self.is_gathered = True
            try:
                yield
            finally:
                self.is_gathered = False
        # DeepSpeed gathers in a backward pass by this count of forward passes, which now differs by rank.
        for module in self._network.modules():
            module.applied_pre_backward_ref_cnt = 0

    @contextmanager
    def full_backward(self) -> Iterator[None]:
        """Send the backward pass through every block, as on the ranks whose images train the vision side."""
        zero = torch.zeros((), device=self._network.device, dtype=self._network.dtype, requires_grad=True)
        embeddings = self._network.get_input_embeddings()
        with embeddings.register_forward_hook(lambda module, inputs, output: output + zero):
            yield

    def _weights(self, large: bool) -> list[Any]:
        """Return the language model's frozen matrices, or all the rest. A new adapter is not yet DeepSpeed's."""
        head = self._network.get_output_embeddings().weight

        def is_large(name: str, weight: Any) -> bool:
            in_language_model = name.startswith(f"{self._family.language_model}.") or weight is head
            return in_language_model and len(weight.ds_shape) > 1 and ".lora_" not in name

        return [
            weight
            for name, weight in self._network.named_parameters()
            if hasattr(weight, "ds_id") and is_large(name, weight) == large
        ]
