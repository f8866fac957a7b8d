"""How much memory a batch may take, and what to do when it takes too much."""

import ctypes
import gc
import platform
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, cached_property, partial
from typing import Any, Self, TypeVar

import psutil
import torch
from torch.utils.checkpoint import checkpoint

T = TypeVar("T")
_MIN_KV_CACHE_BYTES = 2**29
_MIN_CPU_KV_CACHE_BYTES = 2**26  # a tiny model gains little from larger batches
_AMPLE_CPU_KV_CACHE_BYTES = (
    2**30
)  # a small one's steps wait on reading the weights, unless they have many rows
_MIN_SPARE_BYTES = 2**28
# Shares of the memory beside the backbone. The rest is for what the backward pass needs in passing.
_ACTIVATION_SHARE, _PACK_SHARE = 0.7, 0.2
_COPIES_IN_TRAINING = 6  # an adapter and its gradient, each also where it is joined, and Adam's moments
_BYTES_PER_LOGIT = 16  # the student's and the teacher's log-probabilities in fp32, and two intermediates
_AFTER_RUNNING_OUT = 0.7


class BatchTooLargeError(MemoryError):
    """A pass ran out of memory while the other ranks wait for this one, so all have to start again."""

    def __init__(self, rows: int) -> None:
        super().__init__(rows)
        self.rows = rows


def on_device(values: Sequence[Any], device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return the values as a tensor. Unlike `torch.tensor`, it does not wait for the device to finish its work."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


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


def is_partitioned(network: Any) -> bool:
    """Return whether ZeRO-3 has split the network's weights over the ranks."""
    return any(hasattr(weight, "ds_id") for weight in network.parameters())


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


def activation_bytes(config: Any, dtype: torch.dtype, recomputed: bool) -> int:
    """Estimate what a token keeps in the language model for the backward pass."""
    inputs, blocks = 0, []
    for block in config.per_layer_config:  # in some models they differ
        hidden = block.hidden_size
        inner = getattr(block, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * hidden
        inputs += hidden * dtype.itemsize
        # Two norms keep their inputs in fp32. Then come the linear layers' inputs, attention's tensors and the gate's.
        blocks.append(2 * 4 * hidden + (7 * hidden + 4 * inner) * dtype.itemsize)
    return int(inputs + 2 * max(blocks) if recomputed else sum(blocks))


class PassBudget:
    """The memory for a training pass's activations: a share of what the backbone and the `large` changes leave."""

    def __init__(self, network: Any, large: Callable[[], int]) -> None:
        self._network = network
        self._config = network.config.get_text_config()
        self._token_bytes = cache(partial(activation_bytes, self._config, network.dtype))
        self._large = large
        self._trust = 1.0  # lowered whenever the estimate has proved too low

    @cached_property
    def _beside_backbone(self) -> int:
        available = device_memory(self._network.device)
        # On a CPU other workers share the machine, and running out ends them all.
        if self._network.device.type != "cuda":
            available //= 2
        frozen = (weight for name, weight in self._network.named_parameters() if ".delta_" not in name)
        return available - sum(weight.nbytes for weight in frozen if not weight.requires_grad)

    @property
    def spare(self) -> int:
        return max(_MIN_SPARE_BYTES, self._beside_backbone - self._large())

    def share(self, tokens: int, predicted: int, recomputed: bool) -> float:
        """Return the share of the budget that a pass takes which has logits for `predicted` of its tokens."""
        needed = (
            tokens * self._token_bytes(recomputed) + predicted * self._config.vocab_size * _BYTES_PER_LOGIT
        )
        return float(needed / (_ACTIVATION_SHARE * self._trust * self.spare))

    def holds_another(self, adapter_bytes: Sequence[int]) -> bool:
        """Return whether a pack whose adapters take these bytes has room for one more like the largest."""
        needed = _COPIES_IN_TRAINING * (sum(adapter_bytes) + max(adapter_bytes, default=0))
        return needed <= _PACK_SHARE * self.spare

    def lower(self, share: float) -> None:
        """Note that a pass which took this share has run out of memory, so that later ones take less."""
        self._trust *= _AFTER_RUNNING_OUT * min(1, share)


def kv_cache_bytes(network: Any) -> int:
    """Return the bytes for one batch's KV cache. Free memory does not count, so that batches are repeatable."""
    weights = sum(weight.nbytes for name, weight in network.named_parameters() if ".lora_" not in name)
    if network.device.type != "cuda":
        return max(_MIN_CPU_KV_CACHE_BYTES, min(2 * weights, _AMPLE_CPU_KV_CACHE_BYTES), weights // 4)
    return max(_MIN_KV_CACHE_BYTES, (device_memory(network.device) - weights) // 3)


class _Reentrant(ExitStack):
    """Enters a new context each time, since a graph that is kept is recomputed for each backward pass."""

    def __init__(self, make: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__()
        self._make = make

    def __enter__(self) -> Self:
        self.enter_context(self._make())
        return self


@contextmanager
def recomputing(blocks: Sequence[Any], again: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Switch on gradient checkpointing in these transformer blocks. `again` restores the pass's adapters."""
    # A block recomputes only in training mode. The flag goes on the blocks alone, so their dropout stays off.
    for block in blocks:
        block.training = block.gradient_checkpointing = True
        block._gradient_checkpointing_func = partial(
            checkpoint, use_reentrant=False, context_fn=lambda: (nullcontext(), _Reentrant(again))
        )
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
