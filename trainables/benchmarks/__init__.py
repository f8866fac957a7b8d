"""The benchmarks, one folder each. `base.py` has the classes that they build on."""

from trainables.benchmarks.base import (
    Answer,
    Benchmark,
    DataSettings,
    Graph,
    Inspection,
    Metrics,
    Outputs,
    Split,
    Tally,
    Task,
    against_references,
    benchmarks,
    tally,
)

__all__ = [
    "Answer",
    "Benchmark",
    "DataSettings",
    "Graph",
    "Inspection",
    "Metrics",
    "Outputs",
    "Split",
    "Tally",
    "Task",
    "against_references",
    "benchmarks",
    "tally",
]
