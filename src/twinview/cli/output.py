"""Printing a command's result on stdout."""

import json
import os
from collections.abc import Callable, Iterable

from twinview.utils.text import escape_control_characters


def is_main_process() -> bool:
    """Return whether this is the only process, or rank 0 of a distributed job."""
    return os.environ.get("RANK", "0") == "0"


def print_result[Result](result: Result, format_lines: Callable[[Result], Iterable[str]], as_json: bool) -> None:
    """Print a result from the main process only.

    Args:
        result: What the command's Python function returned.
        format_lines: The function that formats the result as lines of text.
        as_json: Whether to print the result as JSON instead.
    """
    if not is_main_process():
        return
    if as_json:
        print(json.dumps(result))
    else:
        print("\n".join(map(escape_control_characters, format_lines(result))))
