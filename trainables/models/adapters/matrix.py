"""A LoRA adapter held as one matrix, so that joining, casting or updating it is one kernel for all its layers."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from more_itertools import batched
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor

from trainables.models.changes import Change, Scale
from trainables.models.given.folder import SCALE_FILE
from trainables.models.given.tensors import PREFIX
from trainables.models.lora import Lora, target_modules

WEIGHTS_FILE = "adapter_model.safetensors"
Shapes = Mapping[str, tuple[int, int]]  # by layer, in the network's order: its inputs and its outputs


def tensor_names(layer: str) -> tuple[str, str]:
    """Return the names under which PEFT saves a layer's A and B."""
    return f"{PREFIX}{layer}.lora_A.weight", f"{PREFIX}{layer}.lora_B.weight"


def by_layer(matrix: Tensor, shapes: Shapes) -> dict[str, tuple[Tensor, ...]]:
    """Return views of each layer's A, [rank, inputs], and transposed B, [rank, outputs]."""
    parts = matrix.split([size for shape in shapes.values() for size in shape], dim=1)
    return dict(zip(shapes, batched(parts, 2), strict=True))


@dataclass(eq=False, kw_only=True)
class LoraMatrix(Change):
    """`matrix` is in fp32 and has a row for each rank. Its columns hold each layer's A and then its transposed B."""

    shapes: Shapes = field(repr=False)
    matrix: Tensor = field(repr=False)
    lora: Lora
    in_language_model: bool  # whether all its layers are, so that each reads one sequence of tokens

    @property
    def layers(self) -> list[str]:
        return list(self.shapes)

    @property
    def scaling(self) -> float:
        return self.lora.alpha / self.lora.rank

    @property
    def in_effect(self) -> Tensor:
        """The matrix that a pass uses."""
        return self.matrix

    @property
    def weights(self) -> list[Any]:
        """The parameters that train."""
        return [self.matrix]

    def named(self, like_weights: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return views of the weights, or of their gradients or masks, with PEFT's names and shapes."""
        (matrix,) = like_weights
        named: dict[str, Tensor] = {}
        for layer, (a, transposed_b) in by_layer(matrix, self.shapes).items():
            named.update(zip(tensor_names(layer), (a, transposed_b.T), strict=True))
        return named

    def attach(self, network: Any, scale: Scale) -> None:
        # ZeRO-3 partitions only the network's own parameters. In a module that is never called, it meets no hook
        # of an earlier engine, which would not know it.
        if self.matrix.requires_grad:
            layer = network.get_submodule(next(iter(self.shapes)))
            layer.add_module(f"lora_{self.name}", torch.nn.ParameterList([self.matrix]))
            self.hooks.callback(delattr, layer, f"lora_{self.name}")

    def save(self, folder: Path, network: Any, base_name: str) -> None:
        """Write it in PEFT's format."""
        LoraConfig(
            r=self.lora.rank,
            lora_alpha=self.lora.alpha,
            lora_dropout=self.lora.dropout,
            target_modules=target_modules(network, self.shapes),
            base_model_name_or_path=base_name,
            inference_mode=True,
        ).save_pretrained(str(folder))
        views = LoraMatrix.named(self, [self.in_effect.detach().cpu()])
        copies = {name: view.clone(memory_format=torch.contiguous_format) for name, view in views.items()}
        save_file(copies, folder / WEIGHTS_FILE)
        save_vanilla_scale(self, folder)


def save_vanilla_scale(change: Change, folder: Path) -> None:
    if change.vanilla_scale != 1:
        (folder / SCALE_FILE).write_text(json.dumps(change.vanilla_scale), encoding="utf-8")


def joined(tensors: Mapping[str, Tensor], shapes: Shapes) -> Tensor:
    """Return the matrix of tensors that have PEFT's names."""
    parts = []
    for a, b in map(tensor_names, shapes):
        parts += [tensors[a].float(), tensors[b].float().T]
    return torch.cat(parts, dim=1)


@lru_cache(maxsize=1)  # a sweep's trials mostly start alike, and a large model's draws take a while
def initial_matrix(lora: Lora, layers: tuple[tuple[int, int, bool], ...]) -> Tensor:
    """Draw a new adapter for layers that are given as their inputs, their outputs and whether they are visual."""
    # Each tower has a generator, so that it starts the same whether or not the other is trained too.
    language_rng = torch.Generator().manual_seed(lora.seed)
    vision_rng = torch.Generator().manual_seed(lora.seed + 2**31)
    parts = []
    for inputs, outputs, is_visual in layers:
        generator = vision_rng if is_visual else language_rng
        bound = inputs**-0.5
        parts.append(torch.empty(lora.rank, inputs).uniform_(-bound, bound, generator=generator))
        parts.append(lora.noise * torch.randn(outputs, lora.rank, generator=generator).T)
    return torch.cat(parts, dim=1)
