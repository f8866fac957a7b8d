"""Lists the public surface of the installed Sweeper.

Usage: python -m tests.compat.surface > surface.json
"""

import inspect
import json
import tempfile
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer
import yaml
from pydantic import BaseModel

import sweeper
from tests.compat.internals import app, load_spec, shipped_specs
from trainables.benchmarks import benchmarks
from trainables.errors import InputError
from trainables.methods import methods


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
    request = {"people": "/people.csv", "forget": ["c1"]} if benchmark == "erase" else {}
    document = {"benchmark": {"name": benchmark, "data": "./data"} | request, "models": ["owner/model"]}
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


def surface():
    usable = {name: [method for method in methods() if _runs_on(name, method)] for name in benchmarks()}
    return {
        "commands": commands(),
        "spec keys": spec_keys(),
        "defaults": {name: minimal_spec(name, usable[name]).resolved() for name in usable},
        "shipped specs": profiles(),
        "signatures": signatures(),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1, sort_keys=True, default=sorted))
