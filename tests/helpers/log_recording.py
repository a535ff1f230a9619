"""Record log messages in fixtures whose scope is too wide for `caplog`."""

import io
import logging
from contextlib import contextmanager


@contextmanager
def record_log_messages():
    """Yield a StringIO that receives twinview's messages of level INFO and above, one on each line."""
    stream = io.StringIO()
    handler = logging.StreamHandler(stream)
    logger = logging.getLogger("twinview")
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield stream
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
