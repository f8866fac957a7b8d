"""Writes a stack of changes in the forms that plain transformers and PEFT load, without holding the model.

PEFT's `merge_and_unload` needs all the weights in memory, where this holds one shard. Its `add_weighted_adapter`
pads every layer to the sum of all ranks, and cannot express pruned neurons.
"""

import json
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import Any

import torch
import transformers
from huggingface_hub import split_torch_state_dict_into_shards
from peft import LoraConfig
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key, revert_weight_conversion

from trainables.errors import InputError
from trainables.models.adapters.rewriting import new_factors
from trainables.models.changes import DELTAS_FILE, faded
from trainables.models.export_settings import (
    copy_generation_config,
    copy_processor,
    edit_image_settings,
    write_config,
)
from trainables.models.families import OUTPUTS
from trainables.models.families.general import General
from trainables.models.families.xgen_mm import XGenMM
from trainables.models.files import download, weight_files
from trainables.models.given.checkpoint import is_checkpoint
from trainables.models.given.folder import CONFIG, REWRITE_FILE, AdapterFolder
from trainables.models.given.tensors import with_shapes
from trainables.models.lora import target_modules
from trainables.models.model import DTYPES, Model
from trainables.models.precision import weight_counts
from trainables.models.source import Source

_SHARDS = 16  # one is in memory at a time
_MIN_SHARD_BYTES = 2**26
_PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}


class _LazyCheckpoint:
    """A checkpoint whose weights stay in its files. `model` has their names and shapes, and takes adapters."""

    def __init__(self, source: Source) -> None:
        family_class = source.family_class()
        family_class.register()
        folder = source.folder()
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            network = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        # PEFT puts an adapter on its layer's device, so each weight becomes a single 0 on the CPU.
        self.tensors = {
            name: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            for name, tensor in network.state_dict().items()
        }
        network.load_state_dict(self.tensors, assign=True)

        with source.files() as files:
            processor = transformers.AutoProcessor.from_pretrained(files, trust_remote_code=False)
        source.configure_processor(processor)

        self._locations = self._locate_weights(folder, network)
        tied = {name for pair in network.all_tied_weights_keys.items() for name in pair}
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if name in self._locations}
        missing = network.state_dict().keys() - self.tensors.keys() - tied
        if missing:
            example = min(missing)
            raise InputError(f"The files of {source.name} lack {len(missing)} weights, such as {example}.")
        self.model = Model(family_class(network, processor), source)

    def _locate_weights(self, folder: Path, network: Any) -> dict[str, tuple[Path, str]]:
        """Return each weight's file and its key there, which is often not its name in the network."""
        renamings = [r for r in get_model_conversion_mapping(network) if isinstance(r, WeightRenaming)]
        locations = {}
        for file in weight_files(folder):
            with safe_open(file, "pt") as opened:
                for key in opened.offset_keys():
                    name, _ = rename_source_key(key, renamings, [], network.base_model_prefix, self.tensors)
                    locations[name if name in self.tensors else key] = file, key
        return locations

    def read(self, name: str) -> Tensor:
        file, key = self._locations[name]
        with safe_open(file, "pt", backend="pread") as opened:
            return opened.get_tensor(key)

    def with_stored_keys(self, shard: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return a shard under the checkpoint's original keys, which other programs expect."""
        return {self._locations[name][1] if name in self._locations else name: w for name, w in shard.items()}


class _LoadedCheckpoint:
    """A checkpoint that has to be loaded to tell its weights. It has the interface of `_LazyCheckpoint`.

    At the precision of its files, transformers maps them into memory and copies nothing.
    """

    def __init__(self, source: Source, dtype: str) -> None:
        network, processor = source.load(DTYPES[dtype])
        source.configure_processor(processor)
        self.model = Model(source.family_class()(network, processor), source)  # it makes no pass, so no check
        self.tensors = network.state_dict(keep_vars=True)
        for copy, original in network.all_tied_weights_keys.items():
            if self.tensors[copy] is self.tensors[original]:
                del self.tensors[copy]

    def read(self, name: str) -> Tensor:
        return self.tensors[name].detach().clone()

    def with_stored_keys(self, shard: dict[str, Tensor]) -> dict[str, Tensor]:
        return revert_weight_conversion(self.model.network, shard)


_Checkpoint = _LazyCheckpoint | _LoadedCheckpoint


def _lossless_precision(folder: Path) -> str:
    """Return the precision that loses nothing of the checkpoint's weights."""
    precision, *others = weight_counts(folder)
    return "fp32" if others else precision


def _has_plugin_loader(source: Source) -> bool:
    return not source.family_class().load.__module__.startswith("trainables.")


def _with_own_processor(source: Source, adapters: Sequence[Path]) -> Source:
    return source.with_processor_of(adapters[0]) if adapters and not source.processor else source


def _adapter_folders(adapters: Sequence[Path]) -> list[AdapterFolder]:
    return [with_shapes(AdapterFolder.read(adapter)) for adapter in adapters if (adapter / CONFIG).exists()]


def _open_checkpoint(source: Source, adapters: Sequence[Path]) -> _Checkpoint:
    remote_code = source.trust_remote_code and any(source.folder().glob("*.py"))
    needs_weights = any(adapter.beyond_lora for adapter in _adapter_folders(adapters))
    checkpoint: _Checkpoint
    # Some architectures' weights are fused or split when they are loaded, as experts are.
    if remote_code or _has_plugin_loader(source) or needs_weights or source.family_class() is General:
        dtype = "fp32" if needs_weights else _lossless_precision(source.folder())
        checkpoint = _LoadedCheckpoint(source, dtype)
    else:
        checkpoint = _LazyCheckpoint(source)
    checkpoint.model.adapters.use(adapters)
    return checkpoint


def write_adapter(
    source: Source, adapters: Sequence[Path], folder: Path, base_name: str, capped: bool = True
) -> None:
    """Write the stack as one LoRA adapter on Base, with its ranks concatenated.

    Without `capped`, the processor lacks the family's default cap on images.
    """
    if any((adapter / DELTAS_FILE).exists() for adapter in adapters):
        raise InputError(
            "This trial trained full weights, which no LoRA adapter can hold. Export it with --merge."
        )
    if any(map(is_checkpoint, adapters)):
        raise InputError(
            "Vanilla is a whole checkpoint, which no LoRA adapter can hold. Export it with --merge."
        )
    for adapter in _adapter_folders(adapters):
        adapter.require_lora("An export as an adapter", "Export it with --merge.")
    source = _with_own_processor(source, adapters)
    checkpoint = _open_checkpoint(source, adapters)
    model = checkpoint.model
    merger = model.adapters.merger()
    factors = dict(merger.factors)
    if (adapters[-1] / REWRITE_FILE).exists():
        # The ranks below cancel each other, but anyone could read Vanilla's change from them.
        factors |= new_factors(model.adapters.top)
    biases = {}
    added = {name: bias.clone() for name, bias in merger.biases.items()}
    for place, neurons in merger.pruned.items():
        name = place.removesuffix(OUTPUTS)
        weight = checkpoint.read(f"{name}.weight").to(DTYPES[source.dtype]).float()
        a, b = factors.get(name, (weight[:0], weight[:, :0]))
        if place.endswith(OUTPUTS):  # an output is an input of the transposed layer
            b, a = (factor.T for factor in _without_inputs(weight.T, b.T, a.T, neurons))
            if f"{name}.bias" in checkpoint.tensors:
                biases[name] = merger.merge(f"{name}.bias", checkpoint.read(f"{name}.bias")).float()
                added.pop(name, None)  # it is in the merged bias
            elif name in added:
                added[name][list(neurons)] = 0
        else:
            a, b = _without_inputs(weight, a, b, neurons)
        factors[name] = a, b
    ranks = {name: len(a) for name, (a, _) in factors.items()}
    usual = mode(ranks.values())
    others = {re.escape(name): rank for name, rank in ranks.items() if rank != usual}
    LoraConfig(
        r=usual,
        lora_alpha=usual,
        rank_pattern=others,
        alpha_pattern=others,
        target_modules=target_modules(model.network, factors),
        bias="lora_only" if biases else "none",  # no rank can cancel a bias, so the adapter replaces it
        lora_bias=bool(added),
        base_model_name_or_path=base_name,
        revision=None if source.path else source.version,
        inference_mode=True,
    ).save_pretrained(str(folder))
    tensors = {
        f"base_model.model.{name}.lora_{part}.weight": tensor.contiguous()
        for name, pair in factors.items()
        for part, tensor in zip("AB", pair, strict=True)
    }
    tensors |= {f"base_model.model.{name}.base_layer.bias": bias for name, bias in biases.items()}
    for name, (_, b) in factors.items() if added else ():
        tensors[f"base_model.model.{name}.lora_B.bias"] = added.get(name, b.new_zeros(len(b)))
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    _write_settings(source, adapters, model, folder, capped)


def _write_settings(
    source: Source, adapters: Sequence[Path], model: Model, folder: Path, capped: bool
) -> None:
    """Write the processor and the generation config. Only a user's adapter or checkpoint has such files."""
    base = source.folder()
    given = source.processor or next(iter(adapters), base)
    copy_generation_config(base, given, folder)
    if _has_plugin_loader(source):  # only the plugin knows which files its processor is made of
        model.family.processor.save_pretrained(folder)
    else:
        copy_processor(base, given, folder, model.family.processor.tokenizer)
        edit_image_settings(source, folder, capped)


def _without_inputs(weight: Tensor, a: Tensor, b: Tensor, neurons: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return factors with which `weight` + B·A ignores these inputs. Each costs a rank, to subtract its column."""
    picks = torch.nn.functional.one_hot(torch.tensor(neurons), weight.shape[1]).float()
    return torch.cat([a * (1 - picks.sum(0)), picks]), torch.cat([b, -weight[:, list(neurons)]], dim=1)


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
    source = _with_own_processor(source, adapters)
    if adapters and is_checkpoint(adapters[0]):
        # A whole Vanilla is written from its own files, so that exports of exports neither drift nor grow.
        vanilla, *changes = adapters
        with source.with_weights_of(vanilla) as own:
            checkpoint = _open_checkpoint(own, changes)
            is_scaled = checkpoint.model.adapters.merger().vanilla_scale != 1
            _write_merged(own, checkpoint, _open_checkpoint(source, []) if is_scaled else None, folder, dtype)
    else:
        checkpoint = _open_checkpoint(source, adapters)
        _write_merged(source, checkpoint, None, folder, dtype)
    _write_settings(source, adapters, checkpoint.model, folder, capped)
    if source.trust_remote_code or source.family_class() is XGenMM:
        for code in source.folder().glob("*.py"):
            shutil.copyfile(code, folder / code.name)


def _write_merged(
    source: Source, checkpoint: _Checkpoint, base: _Checkpoint | None, folder: Path, dtype: torch.dtype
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
    if _has_plugin_loader(source):  # the weights are those of the network that the plugin has made
        model.network.config.save_pretrained(folder)
        source = replace(source, path=folder, shared_copy=None)
    write_config(source, folder, _PRECISIONS[dtype], untie)


def _with_tied(checkpoint: _Checkpoint) -> dict[str, str]:
    """Return the stored weight for each name, also for those that are only tied to one."""
    origins = {name: name for name in checkpoint.tensors}
    for copy, original in checkpoint.model.network.all_tied_weights_keys.items():
        origins.setdefault(copy, original)
        origins.setdefault(original, copy)
    return origins


def _untied(base: _Checkpoint, checkpoint: _Checkpoint) -> set[str]:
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
