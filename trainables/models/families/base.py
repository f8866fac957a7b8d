"""What differs between architectures. A family is one file here, and imports torch only when it runs."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from trainables.registry import named

if TYPE_CHECKING:
    from PIL import Image
    from torch import Tensor

# An image as the language model meets it: `ids`, the tokens that replace its placeholder,
# and whatever else its family needs.
Seen = dict[str, "Tensor"]
Tower = Literal["language", "vision"]
TOWERS: tuple[Tower, Tower] = ("language", "vision")

_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForVision2Seq", "AutoModelForCausalLM", "AutoModel")
_MLP_OUTPUTS = (".mlp.down_proj", ".mlp.fc2", ".mlp.linear_fc2")


class Family:
    """The defaults suit a model that puts projected image features in place of image tokens, as LLaVA does."""

    name: ClassVar[str]  # the `model_type` in config.json
    language_model: ClassVar[str] = "model.language_model"
    vision_tower: ClassVar[str] = "model.vision_tower"
    projector: ClassVar[str] = "model.multi_modal_projector"
    mixes_image_counts: ClassVar[bool] = True  # whether rows with unequal numbers of images can share a pass
    # Whether rows may stand in one line and share their beginnings. A subclass has to say so itself.
    packs: ClassVar[bool] = False

    def __init__(self, network: Any, processor: Any) -> None:
        import torch

        self.network, self.processor = network, processor
        names = [name for name, module in network.named_modules() if type(module) is torch.nn.Linear]

        def under(*roots: str) -> list[str]:
            return [name for name in names if f"{name}.".startswith(tuple(f"{root}." for root in roots))]

        # Full names, since short ones such as q_proj stand in both towers.
        self.linear: dict[Tower, list[str]] = {
            "language": under(self.language_model),
            "vision": under(self.vision_tower, self.projector),
        }
        # For each block in order, the layer whose inputs are its MLP's neurons.
        self.mlp_outputs: dict[Tower, list[str]] = {
            tower: [name for name in under(root) if name.endswith(_MLP_OUTPUTS)]
            for tower, root in zip(TOWERS, (self.language_model, self.vision_tower), strict=True)
        }

    @classmethod
    def load(cls, folder: Path, dtype: Any, trust_remote_code: bool) -> tuple[Any, Any]:
        """The network and its processor. The checkpoint's own code runs only where it is trusted."""
        import transformers
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
        own = (
            json.loads((folder / "config.json").read_bytes()).get("auto_map", {}) if trust_remote_code else {}
        )
        # Such a checkpoint may be filed under an auto class that transformers no longer has.
        reference = next((own[auto] for auto in _AUTO_CLASSES if auto in own), None)
        if reference is None:
            loader, options = (
                transformers.AutoModelForImageTextToText,
                {"trust_remote_code": trust_remote_code},
            )
        else:
            loader = get_class_from_dynamic_module(reference, folder)
            options = {"config": transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)}
        return loader.from_pretrained(folder, dtype=dtype, **options), processor

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image."""
        return str(self.processor.image_token)

    def rewrite(self, prompt: str) -> str:
        """A rendered prompt with whatever the processor changes in it, apart from the placeholders."""
        return prompt

    def image_ids(self, image: Seen, after_image: bool) -> list[int]:
        """The tokens in place of a placeholder."""
        return image["ids"].tolist()

    def process(self, image: Image.Image) -> Seen:
        """The processor's tensors for one image."""
        inputs = self.processor(
            text=self.placeholder, images=[image], add_special_tokens=False, return_tensors="pt"
        )
        text_only = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")
        return {"ids": inputs["input_ids"][0], **{k: v for k, v in inputs.items() if k not in text_only}}

    def see(self, images: list[Seen]) -> list[Seen]:
        """Run the vision side on what `process` gave for images of one shape."""
        output = self.network.model.get_image_features(**self.stacked(images), return_dict=True)
        return [
            {"ids": image["ids"], "features": features}
            for image, features in zip(images, output.pooler_output, strict=True)
        ]

    def image_inputs(self, ids: Tensor, rows: list[list[Seen]]) -> dict[str, Any]:
        """The keywords that bring each row's images into a forward pass over the padded `ids`."""
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        features = [self.placed(image["features"]) for row in rows for image in row]
        return (
            {"mm_encoder_outputs": {"image": BaseModelOutputWithPooling(pooler_output=features)}}
            if features
            else {}
        )

    def positions(self, ids: list[int], images: list[Seen]) -> Tensor:
        """Where the family `packs`: one row's position ids, as [..., 1, tokens]."""
        import torch

        return torch.arange(len(ids))[None]

    def states(self, inputs: dict[str, Any]) -> Tensor:
        """The language model's last hidden states, from which the output embeddings give the logits."""
        return self.network.model(**inputs, use_cache=False).last_hidden_state

    @contextmanager
    def ending_at(self, block: int) -> Iterator[None]:
        """Make `states` give the output of this decoder block, and skip the later ones."""
        import torch

        language = self.network.get_submodule(self.language_model)
        layers, norm = language.layers, language.norm
        language.layers, language.norm = layers[: block + 1], torch.nn.Identity()
        try:
            yield
        finally:
            language.layers, language.norm = layers, norm

    def image_positions(self, image: Seen, activations: Tensor) -> Tensor:
        """A vision block's activations for one processed image, without padding: [positions, neurons]."""
        return activations.flatten(0, -2)

    def cache_beyond_ids(self, image: Seen) -> int:
        """The attention cache that an image takes besides its `ids`, in tokens."""
        return 0

    def stacked(self, images: list[Seen]) -> dict[str, Tensor]:
        import torch

        return {
            name: self.placed(torch.cat([image[name] for image in images]))
            for name in images[0]
            if name != "ids"
        }

    def placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.network.device, self.network.dtype if tensor.is_floating_point() else None)


def families() -> dict[str, type[Family]]:
    return named(Family, __package__)
