"""The stack of LoRA adapters on a backbone: frozen ones such as Vanilla, then at most one in training."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, LoraModel
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file

from trainables.errors import InputError

_TRIAL = "trial"
_WEIGHTS = "adapter_model.safetensors"


class Adapters:
    """The backbone's own weights are never touched, so a trial cannot affect the next one."""

    def __init__(self, network: Any, language_model: str) -> None:
        self._network = network
        self._language_model = language_model
        self._tuner: Any = None
        self._layers: list[Any] = []
        self._frozen: list[Path] = []
        self._active: list[str] = []
        linear = network.get_submodule(language_model).named_modules()
        self._linear = sorted(
            {name.rpartition(".")[2] for name, m in linear if isinstance(m, torch.nn.Linear)}
        )

    def use(self, folders: Sequence[Path]) -> None:
        """Make the stack exactly these saved adapters, frozen. Those already in place stay loaded."""
        while self._active and (
            self._active[-1] == _TRIAL or self._frozen != list(folders[: len(self._frozen)])
        ):
            name = self._active.pop()
            self._activate(self._active)
            self._tuner.delete_adapter(name)
            del self._frozen[len(self._active) :]
        for folder in folders[len(self._frozen) :]:
            self._load(folder)

    def start(
        self, rank: int, alpha: float, dropout: float, noise: float, seed: int
    ) -> list[torch.nn.Parameter]:
        """Put a new adapter on every linear layer of the language model, and return its weights.

        `noise` is the deviation of the B matrices. At 0 the adapter starts as the identity.
        """
        # Short names such as q_proj would match the vision tower too.
        targets = rf"{re.escape(self._language_model)}\..*\.({'|'.join(self._linear)})"
        self._add(_TRIAL, LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=targets))
        generator = torch.Generator().manual_seed(seed)
        weights = self._weights(_TRIAL)
        for name, weight in weights.items():
            if ".lora_A." in name:
                bound = weight.shape[1] ** -0.5
                values = torch.empty(weight.shape).uniform_(-bound, bound, generator=generator)
            else:
                values = noise * torch.randn(weight.shape, generator=generator)
            weight.requires_grad_(True).data.copy_(values)
        return list(weights.values())

    def save(self, folder: Path, base_name: str) -> None:
        """Write the adapter in training in PEFT's format."""
        config = replace(
            self._tuner.peft_config[_TRIAL], base_model_name_or_path=base_name, inference_mode=True
        )
        config.save_pretrained(str(folder))
        save_file(
            {name: w.detach().cpu().clone() for name, w in self._weights(_TRIAL).items()}, folder / _WEIGHTS
        )

    @contextmanager
    def teacher(self) -> Iterator[None]:
        """Switch off the adapter in training and no other, which gives Vanilla and not Base."""
        self._activate([name for name in self._active if name != _TRIAL])
        try:
            yield
        finally:
            self._activate(self._active)

    def set_dropout(self, on: bool) -> None:
        for layer in self._layers:
            if _TRIAL in layer.lora_dropout:
                layer.lora_dropout[_TRIAL].training = on

    def _activate(self, names: list[str]) -> None:
        # PEFT's set_adapter also rewrites requires_grad, which must hold still between forward and backward.
        for layer in self._layers:
            layer._active_adapter = list(names)

    def _add(self, name: str, config: Any) -> None:
        if self._tuner is None:
            self._tuner = LoraModel(self._network, config, name)
        else:
            self._tuner.peft_config[name] = config
            self._tuner.inject_adapter(self._network, name)
        self._tuner._cast_adapter_dtype(name)  # fp32 adapters on a half-precision backbone, as PeftModel does
        self._network.requires_grad_(False).eval()
        self._layers = [module for module in self._network.modules() if isinstance(module, LoraLayer)]
        self._active.append(name)
        self._activate(self._active)

    def _weights(self, adapter: str) -> dict[str, torch.nn.Parameter]:
        """An adapter's tensors under the names that PEFT saves."""
        return {
            f"base_model.model.{name.replace(f'.{adapter}.', '.')}": weight
            for name, weight in self._network.named_parameters()
            if f".{adapter}." in name
        }

    def _load(self, folder: Path) -> None:
        name = f"frozen_{len(self._frozen)}"
        saved = load_file(folder / _WEIGHTS)
        self._add(name, LoraConfig.from_pretrained(str(folder)))
        self._frozen.append(folder)
        weights = self._weights(name)
        # PEFT would load such an adapter without a word, and it would do nothing.
        unmatched = [k for k in saved.keys() | weights.keys() if k not in saved or k not in weights]
        if unmatched:
            self.use(self._frozen[:-1])
            raise InputError(
                f"The adapter in {folder} does not fit this model: {len(unmatched)} tensors have no match, "
                f"such as {min(unmatched)}."
            )
        for key, weight in weights.items():
            weight.data.copy_(saved[key])
