"""Describes a reference model, Vanilla or Retrain, to a trial."""

from dataclasses import dataclass, field
from pathlib import Path

from trainables.benchmarks import Metrics


@dataclass(frozen=True)
class Reference:
    adapters: tuple[Path, ...] = ()
    shared: Path | None = None  # the folder in which trials share their measurements of it
    validation: Metrics = field(default_factory=dict)
