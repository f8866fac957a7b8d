"""How a trial's work is laid out on its workers. None of it changes the update."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Strategy:
    zero_stage: int = 0
    offload: bool = False
    micro_batch_size: int | None = None
    gradient_checkpointing: bool = False
