"""`report.html`: its page and its charts."""

from analysis.report.page import best_trial, render

__all__ = ["best_trial", "render"]
