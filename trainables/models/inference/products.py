"""Frozen fp32 layers on oneDNN. PyTorch uses MKL for them, which runs at half the speed on AMD's AVX-512 cores."""

import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# Below these, a call's overhead outweighs the gain.
_MIN_WEIGHTS = 2**16
_MIN_MULTIPLICATIONS = 2**19


@cache
def is_faster_here() -> bool:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    about = Path("/proc/cpuinfo")
    return has_avx512 and about.exists() and "AuthenticAMD" in about.read_text(encoding="utf-8")


def install(network: nn.Module) -> None:
    # oneDNN and PyTorch each keep the kernels of 1,024 shapes, and nearly every packed pass brings new ones.
    # Those lie scattered over the heap, and keep half a gigabyte of it from being reused.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "16")
    for layer in network.modules():
        if type(layer) is nn.Linear and layer.weight.numel() >= _MIN_WEIGHTS:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        return _product(inputs, weight, bias).detach()  # a view could not take an adapter's part in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient, context.saved_tensors[0].T), None, None


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    is_frozen = not any(tensor.requires_grad for tensor in (weight, bias) if tensor is not None)
    is_fp32 = inputs.dtype == weight.dtype == torch.float32
    if is_frozen and is_fp32 and inputs.numel() * layer.out_features >= _MIN_MULTIPLICATIONS:
        return _FrozenLinear.apply(inputs, weight, bias)
    return nn.functional.linear(inputs, weight, bias)
