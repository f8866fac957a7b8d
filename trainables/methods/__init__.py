"""The unlearning methods, one file each. `base.py` has the classes that they build on."""

from trainables.methods.base import (
    Draw,
    ForgetPasses,
    GradientMethod,
    Method,
    PairedPasses,
    PruningMethod,
    methods,
)

__all__ = ["Draw", "ForgetPasses", "GradientMethod", "Method", "PairedPasses", "PruningMethod", "methods"]
