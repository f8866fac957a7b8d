"""A checkpoint that is read one weight at a time, with a stack of changes on it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key, revert_weight_conversion

from trainables.errors import InputError
from trainables.models.export.settings import (
    copy_generation_config,
    copy_processor,
    edit_image_settings,
)
from trainables.models.families.general import General
from trainables.models.files import weight_files
from trainables.models.given.folder import CONFIG, AdapterFolder
from trainables.models.given.tensors import with_shapes
from trainables.models.model import DTYPES, Model
from trainables.models.precision import weight_counts
from trainables.models.source import Source


class LazyCheckpoint:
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
    """A checkpoint that has to be loaded to tell its weights. It has the interface of `LazyCheckpoint`.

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


Checkpoint = LazyCheckpoint | _LoadedCheckpoint


def _lossless_precision(folder: Path) -> str:
    """Return the precision that loses nothing of the checkpoint's weights."""
    precision, *others = weight_counts(folder)
    return "fp32" if others else precision


def has_plugin_loader(source: Source) -> bool:
    return not source.family_class().load.__module__.startswith("trainables.")


def with_own_processor(source: Source, adapters: Sequence[Path]) -> Source:
    return source.with_processor_of(adapters[0]) if adapters and not source.processor else source


def adapter_folders(adapters: Sequence[Path]) -> list[AdapterFolder]:
    return [with_shapes(AdapterFolder.read(adapter)) for adapter in adapters if (adapter / CONFIG).exists()]


def open_checkpoint(source: Source, adapters: Sequence[Path]) -> Checkpoint:
    remote_code = source.trust_remote_code and any(source.folder().glob("*.py"))
    needs_weights = any(adapter.beyond_lora for adapter in adapter_folders(adapters))
    checkpoint: Checkpoint
    # Some architectures' weights are fused or split when they are loaded, as experts are.
    if (
        remote_code
        or has_plugin_loader(source)
        or needs_weights
        or issubclass(source.family_class(), General)
    ):
        dtype = "fp32" if needs_weights else _lossless_precision(source.folder())
        checkpoint = _LoadedCheckpoint(source, dtype)
    else:
        checkpoint = LazyCheckpoint(source)
    checkpoint.model.adapters.use(adapters)
    return checkpoint


def write_settings(
    source: Source, adapters: Sequence[Path], model: Model, folder: Path, capped: bool
) -> None:
    """Write the processor and the generation config. Only a user's adapter or checkpoint has such files."""
    base = source.folder()
    given = source.processor or next(iter(adapters), base)
    copy_generation_config(base, given, folder)
    if has_plugin_loader(source):  # only the plugin knows which files its processor is made of
        model.family.processor.save_pretrained(folder)
    else:
        copy_processor(base, given, folder, model.family.processor.tokenizer)
        edit_image_settings(source, folder, capped)
