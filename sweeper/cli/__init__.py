"""The `sweeper` command, and what it prints."""

from sweeper.cli.commands import main

__all__ = ["main"]
