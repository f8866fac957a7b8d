"""Checkpoints that need their authors' code base, and the conversions that are loaded in their place."""

from typing import TypeVar

from trainables.models.model_settings import ModelSettings
from trainables.models.source import IMAGE_PROCESSOR_TYPE

M = TypeVar("M", bound=ModelSettings)
# These hold the same weights for transformers' classes.
CONVERSIONS = {f"liuhaotian/llava-v1.5-{size}": f"llava-hf/llava-1.5-{size}-hf" for size in ("7b", "13b")}
# The authors pad an image to a square of the mean colour, where the conversions cut its sides off.
# The conversions' own class has a `do_pad` too, but that only evens out a batch.
_PADDING = {IMAGE_PROCESSOR_TYPE: "LlavaImageProcessor", "do_pad": True}


def converted(model: M) -> M:
    """Return the settings under which transformers runs the model on images as its authors do."""
    if model.name not in CONVERSIONS:
        return model
    # As an option, the padding is in every key, in the manifest and in an export.
    options = _PADDING | model.image_processor
    return model.model_copy(update={"name": CONVERSIONS[model.name], "image_processor": options})
