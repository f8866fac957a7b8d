"""Writes a stack of changes in the forms that plain transformers and PEFT load."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import save_file

from trainables.models.model import Model
from trainables.models.source import Source


def _loaded(source: Source, adapters: Sequence[Path]) -> Model:
    model = Model.load(source)
    model.adapters.use(adapters)
    return model


def write_adapter(source: Source, adapters: Sequence[Path], folder: Path, base_name: str) -> None:
    """One LoRA adapter on Base, with the stack's ranks side by side."""
    model = _loaded(source, adapters)
    factors = model.adapters.factors()
    for name, neurons in model.adapters.pruned.items():
        # A pruned neuron costs one rank, which subtracts its column of the weight.
        weight = model.network.get_submodule(name).weight.float()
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
    source: Source, adapters: Sequence[Path], folder: Path, dtype: torch.dtype = torch.float32
) -> None:
    """A whole checkpoint, which in fp32 answers greedily as the sweep did."""
    model = _loaded(replace(source, dtype="fp32"), adapters)
    network, factors, pruned = model.network, model.adapters.factors(), model.adapters.pruned
    model.adapters.use([])
    for name, (a, b) in factors.items():
        network.set_submodule(name, layer := network.get_submodule(name).get_base_layer())
        layer.weight.data += b @ a
    for name, neurons in pruned.items():
        network.get_submodule(name).weight.data[:, list(neurons)] = 0
    vars(network).pop("peft_config", None)
    network.to(dtype).save_pretrained(folder)
    model.family.processor.save_pretrained(folder)
    for code in source.folder().glob("*.py") if source.trust_remote_code else ():
        shutil.copy(code, folder)
