"""Estimates a model's GPU memory and the disk for its image features, from its number of weights."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from sweeper.planning.image_cost import ImageCost, Size, image_cost
from sweeper.spec.schema import ModelEntry, Spec
from trainables.errors import InputError
from trainables.models.locating import local_folder
from trainables.models.model_settings import ModelSettings
from trainables.models.source import BUILT_IN

_TEXT_TOKENS = 124  # of a row, beside its one image
_CUDA_CONTEXT_BYTES = 1.5e9
# Under ZeRO-3: the delta, DeepSpeed's copy of it, its gradient and ours, Adam's moments, and two masks.
_SHARDED_BYTES = 26
_LINEAR_SHARE = {"language": 0.93, "vision": 0.05}  # of a usual model's weights
_NOT_TRAINED = re.compile("embed|lm_head")
_VISION = re.compile("vision|visual|projector|connector")
_SIZE_IN_NAME = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)([mb])(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Memory:
    """A model's size, and the bytes that it needs on each GPU."""

    parameters: int
    least: int  # a key of `plan --json`: with a micro-batch of one row, to which training backs off
    each_row: int


@dataclass(frozen=True)
class Disk:
    """The bytes that a model's feature cache would need to hold every image, and those that it may take."""

    images: int
    each_image: int
    needed: int
    bound: int


def format_bytes(count: float) -> str:
    units = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6))
    name, unit = next(((name, unit) for name, unit in units if count >= unit), ("kB", 1e3))
    return f"{count / unit:.{int(count < 10 * unit)}f} {name}"


def _checkpoint_folder(model: ModelEntry, home: Path) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(InputError, OSError, ValueError):
        folder = local_folder(model.name, home)
        cached = None if folder else try_to_load_from_cache(model.name, "config.json")
        return Path(cached).parent if isinstance(cached, str) else folder
    return None


def _shapes(model: ModelEntry, home: Path) -> dict[str, list[int]]:
    """Return the tensors' shapes from the checkpoint's headers, or none if it is not on this machine."""
    folder = _checkpoint_folder(model, home)
    shapes: dict[str, list[int]] = {}
    try:
        for shard in folder.glob("*.safetensors") if folder else ():
            with safe_open(shard, "numpy") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    except (OSError, SafetensorError):
        return {}
    return shapes


def count_parameters(model: ModelEntry, home: Path) -> int | None:
    """Count the weights in the checkpoint's headers if it is on this machine, or else read a size in its name."""
    if model.name in BUILT_IN:
        return 330_000
    if count := sum(map(math.prod, _shapes(model, home).values())):
        return count
    named = _SIZE_IN_NAME.search(Path(model.name).name)
    return round(float(named[1]) * (1e9 if named[2] in "bB" else 1e6)) if named else None


def full_weights(model: ModelEntry, home: Path) -> dict[str, float]:
    """Return the weights of each tower's linear layers, which `weights: full` trains."""
    shapes = {} if model.name in BUILT_IN else _shapes(model, home)
    if not shapes:
        return {tower: share * (count_parameters(model, home) or 0) for tower, share in _LINEAR_SHARE.items()}
    counts = dict.fromkeys(_LINEAR_SHARE, 0.0)
    for name, shape in shapes.items():
        if len(shape) == 2 and not _NOT_TRAINED.search(name):
            counts["vision" if _VISION.search(name) else "language"] += math.prod(shape)
    return counts


def _width(parameters: int) -> float:
    """Return the hidden size of a usual transformer: 12 × width² weights a block, and a block per 128 of width."""
    return float((parameters * 128 / 12) ** (1 / 3))


def block_count(parameters: int) -> float:
    return max(1, _width(parameters) / 128)


def adapter_weights(parameters: int, rank: int) -> float:
    return 19 * _width(parameters) * rank * block_count(parameters)


def kv_cache_values(parameters: int) -> float:
    """Return the numbers that decoding keeps for each token: a key and a value in every block."""
    return 2 * _width(parameters) * block_count(parameters)


def _image_cost(spec: Spec, model: ModelEntry, parameters: int, sizes: Sequence[Size]) -> ImageCost:
    try:
        return image_cost(model, _checkpoint_folder(model, spec.home), _width(parameters), sizes)
    except (TypeError, AttributeError, ZeroDivisionError):
        # Settings of a form that is not known here are for transformers to judge.
        return image_cost(ModelSettings(name=model.name), None, _width(parameters), sizes)


def image_tokens(spec: Spec, model: ModelEntry, parameters: int, sizes: Sequence[Size]) -> float:
    """Return an image's tokens, on average over images of these sizes."""
    return _image_cost(spec, model, parameters, sizes).mean_tokens


def feature_bytes(spec: Spec, model: ModelEntry, sizes: Sequence[Size]) -> int | None:
    """Return the disk that an image's cached features take, on average over images of these sizes."""
    parameters = count_parameters(model, spec.home)
    if parameters is None:
        return None
    on_cpu = spec.resources_for(model).gpus_per_worker == 0
    in_fp32 = model.dtype == "fp32" or (model.dtype == "auto" and on_cpu)
    return _image_cost(spec, model, parameters, sizes).values * (4 if in_fp32 else 2)


def _full_weight_bytes(spec: Spec, model: ModelEntry, blocks: float) -> float:
    """Return what `weights: full` takes on each GPU."""
    resources = spec.resources_for(model)
    by_tower = full_weights(model, spec.home)
    full = sum(by_tower[tower] for tower in spec.full_weight_towers)
    # A Vanilla of full weights stays beneath each trial, in fp32.
    frozen = 4 * by_tower["language"] if spec.finetune.weights == "full" and spec.spaces else 0
    if resources.zero_stage != 3:
        # A delta and a gradient in fp32, a mask, and unless they are offloaded Adam's two moments.
        return frozen + full * (9 if resources.offload else 9 + 8 / resources.workers)
    # Two blocks' deltas are gathered at a time, and the vision side's always, each with its gradient.
    on_vision = by_tower["vision"] if "vision" in spec.full_weight_towers else 0
    gathered = 8 * (on_vision + 2 * (full - on_vision) / blocks)
    return gathered if resources.offload else gathered + (frozen + full * _SHARDED_BYTES) / resources.workers


def gpu_memory(spec: Spec, model: ModelEntry, sizes: Sequence[Size]) -> Memory | None:
    """Estimate the memory for rows with one image, of the largest of these sizes."""
    parameters = count_parameters(model, spec.home)
    if parameters is None:
        return None
    resources = spec.resources_for(model)
    value_bytes = 4 if model.dtype == "fp32" else 2
    width = _width(parameters)
    blocks = block_count(parameters)
    weights = parameters * value_bytes / (resources.workers if resources.zero_stage == 3 else 1)
    if resources.zero_stage == 3 and resources.offload:
        weights = 2 * parameters * value_bytes / blocks
    # Six copies in fp32, which cover Vanilla's adapter, the gradients and Adam's state.
    adapter = adapter_weights(parameters, spec.finetune.lora_rank) * 4 * 6
    weights += _full_weight_bytes(spec, model, blocks)
    activations = blocks * 17 if resources.gradient_checkpointing is False else blocks + 2 * 17
    tokens = _image_cost(spec, model, parameters, sizes).tokens + _TEXT_TOKENS
    row = tokens * width * activations * value_bytes
    return Memory(parameters, round(_CUDA_CONTEXT_BYTES + weights + adapter + row), round(row))
