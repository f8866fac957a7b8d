"""How a trial's work is laid out on its workers.

None of it changes the update, except under dropout: other workers or micro-batches draw other dropout masks.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Strategy:
    zero_stage: int = 0
    offload: bool = False
    micro_batch_size: int | None = None
    gradient_checkpointing: bool | None = None  # by default, only in a pass that would not fit
    deepspeed: Mapping[str, Any] = field(default_factory=dict, hash=False)  # overrides of its configuration
    max_micro_batch_size: int | None = None  # set once a larger one runs out of memory under ZeRO-3
