"""The changes that lie on a backbone: their stack, their files, and the one product that applies many adapters."""

from trainables.models.adapters.matrix import LoraMatrix
from trainables.models.adapters.product import Blend
from trainables.models.adapters.stack import Adapters, Trained

__all__ = ["Adapters", "Blend", "LoraMatrix", "Trained"]
