"""Runs any adapter as PEFT does, without letting PEFT near the shared backbone.

PEFT loads the adapter on a second copy of the model. What then differs from the backbone is kept: PEFT's layers,
and the weights that were rewritten or trained. These stand in for the backbone's own while the adapter is on.
A whole fine-tuned checkpoint is such a second copy already, and is held in the same way.
"""

import copy
import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from trainables.errors import InputError
from trainables.models.changes import Change, faded
from trainables.models.given.checkpoint import is_checkpoint
from trainables.models.given.folder import MERGE_FIRST
from trainables.models.given.tensors import PREFIX, Names, SavedAdapter, read_tensors


@dataclass(eq=False, kw_only=True)
class Replacement(Change):
    backbone: Mapping[str, nn.Module]  # its modules by name, without any adapter's wrappers
    wrappers: dict[str, Any]  # PEFT's, by the name of the module that each wraps
    weights: dict[str, nn.Parameter]
    _scale: float | None = field(default=None, init=False)  # None while it is off
    _undo: ExitStack = field(default_factory=ExitStack, init=False)
    _faded: dict[float, dict[str, nn.Parameter]] = field(default_factory=dict, init=False)  # by scale

    def switch(self, scale: float | None) -> None:
        """Put this share of the change on the backbone, or with None take it off."""
        if scale == self._scale:
            return
        self._undo.close()
        self._scale = None
        if scale is None:
            return
        # The parameter is exchanged and not its values, so a tied weight changes only where PEFT changed it.
        for name, weight in (self.weights if scale == 1 else self._faded_weights(scale)).items():
            module, _, kind = name.rpartition(".")
            self._undo.callback(setattr, self.backbone[module], kind, getattr(self.backbone[module], kind))
            setattr(self.backbone[module], kind, weight)
        # The module itself stays in the network, so that a trial's adapter and hooks go on top of it.
        for name, layer in self.wrappers.items() if scale == 1 else ():
            vars(self.backbone[name])["forward"] = layer.forward
            self._undo.callback(vars(self.backbone[name]).pop, "forward")
        self._scale = scale

    @torch.no_grad()
    def _faded_weights(self, scale: float) -> dict[str, nn.Parameter]:
        """Return the weights at this scale. They are merged, since not every kind of layer has a factor."""
        if scale not in self._faded:
            self._faded.clear()
            weights = {}
            for name in self.changed:
                module, _, kind = name.rpartition(".")
                own, merged = getattr(self.backbone[module], kind), self.merged(name)
                assert merged is not None
                weights[name] = nn.Parameter(faded(own, merged, scale).to(own.dtype), requires_grad=False)
            self._faded[scale] = weights
        return self._faded[scale]

    def free_faded_weights(self) -> None:
        self._faded.clear()

    @property
    def layers(self) -> list[str]:
        return [tensor.rpartition(".")[0] for tensor in self.changed]

    @property
    def changed(self) -> set[str]:
        """The names of the tensors that merging it may change."""
        wrapped = {name: layer.get_base_layer() for name, layer in self.wrappers.items()}
        names = {name for layer, base in wrapped.items() for name, _ in base.named_parameters(layer)}
        return names | self.weights.keys()

    def merged(self, name: str) -> Tensor | None:
        """Return a copy of a tensor as PEFT merges it, in fp32, or None if the adapter leaves it alone."""
        module, _, kind = name.rpartition(".")
        if module not in self.wrappers:
            return self.weights[name].data.to(torch.float32, copy=True) if name in self.weights else None
        layer = copy.deepcopy(self.wrappers[module]).float()
        try:
            layer.merge()
        except (RuntimeError, NotImplementedError, ValueError) as error:
            raise InputError(f"PEFT cannot merge {module} of the adapter in {self.folder}: {error}") from None
        return getattr(layer.get_base_layer(), kind).data


@torch.no_grad()
def load_on_copy(adapter: SavedAdapter, network: Any, names: Names, projector: str) -> None:
    """Have PEFT put the adapter on a network of its own, and add the weights that were saved beside it."""
    path = adapter.folder.path
    weights = dict(network.named_parameters(remove_duplicate=False))
    mapping: dict[Any, str] = {re.compile(f"^{re.escape(old)}$"): new for old, new in adapter.renamed.items()}
    device = network.device
    # Fast PiSSA draws random numbers, and every worker must come to the same model.
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        try:
            options: dict[str, Any] = {"strict_adapter_check": "error", "torch_device": "cpu"}
            PeftModel.from_pretrained(
                network, str(path), config=adapter.config, key_mapping=mapping, **options
            )
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, KeyError, TypeError, ImportError) as error:
            cause = " ".join(str(error).split())[:400]
            raise InputError(f"The adapter in {path} does not fit this model. PEFT says: {cause}") from None
    for file in adapter.folder.extra_weights:
        for key, tensor in read_tensors(file).items():
            name = names.current(key.removeprefix(PREFIX).replace(".base_layer.", "."))
            weight = weights.get(name, weights.get(f"{projector}.{key}"))
            if weight is None or weight.shape != tensor.shape:
                raise InputError(
                    f"{file} does not fit this model, which has no {key} of shape {list(tensor.shape)}. "
                    f"{MERGE_FIRST}"
                )
            weight.copy_(tensor)


def differences(
    folder: Path, network: Any, backbone: Mapping[str, nn.Module], device: torch.device
) -> tuple[dict[str, Any], dict[str, nn.Parameter]]:
    """Return PEFT's layers in the copy `network`, and its weights that are not the backbone's, on `device`."""
    layers, weights = {}, {}
    advice = "Give it without `base`." if is_checkpoint(folder) else MERGE_FIRST
    network.requires_grad_(False)
    for name, original in backbone.items():  # a module comes before those inside it
        module = network.get_submodule(name)
        if isinstance(module, ModulesToSaveWrapper):
            module = module.modules_to_save["default"]
            network.set_submodule(name, module)
        elif isinstance(module, TrainableTokensWrapper):
            module = module.token_adapter
        if isinstance(module, BaseTunerLayer):
            if any(other.startswith(f"{name}.") for other in backbone):
                raise InputError(
                    f"The adapter in {folder} wraps {name}, which is more than a layer. {MERGE_FIRST}"
                )
            layers[name], module = module, module.get_base_layer()
        for kind, weight in module.named_parameters(recurse=False):
            own = getattr(original, kind)
            weight.data = weight.data.to(device, own.dtype)
            if torch.equal(weight, own):
                weight.data = own.data  # so that the copy takes no memory
            else:
                weights[f"{name}.{kind}"] = weight
        for kind in module.state_dict().keys() & dict(module.named_buffers(recurse=False)):
            if not torch.equal(getattr(module, kind).to(device), getattr(original, kind)):
                raise InputError(f"{folder} changes {name}.{kind}, which is no weight. {advice}")
    return {name: layer.to(device) for name, layer in layers.items()}, weights
