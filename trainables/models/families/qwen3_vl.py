"""Qwen3-VL: images have positions on a grid, and feed the first decoder blocks as well as the embeddings."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainables.models.families import Family

if TYPE_CHECKING:
    from torch import Tensor

    from trainables.models.families import Seen

# The published checkpoints allow 16,384, so that one phone photo would take about 12,000.
MOST_IMAGE_TOKENS = 1280


def _most_pixels(images: Any) -> int:
    return int(MOST_IMAGE_TOKENS * (images.patch_size * images.merge_size) ** 2)


def cap_images(processor: Any) -> None:
    """Have larger images scaled down to MOST_IMAGE_TOKENS. A checkpoint's own smaller cap stays."""
    images = processor.image_processor
    # Despite their names, both edges count an image's pixels.
    for edge in ("shortest_edge", "longest_edge"):
        images.size[edge] = min(images.size[edge], _most_pixels(images))


class Qwen3VL(Family):
    name = "qwen3_vl"
    packs = True
    vision_tower = "model.visual"
    projector = "model.visual.merger"

    @classmethod
    def load(cls, folder: Path, dtype: Any, trust_remote_code: bool) -> tuple[Any, Any]:
        """The cap is set here, before the user's `image_processor` options, so that those win."""
        network, processor = super().load(folder, dtype, trust_remote_code)
        cap_images(processor)
        return network, processor

    @property
    def image_cap(self) -> int | None:
        """The default cap, where it is in force."""
        images = self.processor.image_processor
        return MOST_IMAGE_TOKENS if images.size["longest_edge"] == _most_pixels(images) else None

    def see(self, images: list[Seen]) -> list[Seen]:
        import torch

        output = self.network.model.get_image_features(**self.stacked(images), return_dict=True)
        levels = zip(output.pooler_output, *output.deepstack_features, strict=True)
        return [
            {"ids": image["ids"], "grid": image["image_grid_thw"], "features": torch.stack(own)}
            for image, own in zip(images, levels, strict=True)
        ]

    def positions(self, ids: list[int], images: list[Seen]) -> Tensor:
        import torch

        row = torch.tensor([ids])
        grids = torch.cat([image["grid"] for image in images]) if images else None
        return self.network.model.get_rope_index(
            row, (row == self.network.config.image_token_id).long(), grids
        )[0]

    def image_inputs(self, ids: Tensor, rows: list[list[Seen]]) -> dict[str, Any]:
        import torch
        from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

        if not (images := [image for row in rows for image in row]):
            return {}
        first, *deeper = map(list, zip(*(self.placed(image["features"]) for image in images), strict=True))
        output = BaseModelOutputWithDeepstackFeatures(pooler_output=first, deepstack_features=deeper)
        return {
            "mm_encoder_outputs": {"image": output},
            "image_grid_thw": self.placed(torch.cat([image["grid"] for image in images])),
            "mm_token_type_ids": (ids == self.network.config.image_token_id).long(),
        }
