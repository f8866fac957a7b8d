"""A checkpoint's own code, as on the hub. A fixture copies this file into a model folder."""

import os
from pathlib import Path

from transformers import LlavaConfig, LlavaForConditionalGeneration

if "OWN_CODE_RAN" in os.environ:
    Path(os.environ["OWN_CODE_RAN"]).touch()


class OwnConfig(LlavaConfig):
    model_type = "own-vlm"


class OwnModel(LlavaForConditionalGeneration):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.language_model.norm.register_forward_hook(lambda _, inputs, output: -output)
