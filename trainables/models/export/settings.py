"""Gives an export the user's own files of settings. They are copied, and edited only where they must differ.

`save_pretrained` would write them in this version's format, of which older versions misread parts without a word.
Files are taken by name, so a Trainer's state, logs and anything else that may hold data stay behind.
"""

import json
import shutil
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any

from transformers import AutoProcessor

from trainables.models.damage import read_config
from trainables.models.families.qwen3_vl import Qwen3VL, cap_images
from trainables.models.families.xgen_mm import IMAGE_SETTINGS, XGenMM
from trainables.models.given.checkpoint import is_checkpoint
from trainables.models.given.processor import chat_template, overlaid, processor_files
from trainables.models.precision import DTYPE_KEYS, TORCH_NAMES, declared_precision
from trainables.models.source import Source

_GENERATION = "generation_config.json"
_CONFIG = "config.json"
_PROCESSOR = "processor_config.json"
_TEMPLATE = "chat_template.jinja"
_OLD_TEMPLATE = "chat_template.json"
_OTHER_PARTS = ("video_preprocessor_config.json", "audio_tokenizer_config.json")
_OTHER_TEMPLATES = "additional_chat_templates/*.jinja"
_PIXEL_LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # older names, which win


def write_config(source: Source, folder: Path, precision: str, untie: bool) -> None:
    """Copy config.json, such that a loader's "auto" takes the weights as they were written."""
    original = read_config(source.folder() / _CONFIG)
    config = deepcopy(original)
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    if declared_precision(config) != precision:
        for part in parts:
            part.update({key: TORCH_NAMES[precision] for key in DTYPE_KEYS if part.get(key)})
    if untie:
        for part in filter(None, (config, config.get("text_config"))):
            part["tie_word_embeddings"] = False
    if source.family_class() is XGenMM:
        # Its published code runs on transformers 4, and keeps the canvases in two places.
        config.setdefault("torch_dtype", TORCH_NAMES[precision])
        if "grids" in source.image_processor:
            config["vision_encoder_config"]["anyres_grids"] = source.image_processor["grids"]
    if config == original:
        (folder / _CONFIG).write_bytes((source.folder() / _CONFIG).read_bytes())
    else:
        _write_json(folder / _CONFIG, config)


def copy_generation_config(base: Path, given: Path, folder: Path) -> None:
    """`given` is the user's adapter or checkpoint on `base`, whose own files come first. It may be `base` itself."""
    _copy(_nearest(_GENERATION, given, base), folder)


def copy_processor(base: Path, given: Path, folder: Path, tokenizer: Any) -> None:
    """Copy the files of the processor that the sweep has loaded from these two folders."""
    if given == base or not processor_files(given):
        _copy(processor_files(base), folder)
    else:
        _copy_overlaid(base, given, folder)
    has_image_settings = any((given / name).exists() for name in (_PROCESSOR, IMAGE_SETTINGS))
    owners = [given] if is_checkpoint(given) and has_image_settings else [given, base]
    for name in _OTHER_PARTS:
        _copy(_nearest(name, *owners), folder)
    # Each class of tokenizer has names of its own for its vocabulary.
    vocabularies = set(tokenizer.vocab_files_names.values())
    owner = given if any((given / name).exists() for name in vocabularies) else base
    for name in vocabularies:
        _copy(_nearest(name, owner), folder)
    for owner in reversed(owners):
        for template in owner.glob(_OTHER_TEMPLATES):
            (folder / template.parent.name).mkdir(exist_ok=True)
            _copy([template], folder / template.parent.name)


def _copy_overlaid(base: Path, given: Path, folder: Path) -> None:
    """`overlaid` links most files and writes two anew. The user's own replace those two where they say the same."""
    with overlaid(base, given) as used:
        _copy(processor_files(used), folder)
        rewritten = {file.name for file in processor_files(used) if not file.is_symlink()}
    template = chat_template(base, given)
    if _PROCESSOR in rewritten:
        (original,) = _nearest(_PROCESSOR, given, base)
        settings = read_config(original)
        if settings.pop("chat_template", template) == template and settings == read_config(
            folder / _PROCESSOR
        ):
            _copy([original], folder)
    if _TEMPLATE in rewritten:
        originals = [owner / name for owner in (base, given) for name in (_TEMPLATE, _OLD_TEMPLATE)]
        same = [file for file in originals if file.exists() and _template_in(file) == template]
        if same:
            (folder / _TEMPLATE).unlink()
            _copy(same, folder)


def _template_in(file: Path) -> object:
    if file.name == _OLD_TEMPLATE:
        return read_config(file).get("chat_template")
    return file.read_text(encoding="utf-8")


def edit_image_settings(source: Source, folder: Path, capped: bool) -> None:
    """Write the spec's `image_processor` options into the copied files, and with `capped` the family's cap."""
    capped = capped and issubclass(source.family_class(), Qwen3VL)
    if not capped and not source.image_processor:
        return
    trusted = source.trust_remote_code and source.family_class() is not XGenMM  # its code never runs here
    with source.files() as files:
        processor = AutoProcessor.from_pretrained(files, trust_remote_code=trusted)
    before = json.loads(processor.image_processor.to_json_string())
    if capped:
        cap_images(processor)
    source.configure_processor(processor)
    after = json.loads(processor.image_processor.to_json_string())
    changes = {key: after.get(key) for key in sorted(before | after) if after.get(key) != before.get(key)}
    # transformers 4 keeps these settings in a file of their own, and 5 within the processor's.
    for file in (folder / IMAGE_SETTINGS, folder / _PROCESSOR):
        content = read_config(file) if file.exists() else {}
        settings = content.get("image_processor") if file.name == _PROCESSOR else content
        if not settings or not changes:
            continue
        settings.update(changes)
        for limit, edge in _PIXEL_LIMITS.items():
            if "size" in changes and settings.get(limit):
                settings[limit] = changes["size"][edge]
        _write_json(file, content)


def _nearest(name: str, *owners: Path) -> list[Path]:
    """Return the first of these folders' files of this name, if any has one."""
    return [owner / name for owner in owners if (owner / name).exists()][:1]


def _copy(files: Iterable[Path], folder: Path) -> None:
    for file in files:
        shutil.copyfile(file, folder / file.name)


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
