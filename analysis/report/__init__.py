"""`report.html`: its page and its charts."""

from analysis.report.page import render

__all__ = ["render"]
