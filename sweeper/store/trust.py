"""The gate that keeps a command from running code that a folder names, unless the user has consented to it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sweeper.spec import consent
from sweeper.spec.code import Code, allows_code, code_of_model, code_of_plugins, code_of_spec, models_of
from sweeper.spec.saved import find_home, read_saved
from sweeper.spec.schema import Spec
from sweeper.spec.yaml_file import MAX_SPEC_BYTES, parse_yaml
from sweeper.store import storage
from sweeper.store.folder import SAVED_SPEC, RunFolder
from trainables.data.text import read_text
from trainables.errors import InputError, listing

_ERASE_SPEC = "erase.yaml"


def require_consent(folder: RunFolder, trust_code: bool) -> None:
    """Refuse a folder that names code which is new to the user. Call it before anything reads the folder's spec."""
    _require(folder, list(_named_by(folder)), trust_code)


def require_consent_to_request(folder: RunFolder, document: dict[str, Any], trust_code: bool) -> None:
    """Do the same for an erasure's spec, in which the code that its options have added is the user's own."""
    require_consent(folder, trust_code)  # the folder's files may have been put in place since
    kept = _erase_spec(folder)
    in_folder = set(code_of_spec(kept, folder.local))
    added = [code for code in code_of_spec(document, folder.local) if code not in in_folder]
    if any(map(allows_code, models_of(kept))):  # then it is the folder that lets another model's code run
        plugins = code_of_plugins(document.get("plugins"), folder.local)
        _require(folder, [(_ERASE_SPEC, code) for code in added if code not in plugins], trust_code)
        added = [code for code in added if code in plugins]
    consent.remember_as_own(added)


def note_sweep(folder: RunFolder, spec: Spec) -> None:
    """Note the code of a sweep that has just written its manifest, which pins a hub's model to a commit."""
    code = code_of_spec(spec.document, spec.home) + _of_manifest(folder.manifest())
    consent.remember(code)
    consent.remember_beside(code, _anchor(folder))


def _require(folder: RunFolder, named: list[tuple[str, Code]], trust_code: bool) -> None:
    new = {code: file for file, code in reversed(named) if not consent.is_known(code, _anchor(folder))}
    if new and not trust_code:
        lines = sorted(_printable(f"{file} names {code.name}") for code, file in new.items())
        raise InputError(
            f"{folder.path} names code that you have not allowed here, and that would run with your rights:\n"
            f"{listing(lines, len(lines))}\n"
            "Read it. If you trust it, give the command --trust-code once (in Python, trust_code=True)."
        )
    consent.remember(code for _, code in named)


def _anchor(folder: RunFolder) -> Path:
    return folder.local / ".gitignore"  # the one file that is written only once


def _named_by(folder: RunFolder) -> Iterator[tuple[str, Code]]:
    """Yield each piece of code, with the file that names it."""
    if not storage.names(folder.path):
        return
    yield from ((_ERASE_SPEC, code) for code in _of_erasure(folder))
    manifests = {
        name: _mapping(storage.read_json(folder.path / name)) for name in ("sweep.json", "results.json")
    }
    yield from ((SAVED_SPEC, code) for code in _of_saved_spec(folder, manifests["results.json"]))
    for name, manifest in manifests.items():
        yield from ((name, code) for code in _of_manifest(manifest))


def _of_saved_spec(folder: RunFolder, manifest: dict[str, Any]) -> list[Code]:
    try:
        document, home = read_saved((folder.path / SAVED_SPEC).read_bytes(), folder.path)
    except (FileNotFoundError, InputError):  # no command can load it either
        return []
    home = find_home(document, home, folder.path, str(manifest.get("folder") or ""))
    code = code_of_spec(document, home)
    # `export` takes a model's settings from the manifest, and its place from the spec.
    if any(allows_code(_mapping(model.get("settings"))) for model in _models(manifest)):
        for model in models_of(document):
            code += [each for each in code_of_model(model, home) if each.place]
    return code


def _of_manifest(manifest: dict[str, Any]) -> list[Code]:
    code = []
    for model in _models(manifest):
        code += code_of_plugins(model.get("plugins"), Path.cwd())
        settings = _mapping(model.get("settings"))
        if allows_code(settings):
            code += code_of_model(settings, Path.cwd())
    return code


def _erase_spec(folder: RunFolder) -> dict[str, Any]:
    file = folder.local / _ERASE_SPEC
    with suppress(FileNotFoundError, InputError):  # `erase` says what is wrong with it
        return _mapping(parse_yaml(read_text(file, [], MAX_SPEC_BYTES), file))
    return {}


def _of_erasure(folder: RunFolder) -> list[Code]:
    document = _erase_spec(folder)
    code = code_of_spec(document, folder.local)
    if any(map(allows_code, models_of(document))):
        # A later request starts from one of these, whichever model the file names.
        for start in (folder.local / "model", *folder.local.glob("cache/before-request-*")):
            code += code_of_model({"name": str(start)}, folder.local)
    return code


def _models(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    return [_mapping(model) for model in _mapping(manifest.get("models")).values()]


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _printable(text: str) -> str:
    """Keep a name's control characters from hiding a line of the refusal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
