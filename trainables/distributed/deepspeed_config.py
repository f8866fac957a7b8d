"""DeepSpeed's configuration, and the keys of it that a spec may set. Needs no torch."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from trainables.distributed.strategy import Strategy
from trainables.errors import suggest

_ZERO = "zero_optimization"
# Not "nvme", whose files a checkpoint would lack.
_OFFLOAD = {"device": Literal["none", "cpu"], "pin_memory": bool}
# These move memory and traffic, or report on them. DeepSpeed ignores a key that it does not know,
# and many that it does know change the arithmetic, so every other key is refused.
_ALLOWED: dict[str, Any] = {
    _ZERO: {
        "allgather_bucket_size": PositiveInt,
        "allgather_partitions": bool,
        "contiguous_gradients": bool,
        "offload_optimizer": _OFFLOAD,
        "offload_param": _OFFLOAD,
        "overlap_comm": bool,
        "reduce_bucket_size": PositiveInt,
        "reduce_scatter": bool,
        "round_robin_gradients": bool,
        "stage3_max_live_parameters": NonNegativeInt,
        "stage3_max_reuse_distance": NonNegativeInt,
        "stage3_param_persistence_threshold": NonNegativeInt,
        "stage3_prefetch_bucket_size": NonNegativeInt,
        "sub_group_size": PositiveInt,
        "use_multi_rank_bucket_allreduce": bool,
    },
    "comms_logger": {"debug": bool, "enabled": bool, "prof_all": bool, "verbose": bool},
    "dump_state": bool,
    "memory_breakdown": bool,
    "steps_per_print": PositiveInt,
}
# Keys that would change the update, and what to set instead.
_INSTEAD = {
    "bf16": "the model's dtype",
    "fp16": "the model's dtype",
    "torch_autocast": "the model's dtype",
    "gradient_accumulation_steps": "the method's batch size, and resources.micro_batch_size",
    "train_batch_size": "the method's batch size",
    "train_micro_batch_size_per_gpu": "resources.micro_batch_size",
    "gradient_clipping": "the method's clip",
    "optimizer": "the method's lr and weight_decay",
    "scheduler": "the method's schedule",
}


def validate_settings(given: Any, allowed: Mapping[str, Any] = _ALLOWED, path: str = "") -> dict[str, Any]:
    """Return a spec's DeepSpeed settings with each value in its type. Raise ValueError on a key not allowed."""
    if not isinstance(given, Mapping):
        raise ValueError(f"{path.rstrip('.')} needs keys and values")
    checked = {}
    for key, value in given.items():
        name = f"{path}{key}"
        if name == f"{_ZERO}.stage":
            raise ValueError(f"{name} is set by resources.zero_stage")
        if name in _INSTEAD:
            raise ValueError(f"{name} would change the update. Set {_INSTEAD[name]}")
        if key not in allowed:
            hint = suggest(str(key), allowed)
            raise ValueError(f"{name} is not among the settings that leave the update unchanged. {hint}")
        if isinstance(allowed[key], dict):
            checked[key] = validate_settings(value, allowed[key], f"{name}.")
            continue
        try:
            checked[key] = TypeAdapter(allowed[key]).validate_python(value)
        except ValidationError as error:
            raise ValueError(f"{name}: {error.errors()[0]['msg']}") from None
    return checked


def deepspeed_config(strategy: Strategy, clip: float = 0, trained_weights: int = 1) -> dict[str, Any]:
    """Return the configuration. It names no precision, so the backbone keeps its dtype and the adapter fp32."""
    zero: dict[str, Any] = {
        "stage": strategy.zero_stage,
        "reduce_bucket_size": min(trained_weights, 200_000_000),  # the default would allocate 2 GB
        "memory_efficient_linear": False,  # it replaces torch's linear function in the entire process
        "stage3_param_persistence_threshold": 0,  # `zero3.py` says which weights stay gathered
    }
    if strategy.offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    if strategy.offload and strategy.zero_stage == 3:
        zero["offload_param"] = {"device": "cpu"}
    defaults = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": clip,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's Adam needs a compiler on every node
        "steps_per_print": 2**62,
        _ZERO: zero,
    }
    return _merged(defaults, strategy.deepspeed)


def _merged(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(defaults)
    for key, value in given.items():
        merged[key] = _merged(defaults.get(key, {}), value) if isinstance(value, Mapping) else value
    return merged
