"""Scores a model on tasks of lm-eval or lmms-eval, which show the damage outside a benchmark's own task."""

from trainables.harness.settings import HarnessSettings

__all__ = ["HarnessSettings"]
