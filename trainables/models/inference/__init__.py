"""Forward passes and generation, behind the interface in `base.py`: a plain implementation and a fast one."""

from trainables.models.inference.base import GenerationOptions, Inference
from trainables.models.inference.fast import FastInference
from trainables.models.inference.fixed_steps import Decoding
from trainables.models.inference.plain import PlainInference
from trainables.models.inference.speculative import Drafter

__all__ = ["Decoding", "Drafter", "FastInference", "GenerationOptions", "Inference", "PlainInference"]
