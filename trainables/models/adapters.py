"""The stack of changes on a backbone: saved ones such as Vanilla, then at most one that a trial is making.

A change is a LoRA adapter or a list of pruned neurons.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.lora import Linear, LoraLayer
from safetensors.torch import load_file, save_file

from trainables.errors import InputError
from trainables.keys import file_key, key_of
from trainables.models.families import Family
from trainables.models.lora import Lora

_TRIAL = "trial"
_WEIGHTS, _PRUNED = "adapter_model.safetensors", "pruned.json"

Neurons = Mapping[str, Sequence[int]]  # by the layer whose inputs they are


@dataclass(eq=False)
class _Change:
    name: str
    folder: Path | None  # None for the trial's change
    pruned: Neurons | None = None
    on_vision: bool = False
    dropout: float = 0
    key: str = ""  # of a saved change's content
    hooks: ExitStack = field(default_factory=ExitStack)  # closing it removes them


class Adapters:
    """Applies changes without touching the backbone's own weights, so that a trial cannot affect the next one."""

    def __init__(self, family: Family) -> None:
        self._network = family.network
        self._vision_layers = set(family.linear["vision"])
        self.peft_model: Any = None  # around the network, from its first adapter on
        self._layers: list[Any] = []
        self._stack: list[_Change] = []
        self._active: list[_Change] = []
        self._dropout = False

    @property
    def saved(self) -> list[Path]:
        return [change.folder for change in self._stack if change.folder]

    @property
    def saved_key(self) -> str:
        return " ".join(change.key for change in self._stack if change.folder)

    @property
    def dropout_is_active(self) -> bool:
        """Whether two passes over the same tokens differ."""
        return self._dropout and any(change.dropout for change in self._active)

    @property
    def pruned(self) -> dict[str, Sequence[int]]:
        return {layer: neurons for change in self._stack for layer, neurons in (change.pruned or {}).items()}

    @property
    def trains_vision(self) -> bool:
        """Whether the trial's change is active and alters the vision side."""
        return any(change.on_vision and not change.folder for change in self._active)

    @property
    def saved_vision_changes(self) -> tuple[Path, ...]:
        return tuple(change.folder for change in self._active if change.on_vision and change.folder)

    def factors(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Return, by layer, A and B such that B·A is all that the adapters add to its weight."""
        return {
            name: (
                torch.cat([a.weight for a in layer.lora_A.values()]),
                torch.cat([b.weight * layer.scaling[key] for key, b in layer.lora_B.items()], dim=1),
            )
            for name, layer in self._network.named_modules()
            if isinstance(layer, LoraLayer) and len(layer.lora_A)
        }

    def use(self, folders: Sequence[Path]) -> None:
        """Make the stack exactly these saved changes, frozen. Those already in place stay loaded."""
        while [change.folder for change in self._stack] != list(folders[: len(self._stack)]):
            change = self._stack.pop()
            self._activate(self._stack)
            change.hooks.close()
            if change.pruned is None:
                self.peft_model.base_model.delete_adapter(change.name)
        for folder in folders[len(self._stack) :]:
            self._load(folder)

    def start(self, layers: Sequence[str], lora: Lora) -> dict[str, torch.nn.Parameter]:
        """Put a new adapter on these linear layers, and return its weights by name."""
        targets = "|".join(map(re.escape, layers))
        config = LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=targets
        )
        self._add_lora(_Change(_TRIAL, None, dropout=lora.dropout), config)
        # Each tower has a generator, so that it starts the same whether or not the other is trained too.
        language_rng = torch.Generator().manual_seed(lora.seed)
        vision_rng = torch.Generator().manual_seed(lora.seed + 2**31)
        weights = self._weights(_TRIAL)
        for name, weight in weights.items():
            generator = vision_rng if _layer_of(name) in self._vision_layers else language_rng
            if ".lora_A." in name:
                bound = weight.shape[1] ** -0.5
                values = torch.empty(weight.shape).uniform_(-bound, bound, generator=generator)
            else:
                values = lora.noise * torch.randn(weight.shape, generator=generator)
            weight.requires_grad_(True).data.copy_(values)
        return weights

    def prune(self, neurons: Neurons) -> None:
        """Make the trial's change one that holds these neurons at 0."""
        self._push(_Change(_TRIAL, None, neurons))

    def save(self, folder: Path, base_name: str) -> None:
        """Write the trial's change: an adapter in PEFT's format, or the list of neurons."""
        pruned = self._stack[-1].pruned
        if pruned is not None:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _PRUNED).write_text(json.dumps(pruned), encoding="utf-8")
            return
        config = self.peft_model.peft_config[_TRIAL]
        replace(config, base_model_name_or_path=base_name, inference_mode=True).save_pretrained(str(folder))
        weights = {name: weight.detach().cpu().clone() for name, weight in self._weights(_TRIAL).items()}
        save_file(weights, folder / _WEIGHTS)

    def teacher(self) -> AbstractContextManager[None]:
        """Switch off the trial's change and no other, which gives Vanilla and not Base."""
        return self._only([change for change in self._stack if change.folder])

    def disabled(self) -> AbstractContextManager[None]:
        """Switch off every change, which gives Base."""
        return self._only([])

    def set_dropout(self, on: bool) -> None:
        self._dropout = on
        for layer in self._layers:
            if _TRIAL in layer.lora_dropout:
                layer.lora_dropout[_TRIAL].training = on

    @contextmanager
    def _only(self, changes: list[_Change]) -> Iterator[None]:
        before = self._active
        self._activate(changes)
        try:
            yield
        finally:
            self._activate(before)

    def _activate(self, changes: list[_Change]) -> None:
        self._active = list(changes)
        # PEFT's set_adapter also rewrites requires_grad, which must hold still between forward and backward.
        for layer in self._layers:
            layer._active_adapter = [change.name for change in changes if change.pruned is None]

    def _push(self, change: _Change) -> None:
        layers = map(_layer_of, self._weights(change.name)) if change.pruned is None else change.pruned
        change.on_vision = not self._vision_layers.isdisjoint(layers)
        self._stack.append(change)
        self._activate(self._stack)
        # A new adapter wraps its layers, and a pruned neuron must be 0 for the wrapper too.
        for each in self._stack:
            each.hooks.close()
            for layer, neurons in (each.pruned or {}).items():
                hook = partial(self._zero_neurons, each, torch.tensor(neurons, device=self._network.device))
                each.hooks.enter_context(self._network.get_submodule(layer).register_forward_pre_hook(hook))

    def _zero_neurons(self, change: _Change, neurons: torch.Tensor, layer: Any, inputs: Any) -> Any:
        return inputs[0].index_fill(-1, neurons, 0) if change in self._active else None

    def _add_lora(self, change: _Change, config: Any) -> None:
        if self.peft_model is None:
            self.peft_model = PeftModel(self._network, config, change.name)
        else:
            self.peft_model.add_adapter(change.name, config)
        self._network.requires_grad_(False).eval()
        self._layers = [module for module in self._network.modules() if isinstance(module, LoraLayer)]
        for layer in self._layers:
            # In fp16 an adapter's small weights would vanish, so there PEFT computes it in fp32.
            if type(layer) is Linear and self._network.dtype != torch.float16:
                layer.forward = partial(_fused_forward, layer)
        self._push(change)

    def _weights(self, adapter: str) -> dict[str, torch.nn.Parameter]:
        """Return an adapter's tensors under the names that PEFT saves."""
        return {
            f"base_model.model.{name.replace(f'.{adapter}.', '.')}": weight
            for name, weight in self._network.named_parameters()
            if f".{adapter}." in name
        }

    def _load(self, folder: Path) -> None:
        name = f"frozen_{len(self._stack)}"
        files = (folder / file for file in (_PRUNED, _WEIGHTS, "adapter_config.json"))
        key = key_of([file_key(file) for file in files if file.exists()])
        if (folder / _PRUNED).exists():
            neurons = json.loads((folder / _PRUNED).read_bytes())
            return self._push(_Change(name, folder, neurons, key=key))
        saved = load_file(folder / _WEIGHTS)
        self._add_lora(_Change(name, folder, key=key), LoraConfig.from_pretrained(str(folder)))
        weights = self._weights(name)
        # PEFT would load such an adapter without a word, and it would do nothing.
        unmatched = saved.keys() ^ weights.keys()
        if unmatched:
            self.use(self.saved[:-1])
            raise InputError(
                f"The adapter in {folder} does not fit this model: {len(unmatched)} tensors have no match, "
                f"such as {min(unmatched)}."
            )
        for key, weight in weights.items():
            weight.data.copy_(saved[key])


def _fused_forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """Compute PEFT's forward pass, with each adapter added in place and at the backbone's precision."""
    if layer.lora_variant or any(layer.lora_bias.values()):
        return Linear.forward(layer, inputs)
    names = [name for name in layer._active_adapter if name in layer.lora_A]
    rows = inputs.flatten(0, -2)
    output = layer.base_layer(rows)
    for name in names:
        a, b = layer.lora_A[name].weight.to(rows.dtype), layer.lora_B[name].weight.to(rows.dtype)
        dropout = layer.lora_dropout[name]
        output.addmm_((dropout(rows) if dropout.training else rows) @ a.T, b.T, alpha=layer.scaling[name])
    return output.unflatten(0, inputs.shape[:-1])


def _layer_of(weight: str) -> str:
    return weight.removeprefix("base_model.model.").partition(".lora_")[0]
