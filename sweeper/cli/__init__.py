"""The `sweeper` command, and what it prints."""

from sweeper.cli.app import main

__all__ = ["main"]
