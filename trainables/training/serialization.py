"""Stores a training state as safetensors and JSON. Unlike unpickling, loading it can run no code."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trainables.benchmarks import benchmarks
from trainables.data.pictures import Picture
from trainables.example import Example
from trainables.registry import full_name, subclasses

_JSON = "json"  # the tensor that holds the JSON's bytes; safetensors' own metadata is limited in size


def json_to_tensor(value: object) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def tensor_to_json(tensor: torch.Tensor) -> Any:
    return json.loads(tensor.numpy().tobytes())


def dumps(state: object) -> bytes:
    """Serialize nested JSON values, tuples, paths, tensors, Examples and Pictures. Raise TypeError on others."""
    tensors: dict[str, torch.Tensor] = {}
    mutable_ids: set[int] = set()

    def encode(value: Any) -> Any:
        # Types must match exactly: a defaultdict or a named tuple would come back without its behaviour.
        kind = type(value)
        if kind in (list, dict, torch.Tensor):
            identity = value.untyped_storage().data_ptr() if kind is torch.Tensor else id(value)
            if identity in mutable_ids:  # it would come back as two that change independently
                raise TypeError(f"one {kind.__name__} is in the state twice")
            mutable_ids.add(identity)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in (list, tuple):
            return [kind.__name__, list(map(encode, value))]
        if kind is dict:
            return ["dict", list(map(encode, value.items()))]
        if kind is torch.Tensor and not value.requires_grad:
            name = str(len(tensors))
            tensors[name] = value.cpu().contiguous()
            return ["tensor", name]
        if isinstance(value, Path):
            return ["path", str(value)]
        if isinstance(value, Example | Picture):
            names = [*vars(value), *(field.name for field in fields(value) if field.name not in vars(value))]
            return [full_name(kind), [encode((name, getattr(value, name))) for name in names]]
        raise TypeError(f"a {kind.__name__} cannot be stored")

    tensors[_JSON] = json_to_tensor(encode(state))
    return safetensors.torch.save(tensors)


def loads(data: bytes) -> Any:
    """Return the state that `dumps` serialized, with its tensors on the CPU."""
    tensors = safetensors.torch.load(data)
    benchmarks()  # imports their subclasses of Picture. No module is imported because the data names it.
    classes = {full_name(kind): kind for kind in (*subclasses(Example), *subclasses(Picture))}
    containers = {"list": list, "tuple": tuple, "dict": dict}

    def decode(encoded: Any) -> Any:
        if not isinstance(encoded, list):
            return encoded
        tag, content = encoded
        if tag in containers:
            return containers[tag](map(decode, content))
        if tag == "tensor":
            return tensors[content]
        if tag == "path":
            return Path(content)
        instance = object.__new__(classes[tag])
        for name, value in map(decode, content):
            object.__setattr__(instance, name, value)  # the dataclasses are frozen
        return instance

    return decode(tensor_to_json(tensors[_JSON]))
