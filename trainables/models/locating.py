"""Finds a model's files, on this machine or on the hub, and pins them to their content."""

from pathlib import Path

from trainables.errors import InputError, suggest
from trainables.keys import file_key, key_of
from trainables.models.damage import check_weights
from trainables.models.families import xgen_mm
from trainables.models.files import download, has_weights, model_files, snapshot, weight_files
from trainables.models.given import checkpoint as whole
from trainables.models.given import processor as beside
from trainables.models.given.folder import CONFIG as _ADAPTER_CONFIG
from trainables.models.given.folder import AdapterFolder
from trainables.models.model_settings import ModelSettings
from trainables.models.refusals import check_config, check_folder
from trainables.models.source import Source
from trainables.models.tiny import BUILT_IN

_PASSED_TO_SOURCE = ("image_processor", "trust_remote_code", "family", "inference")
# The last is where an erasure keeps its starting model. Once that is deleted, no hub's model may stand in for it.
_LOCAL_STARTS = (".", "/", "~", "cache/before-request-")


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
        check_folder(folder, settings)
        return folder
    if folder := hub_cache_folder(settings):
        check_config(folder, settings)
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
    check_folder(folder, settings)
    return folder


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
            check_config(
                download(settings.name, revision=settings.revision, allow_patterns=configs), settings
            )
        fetched = snapshot(settings.name, settings.revision, settings.trust_remote_code)
        check_folder(fetched, settings)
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
