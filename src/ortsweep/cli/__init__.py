"""The `ortsweep` command, with a module for each subcommand."""

from ortsweep.cli.arguments import main

__all__ = ["main"]
