"""Refuses a model or an adapter whose files cannot run, before anything is loaded."""

from pathlib import Path

from trainables.errors import InputError, suggest
from trainables.models.damage import check_weights
from trainables.models.families import families, xgen_mm
from trainables.models.families.text import is_text_only
from trainables.models.files import weight_files
from trainables.models.given import checkpoint as whole
from trainables.models.given import processor as beside
from trainables.models.given.folder import CONFIG as _ADAPTER_CONFIG
from trainables.models.given.folder import DELTAS_FILE, REWRITE_FILE, SCALE_FILE, AdapterFolder
from trainables.models.model_settings import ModelSettings
from trainables.models.source import model_config
from trainables.models.tiny import BUILT_IN


def check_adapter(
    folder: Path, settings: ModelSettings, base: Path | None, zero_stage: int | None
) -> list[str]:
    """Refuse a change on Base, or a file beside it, that cannot run. Return notices of what will not be used."""
    if whole.is_checkpoint(folder):
        check_folder(folder, settings.model_copy(update={"name": settings.label}))
        if zero_stage == 3:
            raise whole.not_under_zero3(folder)
    else:
        adapter = AdapterFolder.read(folder)
        if zero_stage == 3:
            adapter.require_lora_for_zero3()
    if any((folder / file).exists() for file in (SCALE_FILE, REWRITE_FILE, DELTAS_FILE)):
        raise InputError(
            f"{folder} is a trial's change to its Vanilla. `sweeper export` makes a model of it."
        )
    beside.check_processor_files(folder)
    if settings.name in BUILT_IN:
        return beside.check_generation_config(folder, None)
    # Until the base is here, a copy of its generation config cannot be told from the adapter's own.
    return beside.check_generation_config(folder, base) if base else []


def is_in_transformers(model_type: str) -> bool:
    """Say whether the installed transformers has it as a language or image-text model. That takes seconds to import."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES or is_text_only(model_type)


def check_config(folder: Path, settings: ModelSettings) -> None:
    name = settings.name
    config = model_config(folder, name)
    built_in = {key for key, family in families().items() if family.__module__.startswith("trainables.")}
    has_own_family = (settings.family or config["model_type"]) in families().keys() - built_in
    is_ported = config["model_type"] in xgen_mm.MODEL_TYPES and not has_own_family
    if is_ported:
        xgen_mm.check_release(folder, name, settings.family)
    is_installed = is_ported or config["model_type"] in built_in or is_in_transformers(config["model_type"])
    if config.get("auto_map") and not is_installed and not settings.trust_remote_code:
        raise InputError(
            f"The model '{name}' comes with code of its own, which would run with your rights. "
            "Read it, and to allow it give the model `trust_remote_code: true` and a `revision`."
        )
    if settings.family and settings.family not in families():
        hint = suggest(settings.family, families())
        raise InputError(f"The model '{name}' has the unknown family '{settings.family}'. {hint}")
    if not (settings.family or is_installed or config["model_type"] in families()):
        raise InputError(
            f"The model '{name}' is of type '{config['model_type']}', which is no image-text architecture "
            "and no decoder-only language model of the installed transformers. Install a transformers that has "
            "it, or add a family under `plugins`. If it brings its own code, set its `family` to `general` or `text`."
        )
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    keys = [key for part in parts for key in ("quantization_config", "quantization") if part.get(key)]
    if keys:
        raise InputError(
            f"The model '{name}' is quantized, as {keys[0]} in its config.json says, and unlearning needs "
            "full weights. Name the model that it was made from. An adapter that was trained on the quantized "
            "one can go on that: {name: FULL_MODEL, adapter: PATH}."
        )


def check_folder(folder: Path, settings: ModelSettings) -> None:
    check_config(folder, settings)
    beside.check_processor_files(folder)
    for file in weight_files(folder):
        if not file.is_file():
            raise InputError(
                f"The model '{settings.name}' lacks its weights, or some of them, as safetensors files: "
                f"{file.name} is missing. Copy or download it again, or save the model with save_pretrained."
            )
        if wrapped := [name for name in check_weights(file) if ".base_layer." in name]:
            raise InputError(
                f"{file} was saved with PEFT's layers still in it, such as {wrapped[0]}. "
                "Save the adapter alone, or the model after merge_and_unload."
            )
    if (folder / _ADAPTER_CONFIG).exists():  # transformers would put it on Base, out of this program's sight
        raise InputError(
            f"{folder} holds both a whole model and an adapter. Move the adapter to a folder of its own."
        )
