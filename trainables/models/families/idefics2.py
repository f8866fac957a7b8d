"""Idefics2, whose processor edits the text around each image."""

import re

from trainables.models.families import Family, ImageTensors


class Idefics2(Family):
    name = "idefics2"
    packs = True
    language_model = "model.text_model"
    vision_tower = "model.vision_model"
    projector = "model.connector"

    def rewrite(self, prompt: str) -> str:
        """Put a space between an image and the text that follows it."""
        return re.sub(rf"({re.escape(self.placeholder)})([^<\s])", r"\1 \2", prompt)

    def image_ids(self, image: ImageTensors, after_image: bool) -> list[int]:
        """Drop the first border token after another image, since neighbouring images share one."""
        return (image["ids"][1:] if after_image else image["ids"]).tolist()
