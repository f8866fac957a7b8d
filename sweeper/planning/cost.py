"""A spec's rough cost, from its data and its models' sizes alone."""

import json
import math
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from sweeper.planning.image_cost import ImageCost, Size, image_cost
from sweeper.spec.schema import ModelEntry, Spec
from trainables.benchmarks import Task
from trainables.errors import InputError
from trainables.methods import GradientMethod, Method
from trainables.models.source import BUILT_IN, ModelSettings, local_folder
from trainables.training.context import Context

_TEXT_TOKENS = 124  # of a row, beside its one image
_RESERVE = 1.5e9  # CUDA's own context
_SIZE_IN_NAME = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)([mb])(?![a-z])", re.IGNORECASE)


class _NeedsModelError(Exception):
    pass


def _unknown(*_: object) -> NoReturn:
    raise _NeedsModelError


def steps_of(methods: Sequence[Method], task: Task | None) -> tuple[int, int]:
    """The steps of these settings, with shared ones counted once, and how many settings' steps are not known."""
    longest, unknown = dict[object, int](), 0
    context = Context(task, 0, _unknown, lambda: task.forget(_unknown)) if task else None
    for number, method in enumerate(methods):
        if not isinstance(method, GradientMethod):
            continue
        try:
            steps = method.length(context) if context else getattr(method, "steps", None) or _unknown()
        except _NeedsModelError:
            unknown += 1
            continue
        line = own[0] if (own := method.but_length()) else number
        longest[line] = max(longest.get(line, 0), steps)
    return sum(longest.values()), unknown


@dataclass(frozen=True)
class Memory:
    """Bytes on each GPU."""

    parameters: int
    least: int  # with one row in a pass, to which training backs off
    each_row: int


def _folder(model: ModelEntry, home: Path) -> Path | None:
    """The checkpoint's, where it is on this machine."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(InputError, OSError, ValueError):
        if folder := local_folder(model.name, home):
            return folder
        if isinstance(file := try_to_load_from_cache(model.name, "config.json"), str):
            return Path(file).parent
    return None


def _parameters(model: ModelEntry, home: Path) -> int | None:
    """From the checkpoint's headers where it is here, and else from a size in its name."""
    if model.name in BUILT_IN:
        return 330_000
    with suppress(
        InputError, OSError, ValueError, KeyError, TypeError, struct.error, MemoryError, OverflowError
    ):
        folder, count = _folder(model, home), 0
        for shard in folder.glob("*.safetensors") if folder else ():
            with shard.open("rb") as opened:
                header = json.loads(opened.read(min(struct.unpack("<Q", opened.read(8))[0], 2**27)))
            count += sum(math.prod(own["shape"]) for name, own in header.items() if name != "__metadata__")
        if count:
            return count
    named = _SIZE_IN_NAME.search(Path(model.name).name)
    return round(float(named[1]) * (1e9 if named[2] in "bB" else 1e6)) if named else None


def _width(parameters: int) -> float:
    """For a transformer of the usual proportions: twelve widths squared a block, and a block for 128 of width."""
    return float((parameters * 128 / 12) ** (1 / 3))


def _image_cost(spec: Spec, model: ModelEntry, parameters: int, sizes: Sequence[Size]) -> ImageCost:
    try:
        return image_cost(model, _folder(model, spec.home), _width(parameters), sizes)
    except (TypeError, AttributeError, ZeroDivisionError):
        # Settings of a form that is not known here are for transformers to judge.
        return image_cost(ModelSettings(name=model.name), None, _width(parameters), sizes)


def feature_bytes(spec: Spec, model: ModelEntry, sizes: Sequence[Size]) -> int | None:
    """The disk that an image's cached features take, on average over images of these sizes."""
    if (parameters := _parameters(model, spec.home)) is None:
        return None
    on_cpu = spec.resources_for(model).gpus_per_worker == 0
    full = model.dtype == "fp32" or (model.dtype == "auto" and on_cpu)
    return _image_cost(spec, model, parameters, sizes).values * (4 if full else 2)


def gpu_memory(spec: Spec, model: ModelEntry, sizes: Sequence[Size] = ()) -> Memory | None:
    """For rows with one image, of the largest of these sizes."""
    if (parameters := _parameters(model, spec.home)) is None:
        return None
    resources, size = spec.resources_for(model), 4 if model.dtype == "fp32" else 2
    width = _width(parameters)
    blocks = max(1, width / 128)
    weights = parameters * size / (resources.workers if resources.zero_stage == 3 else 1)
    if resources.zero_stage == 3 and resources.offload:
        weights = 2 * parameters * size / blocks
    adapter = (
        19 * width * spec.finetune.lora_rank * blocks * 4 * 6
    )  # with Vanilla's, gradients and Adam's state
    kept = blocks * 17 if resources.gradient_checkpointing is False else blocks + 2 * 17
    row = (_image_cost(spec, model, parameters, sizes).tokens + _TEXT_TOKENS) * width * kept * size
    return Memory(parameters, round(_RESERVE + weights + adapter + row), round(row))
