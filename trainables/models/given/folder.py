"""What an adapter's folder holds, and what of that cannot run here. Needs no torch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trainables.errors import InputError
from trainables.keys import file_key, key_of
from trainables.models.damage import check_weights, read_config

CONFIG = "adapter_config.json"
DELTAS_FILE = "weight_deltas.safetensors"  # of a trial that has trained full weights
SCALE_FILE = "vanilla_scale.json"  # beside the adapter of a trial that scales Vanilla's change
REWRITE_FILE = "rewrites_vanilla"  # beside the adapter of a trial whose first half of ranks cancels Vanilla's
MERGE_FIRST = "Merge it into its model, and give that checkpoint with finetuned: true."

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # PEFT reads the first that is there
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".npz", ".npy", ".h5", ".gguf")
# As LLaVA's training scripts, and those derived from them, name what they trained besides the adapter.
_EXTRA_WEIGHTS = re.compile(r"(non_lora_trainables|non_lora_state_dict|mm_projector)\.(bin|pth?|safetensors)")
_TRAINER_STATE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|training_args|rng_state|random_states|dl_state_dict"
    r"|custom_checkpoint|pytorch_model_fsdp)([_-]\d+)*\.\w+"
)
_TRAINER_FOLDERS = re.compile(r"(tmp-)?checkpoint.*|global_step\d+|optimizer_\d+|runs|logs|wandb|mlruns|\..*")

# The types that change one layer at a time. Others add tokens, or pass state from layer to layer.
TYPES = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA", "FOURIERFT", "HRA", "LN_TUNING")
_UNSUPPORTED_OPTIONS = ("alora_invocation_tokens", "layer_replication", "arrow_config", "megatron_config")
# These rewrite the backbone from calibration data, which is not saved with the adapter.
_NEED_DATA = ("corda", "astra", "lora_ga")
_KEEP_BACKBONE = (True, False, None, "gaussian", "eva", "orthogonal")
_VARIANTS = (
    "use_dora",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "use_qalora",
    "use_bdlora",
    "kasa_config",
    "velora_config",
    "monteclora_config",
)
_LORA_TENSOR = re.compile(r".*\.lora_(A\.weight|B\.weight|B\.bias)")


@dataclass(frozen=True)
class AdapterFolder:
    path: Path
    config: dict[str, Any]
    weights: Path
    shapes: dict[str, list[int]]  # of its tensors; unknown for a pickle
    extra_weights: tuple[Path, ...]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return a folder's adapter, or refuse it."""
        if not (path / CONFIG).exists():
            raise InputError(f"The adapter in {path} has no {CONFIG}. Name the folder that PEFT saved it to.")
        config = read_config(path / CONFIG)
        _check_config(path, config)
        weights = next((path / name for name in _WEIGHTS if (path / name).exists()), None)
        if weights is None:
            raise InputError(f"The adapter in {path} has no {' or '.join(_WEIGHTS)}. Copy or save it again.")
        shapes = check_weights(weights)
        extra_weights = tuple(_other_weights(path))
        for file in extra_weights:
            if file.parent != path or not _EXTRA_WEIGHTS.fullmatch(file.name):
                raise InputError(
                    f"{file} lies beside an adapter, and PEFT would not load it. If it holds weights that were "
                    f"trained too, save them under their names in the model as non_lora_trainables.bin "
                    "in the adapter's folder. If not, move it away."
                )
            check_weights(file, may_be_empty=True)
        return cls(path, config, weights, shapes, extra_weights)

    @property
    def key(self) -> str:
        """A hash of all the weights and settings."""
        parts: list[object] = [file_key(self.weights), self.config | {"base_model_name_or_path": None}]
        parts += [file_key(file) for file in self.extra_weights]
        # Earlier versions ran these wrongly, so their stored results must not be found.
        vision = [shape for name, shape in self.shapes.items() if re.search("vis|projector|connector", name)]
        if self.rewrites_backbone or (vision and all(len(shape) != 2 for shape in vision)):
            parts.append(2)
        return key_of(*parts)

    @property
    def rewrites_backbone(self) -> bool:
        """Whether PEFT may change the backbone's own weights as it loads the adapter, as for PiSSA."""
        return self.config.get("init_lora_weights") not in _KEEP_BACKBONE

    @property
    def beyond_lora(self) -> str | None:
        """Name what makes the adapter more than low-rank terms added to layers, if anything does."""
        if self.config["peft_type"] != "LORA":
            return f"the type {self.config['peft_type']}"
        if self.rewrites_backbone:
            return f"init_lora_weights: {self.config['init_lora_weights']}"
        options = [option for option in _VARIANTS if self.config.get(option)]
        files = [file.name for file in self.extra_weights]
        tensors = [f"the tensor {name}" for name in self.shapes if not _LORA_TENSOR.fullmatch(name)]
        return next(iter(options + files + tensors), None)

    def require_lora(self, purpose: str, advice: str) -> None:
        if self.beyond_lora:
            raise InputError(
                f"{purpose} needs plain LoRA, and the adapter in {self.path} has {self.beyond_lora}. {advice}"
            )

    def require_lora_for_zero3(self) -> None:
        self.require_lora("resources.zero_stage 3", f"Use stage 2. Or: {MERGE_FIRST}")


def _check_config(path: Path, config: dict[str, Any]) -> None:
    if config.get("peft_type") not in TYPES:
        raise InputError(
            f"The adapter in {path} is of type {config.get('peft_type')}. "
            f"Supported types: {', '.join(TYPES)}. {MERGE_FIRST}"
        )
    for option in _UNSUPPORTED_OPTIONS:
        if config.get(option):
            raise InputError(f"The adapter in {path} has {option}, which is not supported. {MERGE_FIRST}")
    if config.get("init_lora_weights") in _NEED_DATA:
        raise InputError(
            f"The adapter in {path} has init_lora_weights: {config['init_lora_weights']}, so it fits weights "
            "that were not saved with it. Save it with PEFT's path_initial_model_for_weight_conversion."
        )


def _other_weights(folder: Path) -> list[Path]:
    """Return the files of weights in and below an adapter's folder, except its own and a Trainer's state."""
    found = []
    for entry in sorted(folder.iterdir()):
        if entry.is_dir():
            if not (entry.is_symlink() or _TRAINER_FOLDERS.fullmatch(entry.name) or _is_a_model(entry)):
                found += _other_weights(entry)
        elif entry.suffix in _WEIGHT_SUFFIXES and not _is_known(entry.name):
            found.append(entry)
    return found


def _is_known(name: str) -> bool:
    return name in (*_WEIGHTS, DELTAS_FILE) or name.startswith(".") or bool(_TRAINER_STATE.fullmatch(name))


def _is_a_model(folder: Path) -> bool:
    """Return whether a folder holds another adapter or a whole model, and so no part of this one."""
    config = folder / "config.json"
    return (folder / CONFIG).exists() or (config.exists() and "model_type" in read_config(config))
