"""LLaVA-1.5, and the built-in models."""

from typing import Any

from more_itertools import always_iterable

from trainables.models.families import Family


class Llava(Family):
    name = "llava"
    packs = True

    def __init__(self, network: Any, processor: Any) -> None:
        super().__init__(network, processor)
        # LLaVA-1.5 reads the tower's last block but one, so pruning the last would change nothing.
        blocks = self.mlp_outputs["vision"]
        feature_layers = always_iterable(network.config.vision_feature_layer)  # 0 is the embeddings' output
        del blocks[max(layer % (len(blocks) + 1) for layer in feature_layers) :]
