"""Idefics2, whose processor edits the text around each image."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from trainables.models.families import Family

if TYPE_CHECKING:
    from trainables.models.families import Seen


class Idefics2(Family):
    name = "idefics2"
    packs = True
    language_model = "model.text_model"
    vision_tower = "model.vision_model"
    projector = "model.connector"

    def rewrite(self, prompt: str) -> str:
        """Text that follows an image is set off by a space."""
        return re.sub(rf"({re.escape(self.placeholder)})([^<\s])", r"\1 \2", prompt)

    def image_ids(self, image: Seen, after_image: bool) -> list[int]:
        """Neighbouring images share the border token between them."""
        return image["ids"][int(after_image) :].tolist()
