"""Attacks that test whether a model has forgotten or only hides. Importing this needs no torch."""

from trainables.audit.settings import VERSION, AuditSettings, Finding

__all__ = ["VERSION", "AuditSettings", "Finding"]
