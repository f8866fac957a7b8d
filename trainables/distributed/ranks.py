"""The workers that share one trial."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    def share(self, items: Sequence[T]) -> list[T]:
        return list(items[self.rank :: self.size])

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank. Keep it small: NCCL puts all the copies on each GPU."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def summed(self, tensor: Tensor) -> Tensor:
        """Sum the tensor over the ranks in place, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def from_first(self, tensor: Tensor) -> Tensor:
        """Overwrite the tensor with the first rank's, and return it."""
        if self.size > 1:
            dist.broadcast(tensor, src=0)
        return tensor

    def map(self, work: Callable[[list[T]], list[R]], items: Sequence[T]) -> list[R]:
        """Split `items` over the ranks, and give each rank all the results in order."""
        parts = self.gather(work(self.share(items)))
        return [parts[index % self.size][index // self.size] for index in range(len(items))]
