"""The command line: argument parsing, result formatting and exit codes."""

from twinview.cli.app import main

__all__ = ["main"]
