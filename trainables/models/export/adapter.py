"""Writes a stack of changes as one LoRA adapter on Base."""

import re
from collections.abc import Sequence
from pathlib import Path
from statistics import mode

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor

from trainables.errors import InputError
from trainables.models.adapters.rewriting import new_factors
from trainables.models.export.checkpoint import (
    adapter_folders,
    open_checkpoint,
    with_own_processor,
    write_settings,
)
from trainables.models.families import OUTPUTS
from trainables.models.given.checkpoint import is_checkpoint
from trainables.models.given.folder import DELTAS_FILE, REWRITE_FILE
from trainables.models.lora import target_modules
from trainables.models.model import DTYPES
from trainables.models.source import Source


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
    for adapter in adapter_folders(adapters):
        adapter.require_lora("An export as an adapter", "Export it with --merge.")
    source = with_own_processor(source, adapters)
    checkpoint = open_checkpoint(source, adapters)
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
    write_settings(source, adapters, model, folder, capped)


def _without_inputs(weight: Tensor, a: Tensor, b: Tensor, neurons: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return factors with which `weight` + B·A ignores these inputs. Each costs a rank, to subtract its column."""
    picks = torch.nn.functional.one_hot(torch.tensor(neurons), weight.shape[1]).float()
    return torch.cat([a * (1 - picks.sum(0)), picks]), torch.cat([b, -weight[:, list(neurons)]], dim=1)
