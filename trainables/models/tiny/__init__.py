"""The tiny built-in models, for the demos and the tests."""

from trainables.models.tiny.built_in import BUILT_IN, build

__all__ = ["BUILT_IN", "build"]
