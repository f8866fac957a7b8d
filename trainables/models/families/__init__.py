"""What differs between architectures. A family is one file here, and imports torch only when it runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from trainables.registry import named

if TYPE_CHECKING:
    from PIL import Image
    from torch import Tensor

    # An image as the language model meets it: `ids`, the tokens that replace its placeholder,
    # and whatever else its family needs.
    Seen = dict[str, Tensor]


class Family:
    """The defaults suit a model that puts projected image features in place of image tokens."""

    name: ClassVar[str]  # the `model_type` in config.json
    language_model: ClassVar[str] = "model.language_model"

    def __init__(self, network: Any, processor: Any) -> None:
        self.network, self.processor = network, processor

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image."""
        return str(self.processor.image_token)

    def process(self, image: Image.Image) -> Seen:
        """The processor's tensors for one image."""
        inputs = self.processor(
            text=self.placeholder, images=[image], add_special_tokens=False, return_tensors="pt"
        )
        text_only = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")
        return {"ids": inputs["input_ids"][0], **{k: v for k, v in inputs.items() if k not in text_only}}

    def see(self, processed: Seen) -> Seen:
        """Run the vision side on what `process` gave."""
        pixels = {name: self.placed(tensor) for name, tensor in processed.items() if name != "ids"}
        features = self.network.model.get_image_features(**pixels, return_dict=True).pooler_output[0]
        return {"ids": processed["ids"], "features": features}

    def image_inputs(self, ids: Tensor, rows: list[list[Seen]]) -> dict[str, Any]:
        """The keywords that bring each row's images into a forward pass over the padded `ids`."""
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        features = [self.placed(image["features"]) for row in rows for image in row]
        return (
            {"mm_encoder_outputs": {"image": BaseModelOutputWithPooling(pooler_output=features)}}
            if features
            else {}
        )

    def placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.network.device, self.network.dtype if tensor.is_floating_point() else None)


def families() -> dict[str, type[Family]]:
    return named(Family, __name__)
