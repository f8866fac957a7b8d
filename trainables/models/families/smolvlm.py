"""SmolVLM, whose checkpoints use transformers' Idefics3 classes."""

from trainables.models.families import Family


class SmolVLM(Family):
    name = "idefics3"
    packs = True
    language_model = "model.text_model"
    vision_tower = "model.vision_model"
    projector = "model.connector"
