"""How much memory a batch may take, and what to do when it takes too much."""

import ctypes
import gc
import platform
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import psutil
import torch
from torch.utils.checkpoint import checkpoint

T = TypeVar("T")
_MIN_KV_CACHE_BYTES = 2**29
_MIN_CPU_KV_CACHE_BYTES = 2**26  # a CPU gains little from larger batches


class BatchTooLargeError(MemoryError):
    """A pass ran out of memory while the other ranks wait for this one, so all have to start again."""

    def __init__(self, rows: int) -> None:
        super().__init__(rows)
        self.rows = rows


def limit_gpu_memory(device: torch.device, share: float) -> None:
    """Enforce this worker's share of a GPU, which Ray only counts, so that it cannot starve its neighbours."""
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(float(share), device)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it returns them, and a CPU step spends a third on page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def release_freed_memory() -> None:
    """Return freed blocks to the system. Trials differ in their blocks' sizes, so a worker would grow."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this process has used on its device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def device_memory(device: torch.device) -> int:
    """Return the bytes that this process may use: its share of a GPU, or the machine's memory."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().total)
    share = torch.cuda.get_per_process_memory_fraction(device)
    return int(share * torch.cuda.get_device_properties(device).total_memory)


def kv_cache_bytes(network: Any) -> int:
    """Return the bytes for one batch's KV cache. Free memory does not count, so that batches are repeatable."""
    weights = sum(weight.nbytes for name, weight in network.named_parameters() if ".lora_" not in name)
    if network.device.type != "cuda":
        return max(_MIN_CPU_KV_CACHE_BYTES, weights // 4)
    return max(_MIN_KV_CACHE_BYTES, (device_memory(network.device) - weights) // 3)


@contextmanager
def recomputing(blocks: Sequence[Any]) -> Iterator[None]:
    """Switch on gradient checkpointing in these transformer blocks."""
    # A block recomputes only in training mode. The flag goes on the blocks alone, so their dropout stays off.
    for block in blocks:
        block.training = block.gradient_checkpointing = True
        block._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)
    try:
        yield
    finally:
        for block in blocks:
            block.training = block.gradient_checkpointing = False


def run_with_backoff(work: Callable[[int], T], size: int, in_lockstep: bool = False) -> tuple[T, int]:
    """Call `work(size)`, halving `size` until it fits into memory. Return the result and the final size."""
    while True:
        try:
            return work(size), size
        except Exception as error:
            if size <= 1 or not out_of_memory(error):
                raise
            if in_lockstep:
                raise BatchTooLargeError(size) from error
        gc.collect()  # only here, since the error's traceback holds the failed pass's tensors
        torch.cuda.empty_cache()
        size = (size + 1) // 2
