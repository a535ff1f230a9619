"""Log messages and progress bars on stderr."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import override

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from twinview.utils.logging import logger
from twinview.utils.progress import ProgressCallback, set_progress_display
from twinview.utils.text import escape_control_characters

# The shortest time between redraws of a progress bar. Redrawing at every step would slow fast loops down.
REDRAW_INTERVAL_SECONDS = 0.25
# The shortest time between progress lines when stderr is a file, where each one adds a line.
LOG_INTERVAL_SECONDS = 10.0
# In characters. With the title and the remaining time, the line fits an 80-column terminal.
PROGRESS_BAR_WIDTH = 40

_console = Console(stderr=True, highlight=False)


def show_progress() -> None:
    """Print log messages and progress bars from Python calls to stderr, as the command line does."""
    logger.handlers.clear()
    logger.addHandler(_ConsoleHandler())
    logger.propagate = False
    logger.setLevel(logging.INFO)
    set_progress_display(_display_progress)


class _ConsoleHandler(logging.Handler):
    """Prints through the console that draws the progress bars, so that messages appear above them."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else ""
        _console.print(Text(escape_control_characters(record.getMessage()), style), soft_wrap=True)


class _ProgressRenderer:
    """Draws a bar in a terminal or notebook, and logs an occasional line elsewhere."""

    def __init__(self, title: str, live_display: Live) -> None:
        self._title = title
        self._live_display = live_display
        self._is_interactive = _console.is_terminal or _console.is_jupyter
        self._interval_seconds = REDRAW_INTERVAL_SECONDS if self._is_interactive else LOG_INTERVAL_SECONDS
        self._start_time = time.monotonic()
        self._last_render_time = self._start_time
        self._initial_fraction: float | None = None  # Above 0 for a resumed run.

    def __call__(self, completed_fraction: float, status: str = "", /) -> None:
        if self._initial_fraction is None:
            self._initial_fraction = completed_fraction
        current_time = time.monotonic()
        if current_time - self._last_render_time < self._interval_seconds:
            return
        self._last_render_time = current_time

        summary = f"{completed_fraction:.0%}"
        if completed_fraction > self._initial_fraction:
            seconds_per_task = (current_time - self._start_time) / (completed_fraction - self._initial_fraction)
            summary += f", {timedelta(seconds=round(seconds_per_task * (1 - completed_fraction)))} left"
        if self._is_interactive:
            line = Table.grid(padding=(0, 1))
            line.add_row(self._title, ProgressBar(1, completed_fraction, width=PROGRESS_BAR_WIDTH), summary)
            self._live_display.update(Group(line, Text(status)), refresh=True)
        else:
            logger.info(f"{self._title} {summary}. {status}".strip())


@contextmanager
def _display_progress(title: str) -> Iterator[ProgressCallback]:
    with Live(console=_console, transient=True, auto_refresh=False) as live_display:
        yield _ProgressRenderer(title, live_display)
