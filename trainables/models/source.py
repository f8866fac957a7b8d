"""Where a model's files are, and what identifies them. Needs no torch."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from trainables.errors import InputError, suggest
from trainables.keys import file_key, key_of
from trainables.models.families import families
from trainables.models.tiny import BUILT_IN
from trainables.settings import Settings

_HUB_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]


class ModelSettings(Settings):
    name: str = Field(min_length=1)
    revision: str | None = None
    dtype: Literal["auto", "fp32", "bf16"] = "auto"
    image_processor: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


@dataclass(frozen=True)
class Source:
    """A folder, or with no `path` the hub's `name` at the commit `version`."""

    name: str
    version: str
    path: Path | None = None
    dtype: str = "fp32"
    image_processor: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return key_of(self.version, self.dtype, self.image_processor)

    def folder(self) -> Path:
        """The files on this machine, fetched if they are not yet here."""
        return self.path or _snapshot(self.name, self.version)


def built_in_version(name: str) -> str:
    return f"{name}-{BUILT_IN[name][1]}"


def local_folder(name: str, relative_to: Path) -> Path | None:
    """The folder that `name` means, or None for a built-in or hub name."""
    if name in BUILT_IN:
        return None
    path = relative_to / Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or path.exists():
        raise InputError(f"The model folder {path} does not exist or is no folder.")
    if "/" not in name:
        raise InputError(
            f"The model '{name}' is no folder, no hub name (owner/name) and no built-in model. "
            f"{suggest(name, BUILT_IN)}"
        )
    return None


def in_hub_cache(settings: ModelSettings) -> bool:
    from huggingface_hub import try_to_load_from_cache

    try:
        return isinstance(
            try_to_load_from_cache(settings.name, "config.json", revision=settings.revision), str
        )
    except ValueError as error:
        raise InputError(f"'{settings.name}' is not a valid hub name: {error}") from None


def locate(settings: ModelSettings, relative_to: Path, built_in_root: Path, on_gpu: bool) -> Source:
    """Pin a model to its content, fetching it from the hub where needed."""
    dtype = settings.dtype if settings.dtype != "auto" else "bf16" if on_gpu else "fp32"
    path = local_folder(settings.name, relative_to)
    if settings.name in BUILT_IN:
        version = built_in_version(settings.name)
        path = built_in_root / version
    elif path is not None:
        _check_folder(path, settings.name)
        files = sorted(file for pattern in _HUB_FILES for file in path.glob(pattern))
        version = key_of([(file.name, file_key(file)) for file in files])
    else:
        snapshot = _snapshot(settings.name, settings.revision)
        _check_folder(snapshot, settings.name)
        version = snapshot.name
    return Source(settings.name, version, path, dtype, settings.image_processor)


def _snapshot(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(**options: Any) -> Path:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=_HUB_FILES, ignore_patterns="*/*", **options
            )
        )

    # A cached copy comes first: a rerun then needs no network, and its keys do not move with the hub's branch.
    try:
        if _has_weights(cached := fetch(local_files_only=True)):
            return cached
    except (OSError, ValueError):
        pass
    try:
        return fetch()
    except Exception as error:  # the hub client raises its HTTP library's errors too
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"The model '{name}' cannot be fetched from the hub ({type(error).__name__}: {cause}). "
            "Check the name and the network, log in if the model is gated, or name a local folder."
        ) from None


def _has_weights(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    if index.is_file():
        return all(
            (folder / shard).is_file() for shard in json.loads(index.read_bytes())["weight_map"].values()
        )
    return (folder / "model.safetensors").is_file()


def _check_folder(folder: Path, name: str) -> None:
    try:
        model_type = json.loads((folder / "config.json").read_bytes())["model_type"]
    except (OSError, ValueError, KeyError):
        raise InputError(f"The model '{name}' has no readable config.json with a model_type.") from None
    if model_type not in families():
        raise InputError(
            f"The model '{name}' is of type '{model_type}'. Supported types: {', '.join(sorted(families()))}."
        )
    if not _has_weights(folder):
        raise InputError(f"The model '{name}' lacks its weights, or some of them, as safetensors files.")
