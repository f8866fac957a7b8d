"""The unlearning methods, one file each. `base.py` has the classes that they build on."""

from trainables.benchmarks import Benchmark, Task
from trainables.example import Example
from trainables.methods.base import (
    Draw,
    ForgetPasses,
    GradientMethod,
    Method,
    PairedPasses,
    PruningMethod,
    methods,
)
from trainables.methods.types import Batch, Context, Gradients, Measures, Step, Tensor, Values
from trainables.models.families import Family

__all__ = ["Draw", "ForgetPasses", "GradientMethod", "Method", "PairedPasses", "PruningMethod", "methods"]
__all__ += ["Benchmark", "Example", "Family", "Task"]  # for a method's signatures, as are the rest
__all__ += ["Batch", "Context", "Gradients", "Measures", "Step", "Tensor", "Values"]
