"""The tokenizer, image processor, chat template and generation config that were saved beside an adapter."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from trainables.errors import InputError
from trainables.keys import file_key, key_of
from trainables.models.damage import first_bytes, read_config
from trainables.models.families import Family
from trainables.models.files import linked
from trainables.models.given.checkpoint import is_checkpoint

_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
_PROCESSOR = "processor_config.json"
_IMAGE_PROCESSOR = "preprocessor_config.json"
_TOKENIZER = "tokenizer_config.json"
_FILES = (
    *_TEMPLATES,
    *_VOCABULARIES,
    _PROCESSOR,
    _IMAGE_PROCESSOR,
    _TOKENIZER,
    "special_tokens_map.json",
    "added_tokens.json",
)
_GENERATION = "generation_config.json"
_SAMPLING = (
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "max_length",
    "max_new_tokens",
)
# The settings that change a greedy answer, each with the value at which it does nothing.
_DECODING = {"num_beams": 1, "repetition_penalty": 1, "encoder_repetition_penalty": 1, "guidance_scale": 1}
_DECODING |= dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"), 0)
_DECODING |= dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"), 0)
_DECODING |= dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings", "dola_layers"), 0)


def processor_files(folder: Path) -> list[Path]:
    return [folder / name for name in _FILES if (folder / name).exists()]


def check_processor_files(folder: Path) -> None:
    for file in processor_files(folder):
        if file.suffix == ".json":
            read_config(file)
        elif file.suffix == ".jinja" or not (folder / "tokenizer.json").exists():  # else it is not read
            first_bytes(file)


def check_generation_config(adapter: Path, base: Path | None) -> list[str]:
    """Refuse an adapter's own way to decode, and return a notice if it only samples otherwise than its base."""
    inherited = _settings(base, _GENERATION)
    own = {key: v for key, v in _settings(adapter, _GENERATION).items() if v and v != inherited.get(key)}
    refused = [key for key in own if key in _DECODING and own[key] != _DECODING[key]]
    # Answers end where the chat template ends them, which is at a special token.
    added = _settings(adapter, "tokenizer.json") or _settings(base, "tokenizer.json")
    special = {token["id"] for token in added.get("added_tokens", [])}
    stops = own.get("eos_token_id", [])
    if special and not special.issuperset(stops if isinstance(stops, list) else [stops]):
        refused.append("eos_token_id")
    if refused:
        raise InputError(
            f"{adapter / _GENERATION} sets {', '.join(refused)}, and answers here are plainly greedy. "
            "To measure it that way, remove those settings or the file."
        )
    ignored = ", ".join(key for key in _SAMPLING if key in own)
    return (
        [f"{adapter / _GENERATION} sets {ignored}. That is not used: answers are greedy."] if ignored else []
    )


@contextmanager
def overlaid(base: Path, adapter: Path) -> Iterator[Path]:
    """Yield a folder of links to a model's files, with the adapter's processor files in place of its own."""
    own = {file.name: file for file in processor_files(adapter)}
    files = {file.name: file for file in base.iterdir()}
    # A whole checkpoint with a complete processor loads alone, so nothing of the base's may add to it.
    is_complete = not own.keys().isdisjoint(_VOCABULARIES) and not own.keys().isdisjoint(
        (_PROCESSOR, _IMAGE_PROCESSOR)
    )
    if is_checkpoint(adapter) and is_complete and _templates(adapter):
        with linked({name: file for name, file in files.items() if name not in _FILES} | own) as folder:
            yield folder
        return
    # transformers prefers some files to others, so the base's could hide the adapter's.
    if not own.keys().isdisjoint(_VOCABULARIES):
        files = {name: file for name, file in files.items() if name not in _VOCABULARIES}
    files |= own
    settings = _settings(adapter if _PROCESSOR in own else base, _PROCESSOR)
    if _IMAGE_PROCESSOR in own and _PROCESSOR not in own:
        settings.pop("image_processor", None)
    settings.pop("chat_template", None)
    # A saved tokenizer brings along its own template, which need not be the processor's.
    inherited = _templates(base)
    templates = [template for template in _templates(adapter)[:1] if template not in inherited] + inherited
    with linked({name: files[name] for name in files.keys() - {*_TEMPLATES, _PROCESSOR}}) as folder:
        if settings:
            (folder / _PROCESSOR).write_text(json.dumps(settings), encoding="utf-8")
        if templates:
            (folder / _TEMPLATES[0]).write_text(templates[0], encoding="utf-8")
        yield folder


def chat_template(base: Path, adapter: Path | None) -> str | None:
    """Return the template that a model's processor takes, with the adapter's files in place of its own."""
    with overlaid(base, adapter) if adapter else nullcontext(base) as folder:
        return next(iter(_templates(folder)), None)


def own_processor_key(adapter: Path, base: Path, family: type[Family], trust_remote_code: bool) -> str:
    """Return a hash of an adapter's processor files, or "" if the base's own would give the same inputs."""
    keys = {file.name: file_key(file) for file in processor_files(adapter)}
    if keys.items() <= {file.name: file_key(file) for file in processor_files(base)}.items():
        return ""
    # Copies that another version of transformers saved differ in their bytes, so they have to be loaded.
    from transformers import AutoConfig

    original = family.load_processor(base, trust_remote_code)
    with overlaid(base, adapter) as folder:
        try:
            own = family.load_processor(folder, trust_remote_code)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise InputError(f"transformers cannot load {', '.join(keys)} in {adapter}: {error}") from None
    rows = AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code).get_text_config().vocab_size
    if len(own.tokenizer) > max(rows, len(original.tokenizer)):
        raise InputError(
            f"The tokenizer in {adapter} has {len(own.tokenizer)} tokens, and the base model has embeddings for "
            f"{rows}. Save the base with its embeddings resized, and give {{name: THAT, adapter: PATH}}."
        )
    return "" if _behaviour(own) == _behaviour(original) else key_of(keys)


def _behaviour(processor: Any) -> list[object]:
    """Return all that decides a processor's inputs. Training scripts often set padding, which does not."""
    tokenizer = processor.tokenizer
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    settings = json.loads(processor.to_json_string())
    return [processor.chat_template, rules, tokenizer.bos_token, tokenizer.eos_token, settings]


def _settings(folder: Path | None, name: str) -> dict[str, Any]:
    return read_config(folder / name) if folder and (folder / name).exists() else {}


def _templates(folder: Path) -> list[str]:
    """Return the chat templates in a folder, first the one that a processor takes."""
    jinja = folder / _TEMPLATES[0]
    found = [_settings(folder, name).get("chat_template") for name in (_TEMPLATES[1], _PROCESSOR, _TOKENIZER)]
    found.insert(0, jinja.read_text(encoding="utf-8") if jinja.exists() else None)
    # Several templates are saved as a list, each with a name.
    named = [
        [{"name": "default", "template": each}] if isinstance(each, str) else each for each in found if each
    ]
    return [each["template"] for templates in named for each in templates if each["name"] == "default"]
