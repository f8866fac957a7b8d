"""A GPU that is not there: the CPU computes, and a tensor on the wrong device raises as it would with CUDA.

Meta and fake tensors have no values, and generation and most losses depend on values.
So these are real tensors, whose storage carries a mark while it is "on the GPU".
"""

from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
# They take no more than a shape or a type from their other tensor, or copy between devices.
_ACROSS = {"copy_", "view_as", "reshape_as", "expand_as", "_has_compatible_shallow_copy_type"}
# Other functions take a number on the CPU, that is a tensor without axes, beside tensors on the GPU.
_WITHOUT_NUMBERS = {"stack", "cat", "index_select", "gather"}
_GPU_ATTRIBUTES = {"device": GPU, "is_cuda": True, "is_cpu": False}


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    return [t for part in value for t in _tensors(part)] if isinstance(value, list | tuple) else []


def _marked(value):
    for tensor in _tensors(value):
        tensor.untyped_storage().on_gpu = True
    return value


def _mixed(name):
    return RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")


class PretendGpu(TorchFunctionMode):
    """It sees the calls that Python makes. What autograd does in C++ follows from those."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        kwargs = dict(kwargs or {})
        if name in ("__get__", "__set__"):
            return self._attribute(function, args)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, args[0], args[1:], kwargs)
        if name in ("grad", "backward"):
            return self._differentiated(function, args, kwargs)
        if name == "_parse_to" or function is torch.device:
            return function(*args, **kwargs)
        tensors = _tensors((*args, *kwargs.values()))
        if kwargs.get("device") is not None:
            there = torch.device(kwargs["device"]).type == "cuda"
            result = function(*args, **kwargs | ({"device": CPU} if there else {}))
            if any(result is tensor for tensor in tensors) and on_gpu(result) != there:
                result = result.clone()
        elif not any(map(on_gpu, tensors)):
            there = False
            result = function(*args, **kwargs)
        elif name in _ACROSS or name.startswith("new_"):
            there = on_gpu(args[0])
            result = function(*args, **kwargs)
        else:
            self._check(name, args, tensors)
            there = name != "__setitem__"
            result = function(*args, **kwargs)
        generator = kwargs.get("generator")
        if generator and (generator.device.type == "cuda") != there:
            raise RuntimeError(f"{name}: the generator is on another device than the tensor")
        return _marked(result) if there else result

    @staticmethod
    def _check(name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in ("__getitem__", "__setitem__"):
            # An index may be on the CPU, and a plain slice is assigned by a copy.
            indices = [index for index in _tensors(args[1]) if index.dim()]
            parts = args[1] if isinstance(args[1], tuple) else [args[1]]
            is_list = any(isinstance(part, list) for part in parts)
            values = [value for value in _tensors(args[2:]) if value.dim() and (indices or is_list)]
            wrong_index = any(map(on_gpu, indices)) and not on_gpu(args[0])
            if wrong_index or any(on_gpu(value) != on_gpu(args[0]) for value in values):
                raise _mixed(name)
            return
        in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        for tensor in tensors:
            if not on_gpu(tensor) and (
                tensor.dim() or name in _WITHOUT_NUMBERS or (in_place and tensor is args[0])
            ):
                raise _mixed(name)

    @staticmethod
    def _attribute(function, args):
        name = function.__self__.__name__
        if name in _GPU_ATTRIBUTES and on_gpu(args[0]):
            return _GPU_ATTRIBUTES[name]
        if name == "grad" and len(args) == 2 and args[1] is not None and on_gpu(args[0]) != on_gpu(args[1]):
            raise _mixed(name)
        result = function(*args)
        return _marked(result) if name == "grad" and on_gpu(args[0]) else result

    @staticmethod
    def _moved(name, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        if name in ("cpu", "cuda"):
            there, dtype = name == "cuda", None
        elif args and isinstance(args[0], Tensor):
            there, dtype = on_gpu(args[0]), args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            if device is not None and device.type == "meta":
                return tensor.to(*args, **kwargs)
            there = on_gpu(tensor) if device is None else device.type == "cuda"
        result = tensor.to(dtype or tensor.dtype, copy=copy or there != on_gpu(tensor))
        return _marked(result) if there else result

    @staticmethod
    def _differentiated(function, args, kwargs):
        result = function(*args, **kwargs)
        if function.__name__ == "grad":
            _marked([grad for grad, weight in zip(result, _tensors(args[1]), strict=True) if on_gpu(weight)])
        return result


class _Generator(torch.Generator):
    """It draws on the CPU, whatever device it names."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


def stand_in_for_cuda(monkeypatch):
    """Replace the few calls that go to CUDA itself, and not through a tensor."""
    monkeypatch.setattr(torch, "Generator", _Generator)
    card = SimpleNamespace(total_memory=80 * 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: card)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device=None: 1.0)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: torch.get_rng_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: torch.set_rng_state(state))
