"""Writes a whole model with a stack of changes merged into it, one shard at a time."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import Tensor

from trainables.errors import InputError
from trainables.models.changes import faded
from trainables.models.export.checkpoint import (
    Checkpoint,
    has_plugin_loader,
    open_checkpoint,
    with_own_processor,
    write_settings,
)
from trainables.models.export.settings import (
    write_config,
)
from trainables.models.families.xgen_mm import XGenMM
from trainables.models.files import download
from trainables.models.given.checkpoint import is_checkpoint
from trainables.models.model import DTYPES
from trainables.models.source import Source

_SHARDS = 16  # one is in memory at a time
_MIN_SHARD_BYTES = 2**26
_PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}


def write_merged(
    source: Source,
    adapters: Sequence[Path],
    folder: Path,
    dtype: torch.dtype = torch.float32,
    capped: bool = True,
) -> None:
    """Write a full checkpoint. Each weight is merged in fp32, and rounded once to the nearest of `dtype`.

    Without `capped`, the processor lacks the family's default cap on images.
    """
    if source.path is None and source.family_class() is XGenMM:
        # Its code never runs here, so it was not fetched. Without it, the export is still written.
        with suppress(InputError):
            download(source.name, revision=source.version, allow_patterns=["*.py"])
    source = with_own_processor(source, adapters)
    if adapters and is_checkpoint(adapters[0]):
        # A whole Vanilla is written from its own files, so that exports of exports neither drift nor grow.
        vanilla, *changes = adapters
        with source.with_weights_of(vanilla) as own:
            checkpoint = open_checkpoint(own, changes)
            is_scaled = checkpoint.model.adapters.merger().vanilla_scale != 1
            _write_merged(own, checkpoint, open_checkpoint(source, []) if is_scaled else None, folder, dtype)
    else:
        checkpoint = open_checkpoint(source, adapters)
        _write_merged(source, checkpoint, None, folder, dtype)
    write_settings(source, adapters, checkpoint.model, folder, capped)
    if source.trust_remote_code or source.family_class() is XGenMM:
        for code in source.folder().glob("*.py"):
            shutil.copyfile(code, folder / code.name)


def _write_merged(
    source: Source, checkpoint: Checkpoint, base: Checkpoint | None, folder: Path, dtype: torch.dtype
) -> None:
    """Write the weights with their changes, and the config. With `base`, they are first scaled toward it."""
    model = checkpoint.model
    merger = model.adapters.merger()
    for layer in merger.biases:
        if f"{layer}.bias" not in checkpoint.tensors:
            raise InputError(
                f"An adapter has lora_bias on {layer}, which has no bias to merge it into. PEFT cannot merge "
                "it either. Export it without --merge."
            )
    # Where only Base has two untied weights, they differ once they are scaled toward it.
    untied = _untied(base, checkpoint) if base else set()
    # An adapter on a tied weight changes only its own layer, so then the model is untied.
    tied = {name for pair in model.network.all_tied_weights_keys.items() for name in pair}
    untie = not tied.isdisjoint(merger.changed | untied)
    origins = _with_tied(checkpoint) if untie else {name: name for name in checkpoint.tensors}
    base_origins = _with_tied(base) if base else {}

    def merged(name: str) -> Tensor:
        weight = checkpoint.read(origins[name])
        if base:
            weight = faded(base.read(base_origins[name]), weight, merger.vanilla_scale)
        return _cast(name, merger.merge(name, weight), dtype)

    shapes = {name: checkpoint.tensors[origin].to("meta") for name, origin in origins.items()}
    shapes = {name: meta.to(dtype) if meta.is_floating_point() else meta for name, meta in shapes.items()}
    total = sum(tensor.nbytes for tensor in shapes.values())
    split = split_torch_state_dict_into_shards(shapes, max_shard_size=max(_MIN_SHARD_BYTES, total // _SHARDS))
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    for file, names in split.filename_to_tensors.items():
        shard = checkpoint.with_stored_keys({name: merged(name) for name in names})
        save_file(shard, folder / file, metadata={"format": "pt"})
        files |= dict.fromkeys(shard, file)
        del shard
    if split.is_sharded:
        index = json.dumps({"metadata": split.metadata, "weight_map": files}, indent=2)
        (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")
    if has_plugin_loader(source):  # the weights are those of the network that the plugin has made
        model.network.config.save_pretrained(folder)
        source = replace(source, path=folder, shared_copy=None)
    write_config(source, folder, _PRECISIONS[dtype], untie)


def _with_tied(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the stored weight for each name, also for those that are only tied to one."""
    origins = {name: name for name in checkpoint.tensors}
    for copy, original in checkpoint.model.network.all_tied_weights_keys.items():
        origins.setdefault(copy, original)
        origins.setdefault(original, copy)
    return origins


def _untied(base: Checkpoint, checkpoint: Checkpoint) -> set[str]:
    """Return the weights that the checkpoint ties, and its base does not."""
    ties = checkpoint.model.network.all_tied_weights_keys
    return set(ties.keys() - base.model.network.all_tied_weights_keys.keys())


def _cast(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    if not weight.is_floating_point():
        return weight
    cast = weight.to(dtype).contiguous()
    if dtype == torch.float16 and (cast.isinf() & weight.isfinite()).any():
        raise InputError(f"The weight {name} has values too large for fp16. Export in bf16 or fp32.")
    return cast
