"""The figures that the DRUF and IDUnlearn-Bench papers report."""

from analysis.published.lookup import published

__all__ = ["published"]
