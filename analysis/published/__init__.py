"""The figures that the DRUF and IDUnlearn-Bench papers report."""

from analysis.published.lookup import published, published_likelihoods

__all__ = ["published", "published_likelihoods"]
