"""A reference model as a trial is told of it."""

from dataclasses import dataclass, field
from pathlib import Path

from trainables.benchmarks import Metrics


@dataclass(frozen=True)
class Reference:
    adapters: tuple[Path, ...] = ()
    shared: Path | None = None  # where what was measured on it is kept for other trials
    validation: Metrics = field(default_factory=dict)
