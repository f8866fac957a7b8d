"""Lists the public surface of the installed Sweeper.

Usage: python -m tests.compat.surface > surface.json
"""

import ast
import inspect
import json
import pickle
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer
import yaml
from pydantic import BaseModel

import sweeper
import trainables
from tests.compat.internals import app, load_spec, shipped_specs
from trainables.benchmarks import benchmarks
from trainables.data.pictures import Picture
from trainables.errors import InputError
from trainables.example import Example, examples_key
from trainables.methods import methods

PICTURE = Picture("0123456789abcdef", Path("cards/1.png"), (0, 8, 16, 24), 0.5, "tilted")
EXAMPLE = Example("card 1", (PICTURE,), "Whose card is this?", "Ada Ek's", ((0, 3), (4, 6)), 4)


def commands(command=None, name="sweeper"):
    """Return each command's arguments, by their position, and its flags, by their spelling."""
    command = command or typer.main.get_command(app)
    if hasattr(command, "commands"):
        children = [commands(child, f"{name} {word}") for word, child in command.commands.items()]
        return {name: params for child in children for name, params in child.items()}
    params = {}
    for position, param in enumerate(command.params):
        traits = {"required": param.required, "default": param.default}
        if param.param_type_name == "argument":
            params[f"argument {position + 1}"] = traits | {"repeats": param.nargs == -1}
        else:
            traits |= {"repeats": param.multiple, "takes a value": not param.is_flag}
            params |= dict.fromkeys(param.opts + param.secondary_opts, traits)
    return {name: params}


def load(document):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "spec.yaml"
        path.write_text(json.dumps(document))
        return load_spec(path)


def minimal_spec(benchmark, method_names=()):
    document = {"benchmark": {"name": benchmark, "data": "./data"}, "models": ["owner/model"]}
    return load(document | {"methods": {name: {} for name in method_names}})


def _runs_on(benchmark, method):
    try:
        return bool(minimal_spec(benchmark, [method]))
    except InputError:
        return False


def _keys(annotation, key):
    """Yield every dotted key at and below `key`, and `key=value` for each value that it has to pick from."""
    yield key
    if get_origin(annotation) is Literal:
        yield from (f"{key}={value}" for value in get_args(annotation))
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield from _keys(field.annotation, f"{key}.{field.alias or name}")
    else:
        for argument in get_args(annotation):
            yield from _keys(argument, key)


def spec_keys():
    spec = minimal_spec("docprivacy")
    names = ("finetune", "search", "select", "audit", "resources", "mlflow")
    sections = {name: type(getattr(spec, name)) for name in names} | {"models": type(spec.models[0])}
    sections |= {f"benchmark.{name}": benchmark for name, benchmark in benchmarks().items()}
    sections |= {f"methods.{name}": method for name, method in methods().items()}
    return {name: sorted({key[1:] for key in _keys(kind, "")} - {""}) for name, kind in sections.items()}


def profiles():
    """Return the names of each shipped spec's profiles."""
    documents = {name: yaml.safe_load(path.read_bytes()) for name, path in shipped_specs().items()}
    return {name: sorted(document.get("profiles", {})) for name, document in documents.items()}


def signatures():
    def described(parameter):
        return str(parameter.replace(annotation=parameter.empty))

    functions = {name: getattr(sweeper, name) for name in ("run", "load_results", "front")}
    return {
        name: list(map(described, inspect.signature(function).parameters.values()))
        for name, function in functions.items()
    }


def _example_modules():
    """Return the source files that docs/extending.md offers as examples, by module name."""
    root = Path(trainables.__file__).parent
    folders = ("methods", "models/families", "benchmarks/mllmu")
    files = sorted(file for folder in folders for file in (root / folder).rglob("*.py"))
    return {
        ".".join(file.relative_to(root.parent).with_suffix("").parts): file
        for file in files
        if file.stem not in ("__init__", "base")
    }


def _imports():
    """Return the names that the examples import from shared modules, and the attributes that they override."""
    imports, overrides = {}, {}
    for example, file in _example_modules().items():
        tree, origins = ast.parse(file.read_bytes()), {}
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("trainables"):
                origins |= {alias.name: node.module for alias in node.names if "mllmu" not in node.module}
        for name, module in origins.items():
            if hasattr(import_module(module), name):  # some exist only for type checkers
                imports.setdefault(module, set()).add(name)
        for node in (node for node in tree.body if isinstance(node, ast.ClassDef)):
            child = getattr(import_module(example), node.name)
            for base in (base for base in child.__bases__ if base.__name__ in origins):
                names = {name for name in vars(child) if hasattr(base, name) and not name.startswith("_")}
                key = f"{origins[base.__name__]}:{base.__name__}"
                overrides.setdefault(key, set()).update(names - {"model_config"})
    return {"imports": imports, "overrides": overrides}


def surface():
    usable = {name: [method for method in methods() if _runs_on(name, method)] for name in benchmarks()}
    return {
        "commands": commands(),
        "spec keys": spec_keys(),
        "defaults": {name: minimal_spec(name, usable[name]).resolved() for name in usable},
        "shipped specs": profiles(),
        "signatures": signatures(),
        "example modules": [name for name in _example_modules() if "mllmu" not in name],
        "pickled example": {"hex": pickle.dumps(EXAMPLE).hex(), "key": examples_key([EXAMPLE])},
        **_imports(),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1, sort_keys=True, default=sorted))
