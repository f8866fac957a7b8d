"""Estimates the host's memory that DeepSpeed takes for what it offloads."""

import math

from sweeper.planning.cost import adapter_weights, count_parameters, full_weights
from sweeper.spec.schema import ModelEntry, Spec
from trainables.distributed.deepspeed_config import deepspeed_config
from trainables.distributed.strategy import Strategy

# Each is an fp32 copy of a worker's share of the trained weights.
_PINNED_COPIES = 3  # the weights, their gradient, and the buffer from which they return to the GPU
_ADAM_COPIES = 2
_SHARDED_BESIDE_OPTIMISER = 10  # bytes of a full weight under ZeRO-3: its delta, our gradient and two masks


def optimiser_bytes(weights: float, pinned: bool) -> int:
    """Return what one worker's optimiser takes, for its share of the trained weights."""
    copy = 4 * math.ceil(weights)
    block = 1 << (copy - 1).bit_length() if pinned else copy  # torch pins memory only in powers of two
    return _PINNED_COPIES * block + _ADAM_COPIES * copy


def offloaded(spec: Spec, model: ModelEntry) -> dict[str, bool]:
    """Return which of "optimizer" and "param" go to the host, each with whether its memory is pinned there."""
    resources = spec.resources_for(model)
    strategy = Strategy(resources.zero_stage or 2, resources.offload, deepspeed=resources.deepspeed)
    zero = deepspeed_config(strategy)["zero_optimization"]
    parts = ("optimizer", "param") if resources.zero_stage == 3 else ("optimizer",)
    on_gpu = resources.gpus_per_worker != 0
    return {
        part: on_gpu and settings.get("pin_memory", True)
        for part in parts
        if (settings := zero.get(f"offload_{part}", {})).get("device") == "cpu"
    }


def offload_memory(spec: Spec, model: ModelEntry) -> int | None:
    """Return the bytes for all workers of the largest trial, or None for a model of unknown size."""
    parts = offloaded(spec, model)
    if not parts:
        return 0
    parameters = count_parameters(model, spec.home)
    if parameters is None:
        return None
    total = parameters * (4 if model.dtype == "fp32" else 2) if "param" in parts else 0
    if "optimizer" in parts:
        workers = spec.resources_for(model).workers
        full = sum(full_weights(model, spec.home)[tower] for tower in spec.full_weight_towers)
        trained = max(full, adapter_weights(parameters, spec.finetune.lora_rank))
        total += workers * optimiser_bytes(trained / workers, parts["optimizer"])
        if "param" in parts:
            total += round(full * _SHARDED_BESIDE_OPTIMISER)
    return total
