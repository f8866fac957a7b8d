"""MLLMU-Bench (arXiv 2410.22108): classification, cloze and generation on fictitious people's profiles."""

from trainables.benchmarks.mllmu.benchmark import MLLMU

__all__ = ["MLLMU"]
