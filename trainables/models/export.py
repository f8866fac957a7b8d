"""Writes a stack of changes in the forms that plain transformers and PEFT load, without holding the model."""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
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
from trainables.models.families.qwen3_vl import Qwen3VL, cap_images
from trainables.models.model import Model
from trainables.models.source import Source

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SHARDS = 16  # one is in memory at a time
_LEAST_SHARD = 2**26  # bytes


class _Files:
    """A checkpoint whose weights stay in its files. `model` has their names and shapes, and takes adapters."""

    def __init__(self, source: Source, capped: bool) -> None:
        kind, folder = source.family_class(), source.folder()
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            network = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        # PEFT puts an adapter on its layer's device, so each weight becomes a single 0 on the CPU.
        self.tensors = {
            name: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            for name, tensor in network.state_dict().items()
        }
        network.load_state_dict(self.tensors, assign=True)

        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        if capped and issubclass(kind, Qwen3VL):
            cap_images(processor)
        if source.image_processor:
            options = processor.image_processor.to_dict() | source.image_processor
            processor.image_processor = type(processor.image_processor).from_dict(options)

        self._places = self._places_in(folder, network)
        tied = {name for pair in network.all_tied_weights_keys.items() for name in pair}
        self.tensors = {name: own for name, own in self.tensors.items() if name in self._places}
        if missing := network.state_dict().keys() - self.tensors.keys() - tied:
            raise InputError(
                f"The files of {source.name} lack {len(missing)} weights, such as {min(missing)}."
            )
        self.model = Model(kind(network, processor), source.name)

    def _places_in(self, folder: Path, network: Any) -> dict[str, tuple[Path, str]]:
        """Each weight's file and its key there, which is often not its name in the network."""
        renamings = [own for own in get_model_conversion_mapping(network) if isinstance(own, WeightRenaming)]
        files = [folder / "model.safetensors"]
        if not files[0].is_file():
            index = json.loads((folder / "model.safetensors.index.json").read_bytes())
            files = [folder / name for name in sorted(set(index["weight_map"].values()))]
        places = {}
        for file in files:
            with safe_open(file, "pt") as opened:
                for key in opened.offset_keys():
                    name, _ = rename_source_key(key, renamings, [], network.base_model_prefix, self.tensors)
                    places[name if name in self.tensors else key] = file, key
        return places

    def read(self, name: str) -> Tensor:
        file, key = self._places[name]
        with safe_open(file, "pt", backend="pread") as opened:
            return opened.get_tensor(key)

    def keyed(self, shard: dict[str, Tensor]) -> dict[str, Tensor]:
        """Under the checkpoint's own keys, which other programs expect."""
        return {self._places[name][1] if name in self._places else name: own for name, own in shard.items()}


class _Loaded:
    """A checkpoint whose weights only loading can tell. It serves as `_Files` does.

    At the precision of its files, transformers maps them into memory and copies nothing.
    """

    def __init__(self, source: Source, dtype: str) -> None:
        self.model = Model.load(replace(source, dtype=dtype))
        network = self.model.network
        self.tensors = network.state_dict(keep_vars=True)
        for copy, original in network.all_tied_weights_keys.items():
            if self.tensors[copy] is self.tensors[original]:
                del self.tensors[copy]

    def read(self, name: str) -> Tensor:
        return self.tensors[name].detach().clone()

    def keyed(self, shard: dict[str, Tensor]) -> dict[str, Tensor]:
        return revert_weight_conversion(self.model.network, shard)


_Checkpoint = _Files | _Loaded


def _stored_precision(folder: Path) -> str:
    """The one that loses nothing of the checkpoint's weights."""
    kinds = set()
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as opened:
            kinds |= {opened.get_slice(key).get_dtype() for key in opened.offset_keys()}
    floats = [kind for kind in kinds if "F" in kind]
    return "bf16" if floats == ["BF16"] else "fp16" if floats == ["F16"] else "fp32"


def _opened(source: Source, adapters: Sequence[Path], capped: bool) -> _Checkpoint:
    own_code = source.trust_remote_code and any(source.folder().glob("*.py"))
    own_loader = not source.family_class().load.__module__.startswith("trainables.")
    configs = [LoraConfig.from_pretrained(str(own)) for own in adapters if any(own.glob("adapter_config.*"))]
    # PEFT's other ways to start an adapter, such as PiSSA, rewrite the weights beneath it as it loads.
    rewrites = any(config.init_lora_weights not in (True, False, "gaussian") for config in configs)
    if biased := next((config for config in configs if config.lora_bias), None):
        raise InputError(
            f"An adapter on {biased.base_model_name_or_path} has lora_bias, which an export cannot carry. "
            "Merge it into its model with PEFT, and sweep that checkpoint with finetuned: true."
        )
    checkpoint: _Checkpoint
    if own_code or own_loader or rewrites:
        checkpoint = _Loaded(source, "fp32" if rewrites else _stored_precision(source.folder()))
    else:
        checkpoint = _Files(source, capped)
    checkpoint.model.adapters.use(adapters)
    return checkpoint


def write_adapter(
    source: Source, adapters: Sequence[Path], folder: Path, base_name: str, capped: bool = True
) -> None:
    """One LoRA adapter on Base, with the stack's ranks side by side.

    Without `capped`, the processor lacks the family's default cap on images.
    """
    checkpoint = _opened(source, adapters, capped)
    model = checkpoint.model
    factors = model.adapters.factors()
    for name, neurons in model.adapters.pruned.items():
        # A pruned neuron costs one rank, which subtracts its column of the weight.
        weight = checkpoint.read(f"{name}.weight").to(DTYPES[source.dtype]).float()
        a, b = factors.get(name, (weight[:0], weight[:, :0]))
        picks = torch.nn.functional.one_hot(torch.tensor(neurons), weight.shape[1]).float()
        factors[name] = (
            torch.cat([a * (1 - picks.sum(0)), picks]),
            torch.cat([b, -weight[:, list(neurons)]], dim=1),
        )
    ranks = {name: len(a) for name, (a, _) in factors.items()}
    usual = max(ranks.values(), key=list(ranks.values()).count)
    others = {re.escape(name): rank for name, rank in ranks.items() if rank != usual}
    LoraConfig(
        r=usual,
        lora_alpha=usual,
        rank_pattern=others,
        alpha_pattern=others,
        target_modules="|".join(map(re.escape, factors)),
        base_model_name_or_path=base_name,
        revision=None if source.path else source.version,
        inference_mode=True,
    ).save_pretrained(str(folder))
    tensors = {
        f"base_model.model.{name}.lora_{part}.weight": tensor.contiguous()
        for name, pair in factors.items()
        for part, tensor in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    model.network.generation_config.save_pretrained(folder)
    model.family.processor.save_pretrained(folder)


def write_merged(
    source: Source,
    adapters: Sequence[Path],
    folder: Path,
    dtype: torch.dtype = torch.float32,
    capped: bool = True,
) -> None:
    """A whole checkpoint, which in fp32 answers greedily as the sweep did.

    Each weight is merged in fp32 and rounded to `dtype` once.
    """
    checkpoint = _opened(source, adapters, capped)
    model = checkpoint.model
    factors, pruned = model.adapters.factors(), model.adapters.pruned
    origins = _origins(checkpoint, changed={f"{layer}.weight" for layer in (*factors, *pruned)})

    @torch.no_grad()
    def merged(name: str) -> Tensor:
        weight, layer = checkpoint.read(origins[name]), name.removesuffix(".weight")
        if layer in factors:
            a, b = factors[layer]
            weight = weight.float().add_((b.flatten(1) @ a.flatten(1)).view_as(weight))
        if layer in pruned:
            weight[:, list(pruned[layer])] = 0
        return _rounded(name, weight, dtype)

    shapes = {
        name: torch.empty_like(own, dtype=dtype if own.is_floating_point() else None, device="meta")
        for name, own in ((name, checkpoint.tensors[origin]) for name, origin in origins.items())
    }
    total = sum(own.nbytes for own in shapes.values())
    split = split_torch_state_dict_into_shards(shapes, max_shard_size=max(_LEAST_SHARD, total // _SHARDS))
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    for file, names in split.filename_to_tensors.items():
        shard = checkpoint.keyed({name: merged(name) for name in names})
        save_file(shard, folder / file, metadata={"format": "pt"})
        files |= dict.fromkeys(shard, file)
        del shard
    if split.is_sharded:
        index = json.dumps({"metadata": split.metadata, "weight_map": files}, indent=2)
        (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")

    config = model.network.config
    config.architectures = [type(model.network).__name__]
    for part in (config, *filter(None, (getattr(config, key) for key in config.sub_configs))):
        part.dtype = dtype
    config.save_pretrained(folder)
    model.network.generation_config.save_pretrained(folder)
    model.family.processor.save_pretrained(folder)
    for code in source.folder().glob("*.py") if source.trust_remote_code else ():
        shutil.copy(code, folder)


def _origins(checkpoint: _Checkpoint, changed: set[str]) -> dict[str, str]:
    """The weights to write, each with the stored one that it starts from.

    An adapter on a tied weight changes only its own layer, so then the model is untied.
    """
    network, origins = checkpoint.model.network, {name: name for name in checkpoint.tensors}
    ties = network.all_tied_weights_keys.items()
    if any(name in changed for pair in ties for name in pair):
        network.config.tie_word_embeddings = network.config.get_text_config().tie_word_embeddings = False
        for copy, original in ties:
            origins.setdefault(copy, original)
            origins.setdefault(original, copy)
    return origins


def _rounded(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    if not weight.is_floating_point():
        return weight
    rounded = weight.to(dtype).contiguous()
    if dtype == torch.float16 and (rounded.isinf() & weight.isfinite()).any():
        raise InputError(f"The weight {name} has values too large for fp16. Export in bf16 or fp32.")
    return rounded
