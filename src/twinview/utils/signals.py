"""Deferred handling of termination signals."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SIGNAL_EXIT_STATUS_OFFSET = 128  # By shell convention, a process terminated by signal N exits with 128 + N.
# A worker receives Ctrl-C from the terminal and again from its launcher. Signals this close together count as one.
DUPLICATE_SIGNAL_WINDOW_SECONDS = 1


@contextmanager
def defer_termination_signals() -> Iterator[list[BaseException]]:
    """Record SIGINT and SIGTERM instead of acting on them, so that a loop can stop between two iterations.

    Yields:
        A list that receives, for each signal, the exception that the caller should raise once it is ready to stop.

    Raises:
        KeyboardInterrupt: Immediately, on a second and later Ctrl-C.
    """
    pending_exceptions: list[BaseException] = []
    first_signal_time = math.inf

    def record_signal(signal_number: int, frame: FrameType | None) -> None:
        nonlocal first_signal_time
        now = time.perf_counter()
        if signal_number != signal.SIGINT:
            pending_exceptions.append(SystemExit(SIGNAL_EXIT_STATUS_OFFSET + signal_number))
        elif now - first_signal_time > DUPLICATE_SIGNAL_WINDOW_SECONDS:
            raise KeyboardInterrupt
        else:
            pending_exceptions.append(KeyboardInterrupt())
        first_signal_time = min(first_signal_time, now)

    with handle_termination_signals(record_signal):
        yield pending_exceptions


@contextmanager
def handle_termination_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Install a handler for SIGINT and SIGTERM, and restore the previous handlers on exit.

    Args:
        handler: Receives the signal number and the frame. Python allows only the main thread to install a handler,
            so in any other thread it is ignored.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handlers = {number: signal.signal(number, handler) for number in TERMINATION_SIGNALS}
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)
