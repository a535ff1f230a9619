"""Progress reporting. The library reports to a display that the application sets, and is silent by default."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol


class ProgressCallback(Protocol):
    """Receives the completed fraction of a task, in [0, 1], and an optional status line."""

    def __call__(self, completed_fraction: float, status: str = "", /) -> None: ...


# Takes a task's title, and shows its progress for as long as the returned context is open.
ProgressDisplay = Callable[[str], AbstractContextManager[ProgressCallback]]


@contextmanager
def _create_silent_display(title: str) -> Iterator[ProgressCallback]:
    yield lambda completed_fraction, status="": None


_display: ProgressDisplay = _create_silent_display


def set_progress_display(display: ProgressDisplay) -> None:
    """Set the display for all later tasks in this process.

    Args:
        display: A function from a task's title to a context manager that yields its callback.
    """
    global _display
    _display = display


def track_progress(title: str) -> AbstractContextManager[ProgressCallback]:
    """Start reporting the progress of a task.

    Args:
        title: What the task does, such as "Decoding".

    Returns:
        A context manager that yields the function to call as the task advances.
    """
    return _display(title)
