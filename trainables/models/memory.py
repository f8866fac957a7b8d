"""How much a batch may take, and what to do when that was too much."""

import ctypes
import gc
import platform
import resource
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import psutil
import torch

T = TypeVar("T")
_LEAST = 2**29


class BatchTooLargeError(MemoryError):
    """A pass ran out of memory where the other ranks wait for this one, so all have to start again."""

    def __init__(self, rows: int) -> None:
        super().__init__(rows)
        self.rows = rows


def limit_to_share(device: torch.device, share: float) -> None:
    """Ray only counts fractions of a GPU. With this limit a worker backs off before it starves its neighbours."""
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(float(share), device)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it returns them, and a CPU step spends a third on page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def release_freed_memory() -> None:
    """Between trials, whose blocks differ in size, so that a worker does not grow."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has had on its device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def device_memory(device: torch.device) -> int:
    """The bytes that this process may use: its share of a GPU, or the machine's memory."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().total)
    share = torch.cuda.get_per_process_memory_fraction(device)
    return int(share * torch.cuda.get_device_properties(device).total_memory)


def cache_room(network: Any) -> int:
    """Bytes for one batch's attention cache. What is free just now does not count, so that batches repeat."""
    weights = sum(weight.nbytes for name, weight in network.named_parameters() if ".lora_" not in name)
    if network.device.type != "cuda":
        return max(_LEAST, weights // 4)
    return max(_LEAST, (device_memory(network.device) - weights) // 3)


def backing_off(work: Callable[[int], T], size: int, in_lockstep: bool = False) -> tuple[T, int]:
    """What `work` gives at `size`, or at the first half of it that fits into memory, and that size."""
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
