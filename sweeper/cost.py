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

from sweeper.spec import ModelEntry, Spec
from trainables.benchmarks import Task
from trainables.context import Context
from trainables.errors import InputError
from trainables.methods import GradientMethod, Method
from trainables.models.source import BUILT_IN, local_folder

_TOKENS = 700  # a row with one of LLaVA's images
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


def _parameters(model: ModelEntry, home: Path) -> int | None:
    """From the checkpoint's headers where it is here, and else from a size in its name."""
    from huggingface_hub import try_to_load_from_cache

    if model.name in BUILT_IN:
        return 330_000
    with suppress(
        InputError, OSError, ValueError, KeyError, TypeError, struct.error, MemoryError, OverflowError
    ):
        folder = local_folder(model.name, home)
        if not folder and isinstance(file := try_to_load_from_cache(model.name, "config.json"), str):
            folder = Path(file).parent
        count = 0
        for shard in folder.glob("*.safetensors") if folder else ():
            with shard.open("rb") as opened:
                header = json.loads(opened.read(min(struct.unpack("<Q", opened.read(8))[0], 2**27)))
            count += sum(math.prod(own["shape"]) for name, own in header.items() if name != "__metadata__")
        if count:
            return count
    named = _SIZE_IN_NAME.search(Path(model.name).name)
    return round(float(named[1]) * (1e9 if named[2] in "bB" else 1e6)) if named else None


def gpu_memory(spec: Spec, model: ModelEntry) -> Memory | None:
    """For a transformer of the usual proportions: twelve widths squared a block, and a block for 128 of width."""
    if (parameters := _parameters(model, spec.home)) is None:
        return None
    resources, size = spec.resources_for(model), 4 if model.dtype == "fp32" else 2
    width = (parameters * 128 / 12) ** (1 / 3)
    blocks = max(1, width / 128)
    weights = parameters * size / (resources.workers if resources.zero_stage == 3 else 1)
    if resources.zero_stage == 3 and resources.offload:
        weights = 2 * parameters * size / blocks
    adapter = (
        19 * width * spec.finetune.lora_rank * blocks * 4 * 6
    )  # with Vanilla's, gradients and Adam's state
    kept = blocks * 17 if resources.gradient_checkpointing is False else blocks + 2 * 17
    row = _TOKENS * width * kept * size
    return Memory(parameters, round(_RESERVE + weights + adapter + row), round(row))
