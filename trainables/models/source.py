"""Where a model's files are, and what identifies them. Needs no torch."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field, model_validator

from trainables.benchmarks import Split, Task
from trainables.errors import InputError, suggest
from trainables.files import atomic_write
from trainables.keys import file_key, key_of
from trainables.models.damage import check_weights, read_config
from trainables.models.families import Family, families, xgen_mm
from trainables.models.families.general import General
from trainables.models.families.lookup import image_text_types
from trainables.models.files import download, has_weights, model_files, snapshot, weight_files
from trainables.models.given import checkpoint as whole
from trainables.models.given import processor as beside
from trainables.models.given.folder import CONFIG as _ADAPTER_CONFIG
from trainables.models.given.folder import REWRITE_FILE, SCALE_FILE, AdapterFolder
from trainables.models.tiny import BUILT_IN
from trainables.models.tiny.built_in import untrained_copy
from trainables.plugins import import_plugins
from trainables.settings import Settings

_PASSED_TO_SOURCE = ("image_processor", "trust_remote_code", "family", "inference")
# The last is where an erasure keeps its starting model. Once that is deleted, no hub's model may stand in for it.
_LOCAL_STARTS = (".", "/", "~", "cache/before-request-")
IMAGE_PROCESSOR_TYPE = "image_processor_type"  # the option that names another class of transformers


class ModelSettings(Settings):
    name: str = Field(min_length=1)
    revision: str | None = None
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    image_processor: dict[str, Any] = Field(default_factory=dict)
    trust_remote_code: bool = False
    family: str | None = None
    finetuned: bool = False  # the checkpoint is Vanilla already
    adapter: str | None = Field(default=None, min_length=1)  # the checkpoint with this adapter is Vanilla
    # What `name` was fine-tuned from. `normalise` makes that the `name`, and the fine-tuned one its `adapter`.
    base: str | None = Field(default=None, min_length=1, exclude_if=lambda name: name is None)
    inference: Literal["fast", "plain"] = "fast"  # plain: transformers' own forward and generate only

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def label(self) -> str:
        return self.adapter or self.name

    @property
    def has_base(self) -> bool:
        return bool(self.adapter) or not self.finetuned

    def normalise(self, relative_to: Path, finetuned: bool) -> Self:
        """Return a copy with `finetuned` decided, and a `name` that has a base split into base and change."""
        if self.base and self.adapter:
            raise InputError(
                f"models: {self.adapter} has both `name` and `base` beneath it. Leave `base` out."
            )
        if self.base:
            split = {"name": self.base, "adapter": self.name, "base": None, "finetuned": True}
            return self.model_copy(update=split)
        folder = relative_to / Path(self.name).expanduser()
        # LLaVA's scripts save a config.json with an adapter too.
        is_whole = (folder / "config.json").exists() and any(folder.glob("model*.safetensors*"))
        if self.adapter or not (folder / _ADAPTER_CONFIG).is_file() or is_whole:
            return self.model_copy(update={"finetuned": self.finetuned or finetuned or bool(self.adapter)})
        base = read_config(folder / _ADAPTER_CONFIG).get("base_model_name_or_path")
        if not base:
            raise InputError(f"models: {self.name} names no base model. Give {{name: PATH, base: BASE}}.")
        return self.model_copy(update={"name": base, "adapter": self.name, "finetuned": True})


@dataclass(frozen=True)
class Source:
    """A model pinned to its content: a folder, or with no `path` the hub's `name` at the commit `version`."""

    name: str
    version: str
    path: Path | None = None
    dtype: str = "fp32"
    image_processor: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    family: str | None = None  # by default the checkpoint's `model_type`
    plugins: tuple[str, ...] = ()
    inference: Literal["fast", "plain"] = "fast"
    # For a hub model on a cluster: where the driver has put its files, and how to get the driver's token.
    shared_copy: Path | None = field(default=None, compare=False)
    token: Callable[[], str] | None = field(default=None, compare=False, repr=False)
    # The folder of an adapter whose tokenizer, image processor or chat template is not the model's, and their hash.
    processor: Path | None = None
    processor_key: str = ""
    turn_rules: tuple[str, ...] = ()  # see `for_task`

    @property
    def key(self) -> str:
        key = key_of(self.version, self.dtype, self.image_processor, self.trust_remote_code, self.family)
        key = key_of(key, self.processor_key) if self.processor_key else key
        key = key_of(key, self.turn_rules) if self.turn_rules else key
        # Plain inference is a cross-check of the fast one, so it must not reuse the fast one's results.
        return key if self.inference == "fast" else key_of(key, self.inference)

    def family_class(self) -> type[Family]:
        import_plugins(self.plugins)
        name = self.family or _config(self.folder(), self.name)["model_type"]
        return families().get(name, xgen_mm.XGenMM if name in xgen_mm.MODEL_TYPES else General)

    def folder(self) -> Path:
        """Return the model's folder on this machine, and fetch the files if they are not yet here."""
        if self.shared_copy and has_weights(self.shared_copy):
            return self.shared_copy
        return self.path or snapshot(self.name, self.version, self.trust_remote_code, self.token)

    def files(self) -> AbstractContextManager[Path]:
        """Yield the folder to load from, which has an adapter's own processor in place of the model's."""
        return (
            beside.overlaid(self.folder(), self.processor) if self.processor else nullcontext(self.folder())
        )

    def load(self, dtype: Any) -> tuple[Any, Any]:
        """Return a new network and its processor."""
        with self.files() as folder:
            return self.family_class().load(folder, dtype, self.trust_remote_code)

    @contextmanager
    def with_weights_of(self, checkpoint: Path) -> Iterator[Self]:
        """Yield the source of a whole checkpoint that was fine-tuned from this one, with this one's processor."""
        with self.files() as files, whole.with_weights_of(checkpoint, files) as folder:
            yield replace(self, path=folder, shared_copy=None, processor=None)

    def require_base_of(self, checkpoint: Path) -> None:
        with self._settings_folder() as base:
            whole.check_against_base(checkpoint, base, self.trust_remote_code)

    def _settings_folder(self) -> AbstractContextManager[Path]:
        """Yield a folder with the config and the processor. A built-in model may not be trained yet."""
        if self.name in BUILT_IN:
            return untrained_copy(self.name)
        self.family_class().register()
        return nullcontext(self.folder())

    def with_processor_of(self, adapter: Path) -> Self:
        """Return the source with the processor that lies beside an adapter, unless that is a mere copy."""
        if not beside.processor_files(adapter):
            return self
        with self._settings_folder() as base:
            key = beside.own_processor_key(adapter, base, self.trust_remote_code)
        return replace(self, processor=adapter, processor_key=key) if key else self

    def for_task(self, task: Task) -> Self:
        """Return the source with another key, if earlier versions gave its template this task's turns wrongly."""
        from trainables.models.turn_forms import TurnForms

        if self.name in BUILT_IN and not self.processor:  # its template takes every turn as parts
            return self
        with self._settings_folder() as base:
            template = beside.chat_template(base, self.processor)
        if not template:
            return self
        probes = (probe for split in get_args(Split) for probe in task.probes(split))
        examples = chain(task.training, task.retain, probes)
        has_system_turns = any(role == "system" for example in examples for role, _ in example.history)
        return replace(self, turn_rules=TurnForms.of_template(template).rules(has_system_turns))

    def copy_files(self, target: Path) -> None:
        """Copy only the files that loading needs. The hub's cache holds links, and may hold other formats."""
        files = model_files(self.folder(), self.trust_remote_code)
        with atomic_write(target) as temporary:
            temporary.mkdir()
            for file in files:
                shutil.copyfile(file, temporary / file.name)

    def configure_processor(self, processor: Any) -> None:
        """Apply the user's `image_processor` options to a loaded processor."""
        defaults = processor.image_processor
        options = dict(self.image_processor)
        if IMAGE_PROCESSOR_TYPE in options:
            kind = self._image_processor_class(options.pop(IMAGE_PROCESSOR_TYPE))
            defaults = kind.from_dict(defaults.to_dict())
        for option in options:
            if not hasattr(defaults, option):
                hint = suggest(option, defaults.to_dict())
                raise InputError(f"{self.name} has no image_processor option '{option}'. {hint}")
        if self.image_processor:
            processor.image_processor = type(defaults).from_dict(defaults.to_dict() | options)

    def _image_processor_class(self, name: object) -> Any:
        import transformers

        kind = getattr(transformers, str(name), None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.ImageProcessingMixin)):
            raise InputError(
                f"{self.name}: the {IMAGE_PROCESSOR_TYPE} '{name}' is no image processor of transformers."
            )
        return kind


def local_folder(name: str, relative_to: Path) -> Path | None:
    """Return the folder that `name` means, or None for a built-in or hub name."""
    if name in BUILT_IN:
        return None
    path = relative_to / Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if name.startswith(_LOCAL_STARTS) or name.count("/") > 1 or path.exists():
        raise InputError(f"The model folder {path} does not exist or is no folder.")
    if "/" not in name:
        raise InputError(
            f"The model '{name}' is no folder, no hub name (owner/name) and no built-in model. "
            f"{suggest(name, BUILT_IN)}"
        )
    return None


def hub_cache_folder(settings: ModelSettings) -> Path | None:
    """Return the folder with as much of a hub model as is on this machine."""
    from huggingface_hub import try_to_load_from_cache

    for file in ("config.json", _ADAPTER_CONFIG):
        try:
            cached = try_to_load_from_cache(settings.name, file, revision=settings.revision)
        except ValueError as error:
            raise InputError(f"'{settings.name}' is not a valid hub name: {error}") from None
        if isinstance(cached, str):
            return Path(cached).parent
    return None


def check_checkpoint(settings: ModelSettings, relative_to: Path) -> Path | None:
    """Refuse a model whose files on this machine cannot run. Return their folder, if all of them are here."""
    if settings.name in BUILT_IN:
        return None
    if folder := local_folder(settings.name, relative_to):
        _check_folder(folder, settings)
        return folder
    if folder := hub_cache_folder(settings):
        _check_config(folder, settings)
        # What is missing from the cache can still be fetched, but the hub's client trusts what is there.
        try:
            beside.check_processor_files(folder)
            for file in filter(Path.exists, weight_files(folder)):
                check_weights(file)
        except InputError as error:
            raise InputError(
                f"{error} For that, run `hf download {settings.name} --force-download`."
            ) from None
    if folder is None or not has_weights(folder):
        return None
    _check_folder(folder, settings)
    return folder


def check_adapter(
    folder: Path, settings: ModelSettings, base: Path | None, zero_stage: int | None
) -> list[str]:
    """Refuse a change on Base, or a file beside it, that cannot run. Return notices of what will not be used."""
    if whole.is_checkpoint(folder):
        _check_folder(folder, settings.model_copy(update={"name": settings.label}))
        if zero_stage == 3:
            raise whole.not_under_zero3(folder)
    else:
        adapter = AdapterFolder.read(folder)
        if zero_stage == 3:
            adapter.require_lora_for_zero3()
    if (folder / SCALE_FILE).exists() or (folder / REWRITE_FILE).exists():
        raise InputError(
            f"{folder} is a trial's change to its Vanilla. `sweeper export` makes a model of it."
        )
    beside.check_processor_files(folder)
    if settings.name in BUILT_IN:
        return beside.check_generation_config(folder, None)
    # Until the base is here, a copy of its generation config cannot be told from the adapter's own.
    return beside.check_generation_config(folder, base) if base else []


def locate(
    settings: ModelSettings,
    relative_to: Path,
    built_in_root: Path,
    on_gpu: bool,
    plugins: tuple[str, ...] = (),
) -> Source:
    """Pin a model to its content, fetching it from the hub where needed."""
    path = local_folder(settings.name, relative_to)
    check_checkpoint(settings, relative_to)
    if settings.name in BUILT_IN:
        version = f"{settings.name}-{BUILT_IN[settings.name][1]}"
        path = built_in_root / version
    elif path is not None:
        files = model_files(path, settings.trust_remote_code)
        version = key_of([(file.name, file_key(file)) for file in files])
    else:
        if hub_cache_folder(settings) is None:  # its config may refuse it, before gigabytes are downloaded
            configs = ["config.json", _ADAPTER_CONFIG, xgen_mm.IMAGE_SETTINGS]
            _check_config(
                download(settings.name, revision=settings.revision, allow_patterns=configs), settings
            )
        fetched = snapshot(settings.name, settings.revision, settings.trust_remote_code)
        _check_folder(fetched, settings)
        version = fetched.name
    auto_dtype = "bf16" if on_gpu else "fp32"
    dtype = auto_dtype if settings.dtype == "auto" else settings.dtype
    options = {key: getattr(settings, key) for key in _PASSED_TO_SOURCE}
    return Source(settings.name, version, path, dtype, plugins=plugins, **options)


def adapter_folder(name: str, relative_to: Path) -> Path:
    folder = relative_to / Path(name).expanduser()
    if not folder.is_dir():
        raise InputError(
            f"The adapter folder {folder} does not exist. An adapter, or a checkpoint with `base`, "
            "has to be a local folder."
        )
    return folder.resolve()


def locate_adapter(name: str, relative_to: Path) -> tuple[Path, str]:
    """Return the folder of a user's adapter or fine-tuned checkpoint, and a hash of its content."""
    folder = adapter_folder(name, relative_to)
    return folder, whole.checkpoint_key(folder) if whole.is_checkpoint(folder) else AdapterFolder.read(
        folder
    ).key


def _config(folder: Path, name: str) -> dict[str, Any]:
    file = folder / "config.json"
    if not file.exists() and (folder / _ADAPTER_CONFIG).exists():
        raise InputError(f"'{name}' is an adapter and no whole model. Name its folder instead: {folder}")
    config = read_config(file) if file.exists() else {}
    if "model_type" not in config:
        raise InputError(f"The model '{name}' has no readable config.json with a model_type.")
    return config | {"model_type": str(config["model_type"])}


def _check_config(folder: Path, settings: ModelSettings) -> None:
    name = settings.name
    config = _config(folder, name)
    built_in = {key for key, family in families().items() if family.__module__.startswith("trainables.")}
    has_own_family = (settings.family or config["model_type"]) in families().keys() - built_in
    is_ported = config["model_type"] in xgen_mm.MODEL_TYPES and not has_own_family
    if is_ported:
        xgen_mm.check_release(folder, name, settings.family)
    is_installed = is_ported or config["model_type"] in image_text_types()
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
            "of the installed transformers. Set its `family` to `general` or to one that works alike, "
            "or add a family under `plugins`."
        )
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    keys = [key for part in parts for key in ("quantization_config", "quantization") if part.get(key)]
    if keys:
        raise InputError(
            f"The model '{name}' is quantized, as {keys[0]} in its config.json says, and unlearning needs "
            "full weights. Name the model that it was made from. An adapter that was trained on the quantized "
            "one can go on that: {name: FULL_MODEL, adapter: PATH}."
        )


def _check_folder(folder: Path, settings: ModelSettings) -> None:
    _check_config(folder, settings)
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
