"""One-line representations of values of any size."""

import reprlib
from typing import Any

from twinview.utils.text import format_count

# These limits keep a value within about one line.
_FORMATTER = reprlib.Repr(maxlevel=1, maxlist=4, maxdict=2, maxstring=100)


def format_short_value(value: Any) -> str:
    """Abbreviate a value, and state the size of what was left out.

    Args:
        value: An array, or anything that JSON can represent.

    Returns:
        Text such as `['a', 'b', 'c', 'd', ...] (604 items)` or `float32 array of shape (604, 3)`.
    """
    if getattr(value, "ndim", 0):
        return f"{value.dtype} array of shape {tuple(value.shape)}"
    text = _FORMATTER.repr(value)
    if isinstance(value, list | dict) and "..." in text:
        return f"{text} ({format_count(len(value), 'item')})"
    return text
