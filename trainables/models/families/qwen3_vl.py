"""Qwen3-VL: images have positions on a grid, and feed the first decoder blocks as well as the embeddings."""

from pathlib import Path
from typing import Any

from trainables.models.families import Family, ImageTensors, Tensor

# The published checkpoints allow 16,384, so that one phone photo would take about 12,000.
MAX_IMAGE_TOKENS = 1280


def _max_pixels(image_processor: Any) -> int:
    return int(MAX_IMAGE_TOKENS * (image_processor.patch_size * image_processor.merge_size) ** 2)


def cap_images(processor: Any) -> None:
    """Have larger images scaled down to MAX_IMAGE_TOKENS. A smaller cap in the checkpoint stays."""
    size = processor.image_processor.size
    # Despite their names, both edges count an image's pixels.
    for edge in ("shortest_edge", "longest_edge"):
        size[edge] = min(size[edge], _max_pixels(processor.image_processor))


class Qwen3VL(Family):
    name = "qwen3_vl"
    packs = True
    vision_tower = "model.visual"
    projector = "model.visual.merger"

    @classmethod
    def load(cls, folder: Path, dtype: Any, trust_remote_code: bool) -> tuple[Any, Any]:
        """Load the model and cap its images. The user's `image_processor` options come later, and so win."""
        network, processor = super().load(folder, dtype, trust_remote_code)
        cap_images(processor)
        return network, processor

    @property
    def image_cap(self) -> int | None:
        """The default cap on an image's tokens, or None if another is in force."""
        images = self.processor.image_processor
        return MAX_IMAGE_TOKENS if images.size["longest_edge"] == _max_pixels(images) else None

    def encode_images(self, images: list[ImageTensors]) -> list[ImageTensors]:
        import torch

        output = self.network.model.get_image_features(**self.stacked(images), return_dict=True)
        levels = zip(output.pooler_output, *output.deepstack_features, strict=True)
        return [
            {"ids": image["ids"], "grid": image["image_grid_thw"], "features": torch.stack(features)}
            for image, features in zip(images, levels, strict=True)
        ]

    def positions(self, ids: list[int], images: list[ImageTensors]) -> Tensor:
        import torch

        row = torch.tensor([ids])
        grids = torch.cat([image["grid"] for image in images]) if images else None
        token_types = (row == self.network.config.image_token_id).long()
        return self.network.model.get_rope_index(row, token_types, grids)[0]

    def image_inputs(self, ids: Tensor, rows: list[list[ImageTensors]]) -> dict[str, Any]:
        import torch
        from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

        images = [image for row in rows for image in row]
        if not images:
            return {}
        first, *deeper = map(list, zip(*(self.placed(image["features"]) for image in images), strict=True))
        output = BaseModelOutputWithDeepstackFeatures(pooler_output=first, deepstack_features=deeper)
        return {
            "mm_encoder_outputs": {"image": output},
            "image_grid_thw": self.placed(torch.cat([image["grid"] for image in images])),
            "mm_token_type_ids": (ids == self.network.config.image_token_id).long(),
        }
