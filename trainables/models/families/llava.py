"""LLaVA-1.5, and the built-in models."""

from typing import Any

from trainables.models.families import Family


class Llava(Family):
    name = "llava"
    packs = True

    def __init__(self, network: Any, processor: Any) -> None:
        super().__init__(network, processor)
        # LLaVA-1.5 reads the tower's last block but one, so pruning the last would change nothing.
        blocks, read = self.mlp_outputs["vision"], network.config.vision_feature_layer
        del blocks[max(index % (len(blocks) + 1) for index in (read if isinstance(read, list) else [read])) :]
