"""The library's logger. Only `show_progress` attaches a handler to it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("twinview")


@contextmanager
def suppress_info_logs() -> Iterator[None]:
    """Log only warnings and errors within the block, as for one run among the many of a study or a grid search."""
    previous_level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
