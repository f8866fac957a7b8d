"""The types that a method's signatures name. Those of the training loop exist only for a type checker."""

from typing import TYPE_CHECKING, Any

from trainables.models.families import Tensor

if TYPE_CHECKING:
    from trainables.training.context import Context
    from trainables.training.measures import Measures
    from trainables.training.step import Batch, Step
else:
    Batch = Context = Measures = Step = Any

Gradients = dict[str, Tensor]  # a flat gradient for each term of the loss
Values = dict[str, float]  # what a step has logged

__all__ = ["Batch", "Context", "Gradients", "Measures", "Step", "Tensor", "Values"]
