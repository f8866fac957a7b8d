"""Lists the code that a spec names: plugins, models' own code and harness tasks. Nothing here runs any of it.

It reads a spec before that is checked, since an override could still mend one that is invalid.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainables.errors import InputError
from trainables.models.locating import local_folder
from trainables.models.source import BUILT_IN
from trainables.plugins import is_file

_IN_OWN_FOLDER = re.compile(r"\w+\.\w+")  # a class in `auto_map`, which may also name another repository's


@dataclass(frozen=True)
class Code:
    name: str  # for the user
    content: tuple[str, ...]  # what tells this code from any other, wherever it lies
    place: Path | None = None  # where its author would edit it
    module: str = ""  # which of the modules there is meant


def code_of_spec(document: dict[str, Any], home: Path) -> list[Code]:
    code = code_of_plugins(document.get("plugins"), home)
    for model in filter(allows_code, models_of(document)):
        code += code_of_model(model, home)
    harness = document.get("harness")
    if isinstance(harness, dict) and harness.get("include_path"):
        code.append(_tasks(_path(_text(harness["include_path"]), home)))
    return code


def models_of(document: dict[str, Any]) -> list[dict[str, Any]]:
    audit = document.get("audit")
    entries = [*_listed(document.get("models")), audit.get("base") if isinstance(audit, dict) else None]
    models = [{"name": entry} if isinstance(entry, str) else entry for entry in entries]
    return [model for model in models if isinstance(model, dict)]


def allows_code(model: dict[str, Any]) -> bool:
    return bool(model.get("trust_remote_code"))


def code_of_plugins(entries: Any, home: Path) -> list[Code]:
    plugins = dict.fromkeys(map(_text, _listed(entries)))
    return [_file(_path(plugin, home)) if is_file(plugin) else _module(plugin) for plugin in plugins]


def code_of_model(model: dict[str, Any], home: Path) -> list[Code]:
    """Return what `trust_remote_code` would let a model run: from its folder, its base's and its adapter's."""
    names = [_text(model[key]) for key in ("name", "base", "adapter") if model.get(key)]
    names += [_base_of(_path(name, home)) for name in names]
    code: list[Code] = []
    for name in dict.fromkeys(filter(None, names)):
        if _path(name, home).is_dir():
            code += code_in(_path(name, home))
        elif _is_on_hub(name, home):
            revision = _text(model.get("revision") or "main")
            code.append(Code(f"the code of the hub's model {name} at {revision}", ("hub", name, revision)))
    return code


def code_in(model: Path) -> Iterator[Code]:
    """Yield a model folder's Python files, and the classes from elsewhere that its settings name."""
    for file in sorted([*model.glob("*.py"), *model.glob("custom_generate/*.py")]):
        yield Code(f"the model's code {file}", ("model", file.name, _hash(file)), model)
    for file in sorted(model.glob("*config*.json")):
        for named in _auto_classes(_read_json(file)):
            if not _IN_OWN_FOLDER.fullmatch(named):
                yield Code(f"the model's class {named} in {file}", ("class", named), model)


def _file(path: Path) -> Code:
    return Code(f"the plugin {path}", ("file", _hash(path)), path)


def _tasks(folder: Path) -> Code:
    """A task's YAML file can name any function."""
    files = sorted(file for file in folder.rglob("*") if file.suffix in (".py", ".yaml", ".yml", ""))
    return Code(f"the harness tasks in {folder}", ("tasks", *map(_hash, filter(Path.is_file, files))), folder)


def _module(name: str) -> Code:
    label = f"the plugin {name}"
    found = None
    with suppress(ImportError, ValueError):
        found = find_spec(name.partition(".")[0])  # looking for a submodule would import its package
    if found is None:
        return Code(label, ("module", name))
    places = [Path(place) for place in found.submodule_search_locations or [str(found.origin)]]
    files = [file for place in places for file in (place, *sorted(place.rglob("*"))) if _is_importable(file)]
    hashes = [f"{file.name} {_hash(file)}" for file in files]
    return Code(f"{label} ({places[0]})", ("module", name, *hashes), places[0].resolve(), name)


def _is_importable(file: Path) -> bool:
    return file.suffix in (".py", ".pyc", ".so") and file.parent.name != "__pycache__"


def _is_on_hub(name: str, home: Path) -> bool:
    try:
        return name not in BUILT_IN and local_folder(name, home) is None
    except InputError:  # a folder that is gone
        return False


def _base_of(adapter: Path) -> str:
    return _text(_read_json(adapter / "adapter_config.json").get("base_model_name_or_path") or "")


def _auto_classes(settings: Any, in_map: bool = False) -> Iterator[str]:
    if isinstance(settings, dict):
        for key, value in settings.items():
            yield from _auto_classes(value, in_map or key == "auto_map")
    elif isinstance(settings, list):
        for value in settings:
            yield from _auto_classes(value, in_map)
    elif in_map and isinstance(settings, str):
        yield settings


def _read_json(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads(file.read_bytes()))
    return {}


def _hash(file: Path) -> str:
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                return hashlib.file_digest(opened, "sha256").hexdigest()
    return f"{file} is not there"


def _path(text: str, home: Path) -> Path:
    return (home / Path(text).expanduser()).resolve()


def _listed(value: Any) -> Iterable[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _text(value: object) -> str:
    return os.fsdecode(value) if isinstance(value, bytes) else str(value)  # pydantic takes bytes for text
