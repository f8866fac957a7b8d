"""The frozen backbone under ZeRO-3: each worker holds a part of every weight, which is whole only while in use.

DeepSpeed's own hooks need every rank to run the same modules in the same order. Here ranks differ: some have
images, their answers end early, and caches spare them work. So before each gather the ranks say which unit
they want, and one that has finished keeps serving the others until all have.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from transformers.modeling_layers import GradientCheckpointingLayer

from trainables.engine import start_deepspeed
from trainables.gradients import flat
from trainables.ranks import Ranks

_NOTHING = -1


@contextmanager
def loading_in_parts(dtype: torch.dtype, device: torch.device, offload: bool) -> Iterator[None]:
    """Have `from_pretrained` build the network with `deepspeed.zero.Init`. Only rank 0 reads the weights."""
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    start_deepspeed(device)
    zero = {"stage": 3, "memory_efficient_linear": False} | (
        {"offload_param": {"device": "cpu"}} if offload else {}
    )
    precisions = {"bf16": {"enabled": dtype == torch.bfloat16}, "fp16": {"enabled": dtype == torch.float16}}
    held = HfDeepSpeedConfig({"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, **precisions})
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        del held  # transformers knows it by a weak reference


class Shards:
    def __init__(self, network: Any, device: torch.device) -> None:
        self._device, self._ranks = device, Ranks.current()
        self._units: list[list[tuple[Any, str, Any]]] = []
        self._add(network)
        self._ranks.serve_before_meeting(self._serve)

    def _add(self, module: Any, in_block: bool = False) -> None:
        """A block's attention and MLP are a unit each. Hooks on the block itself miss its recomputation."""
        is_block = isinstance(module, GradientCheckpointingLayer)
        as_one = in_block and not is_block and not isinstance(module, torch.nn.ModuleList)
        owners = module.modules() if as_one else [module]
        if unit := [
            (owner, name, weight)
            for owner in owners
            for name, weight in owner.named_parameters(recurse=False)
        ]:
            self._units.append(unit)
            if is_block:  # its own weights are a few gates, and stay whole
                self._make_whole(len(self._units) - 1)
            else:
                module.register_forward_pre_hook(partial(self._make_whole, len(self._units) - 1))
                module.register_forward_hook(partial(self._release, len(self._units) - 1), always_call=True)
        for child in () if as_one else module.children():
            self._add(child, in_block or is_block)

    def _make_whole(self, unit: int, *_: Any) -> None:
        # New tensors take the weights' places, so that those which a backward pass has saved stay whole.
        by_rank, start = self._exchange(unit)[unit], 0
        for owner, name, weight in self._units[unit]:
            stop = start + weight.ds_tensor.numel()
            owner._parameters[name] = (
                by_rank[:, start:stop].reshape(-1)[: weight.ds_numel].view(weight.ds_shape)
            )
            start = stop

    def _release(self, unit: int, *_: Any) -> None:
        for owner, name, weight in self._units[unit]:
            owner._parameters[name] = weight

    def _serve(self) -> None:
        while self._exchange(_NOTHING):
            pass

    def _exchange(self, wanted: int) -> dict[int, torch.Tensor]:
        """Every unit that some rank wants, as [ranks, its weights' parts]."""
        wishes = self._from_all(torch.tensor([wanted], device=self._device)).flatten().tolist()
        return {
            unit: self._from_all(flat(weight.ds_tensor for *_, weight in self._units[unit]).to(self._device))
            for unit in sorted(set(wishes) - {_NOTHING})
        }

    def _from_all(self, own: torch.Tensor) -> torch.Tensor:
        gathered = own.new_empty(self._ranks.size, len(own))
        dist.all_gather(list(gathered), own.detach())
        return gathered
