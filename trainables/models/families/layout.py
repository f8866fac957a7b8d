"""Finds the towers, blocks and MLPs of a network whose module paths no family names."""

import re
from typing import Any

from trainables.errors import InputError
from trainables.models.families.base import Tower

_MLP_OUTPUT = re.compile(r".*\.\d+\.(mlp|feed_forward|ffn)\.(down_proj|fc2|linear_fc2|dense_4h_to_h|w2)")
_OTHER_SENSES = re.compile("audio|speech|sound")


def _is_under(name: str, root: str) -> bool:
    return f"{name}.".startswith(f"{root}.")


class Layout:
    def __init__(self, network: Any, sees_images: bool = True) -> None:
        import torch

        config = network.config
        head = network.get_output_embeddings()
        if config.is_encoder_decoder or head is None or not network.can_generate():
            raise InputError(
                f"A model of type '{config.model_type}' does not continue its prompt with a language model "
                "and an output layer, as Sweeper needs."
            )
        names = {module: name for name, module in network.named_modules()}
        lists = {name: module for module, name in names.items() if isinstance(module, torch.nn.ModuleList)}

        # The language model is the nearest module that holds the word embeddings and a list of blocks.
        self.language_model = names[network.get_input_embeddings()]
        while not (inside := [name for name in lists if _is_under(name, self.language_model)]):
            self.language_model = self.language_model.rpartition(".")[0]
            if not self.language_model:
                raise InputError(f"No language model was found in a model of type '{config.model_type}'.")
        self.blocks = max(inside, key=lambda name: len(list(lists[name].parameters())))
        self.vision_tower = names[network.get_encoder("image")] if sees_images else ""

        linear = [
            name for module, name in names.items() if type(module) is torch.nn.Linear and module is not head
        ]
        outside = [name for name in linear if not _is_under(name, self.language_model)]
        self.linear: dict[Tower, list[str]] = {
            "language": [name for name in linear if _is_under(name, self.blocks)],
            "vision": [name for name in outside if sees_images and not _OTHER_SENSES.search(name)],
        }
        language = list(filter(_MLP_OUTPUT.fullmatch, self.linear["language"]))
        vision = list(filter(_MLP_OUTPUT.fullmatch, self.linear["vision"]))
        self.mlp_outputs: dict[Tower, list[str]] = {
            # Methods count blocks by these, so there are none where a block has experts or no MLP.
            "language": language if len(language) == len(lists[self.blocks]) else [],
            "vision": [name for name in vision if _is_under(name, self.vision_tower)] or vision,
        }
