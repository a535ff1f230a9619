"""Records the warnings that a command logs, so that its page states what the terminal states."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from twinview.utils.logging import logger

_messages: ContextVar[list[str] | None] = ContextVar("recorded_warnings", default=None)


@contextmanager
def record_warnings() -> Iterator[None]:
    """Record the warnings of this thread within a block or a decorated function. They are still logged."""
    messages: list[str] = []

    def record_message(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and _messages.get() is messages:
            messages.append(record.getMessage())
        return True

    # A handler would silence the fallback that prints warnings in a program without a logging setup.
    logger.addFilter(record_message)
    token = _messages.set(messages)
    try:
        yield
    finally:
        _messages.reset(token)
        logger.removeFilter(record_message)


def get_recorded_warnings() -> list[str]:
    """Return the distinct warnings that the enclosing `record_warnings` has received so far."""
    return list(dict.fromkeys(_messages.get() or ()))
