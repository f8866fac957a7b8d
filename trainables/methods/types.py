"""The types that a method's signatures name. Those that need torch exist only for a type checker."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from trainables.training.context import Context
    from trainables.training.measures import Measures
    from trainables.training.step import Batch, Step
else:
    Batch = Context = Measures = Step = Tensor = Any

Gradients = dict[str, Tensor]  # a flat gradient for each term of the loss
Values = dict[str, float]  # what a step has logged

__all__ = ["Batch", "Context", "Gradients", "Measures", "Step", "Tensor", "Values"]
