"""LLaVA-1.5, and the built-in tiny-llava."""

from trainables.models.families import Family


class Llava(Family):
    name = "llava"
