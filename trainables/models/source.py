"""A model that is pinned to its content, and how its files are loaded. Needs no torch."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Self, get_args

from trainables.benchmarks import Split, Task
from trainables.errors import InputError, suggest
from trainables.files import atomic_write
from trainables.keys import key_of
from trainables.models.damage import read_config
from trainables.models.families import Family, families, xgen_mm
from trainables.models.families.general import General
from trainables.models.families.text import Text, is_text_only
from trainables.models.files import has_weights, model_files, snapshot
from trainables.models.given import checkpoint as whole
from trainables.models.given import processor as beside
from trainables.models.given.folder import CONFIG as _ADAPTER_CONFIG
from trainables.models.tiny import BUILT_IN
from trainables.models.tiny.built_in import untrained_copy
from trainables.plugins import import_plugins

IMAGE_PROCESSOR_TYPE = "image_processor_type"  # the option that names another class of transformers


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
        name = self.family or model_config(self.folder(), self.name)["model_type"]
        if name in families():
            return families()[name]
        if name in xgen_mm.MODEL_TYPES:
            return xgen_mm.XGenMM
        return Text if is_text_only(name) else General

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
            family = Family if self.name in BUILT_IN else self.family_class()
            key = beside.own_processor_key(adapter, base, family, self.trust_remote_code)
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
        if not self.image_processor:
            return
        if not hasattr(processor, "image_processor"):
            raise InputError(f"{self.name} reads no images. Leave its `image_processor` out.")
        defaults = processor.image_processor
        options = dict(self.image_processor)
        if IMAGE_PROCESSOR_TYPE in options:
            kind = self._image_processor_class(options.pop(IMAGE_PROCESSOR_TYPE))
            defaults = kind.from_dict(defaults.to_dict())
        for option in options:
            if not hasattr(defaults, option):
                hint = suggest(option, defaults.to_dict())
                raise InputError(f"{self.name} has no image_processor option '{option}'. {hint}")
        processor.image_processor = type(defaults).from_dict(defaults.to_dict() | options)

    def _image_processor_class(self, name: object) -> Any:
        import transformers

        kind = getattr(transformers, str(name), None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.ImageProcessingMixin)):
            raise InputError(
                f"{self.name}: the {IMAGE_PROCESSOR_TYPE} '{name}' is no image processor of transformers."
            )
        return kind


def model_config(folder: Path, name: str) -> dict[str, Any]:
    file = folder / "config.json"
    if not file.exists() and (folder / _ADAPTER_CONFIG).exists():
        raise InputError(f"'{name}' is an adapter and no whole model. Name its folder instead: {folder}")
    config = read_config(file) if file.exists() else {}
    if "model_type" not in config:
        raise InputError(f"The model '{name}' has no readable config.json with a model_type.")
    return config | {"model_type": str(config["model_type"])}
