"""IDUnlearn-Bench (arXiv 2609.33481): whether a whole person is forgotten, along every path to them."""

from trainables.benchmarks.idunlearn.benchmark import IDUnlearn

__all__ = ["IDUnlearn"]
