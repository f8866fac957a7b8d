"""Qwen3-VL: images have positions on a grid, and feed the first decoder blocks as well as the embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from trainables.models.families import Family

if TYPE_CHECKING:
    from torch import Tensor

    from trainables.models.families import Seen


class Qwen3VL(Family):
    name = "qwen3_vl"
    packs = True
    vision_tower = "model.visual"
    projector = "model.visual.merger"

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
