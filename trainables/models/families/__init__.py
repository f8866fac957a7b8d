"""The model families, one file each. `base.py` has the class that they build on."""

from trainables.models.families.base import (
    OUTPUTS,
    TOWERS,
    Family,
    ImageTensors,
    Tensor,
    Tower,
    families,
)

__all__ = ["OUTPUTS", "TOWERS", "Family", "ImageTensors", "Tensor", "Tower", "families"]
