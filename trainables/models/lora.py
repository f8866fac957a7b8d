"""The shape and the starting point of a new adapter."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float = 0
    noise: float = 0  # the standard deviation of the B matrices; at 0 the adapter starts as the identity
    seed: int = 0
