"""Plain-text tables and their cells."""

from collections.abc import Iterator, Sequence

# A per-class table lists only the classes of lowest score, so that it fits one screen.
MAX_LISTED_CLASS_COUNT = 30


def format_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Format a table with its first column aligned left and the others aligned right.

    Args:
        rows: The cells, with the header as the first row.

    Yields:
        One line per row.
    """
    label_width, *value_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for label, *values in rows:
        yield "  ".join([label.ljust(label_width), *map(str.rjust, values, value_widths, strict=True)])


def format_class_table(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    """Format a table with a row for each class or tag, and truncate it to `MAX_LISTED_CLASS_COUNT` rows.

    Args:
        header: The column titles.
        rows: The cells, with the lowest score first.

    Yields:
        One line per row, then a notice if rows were omitted.
    """
    yield from format_table([header, *rows[:MAX_LISTED_CLASS_COUNT]])
    if len(rows) > MAX_LISTED_CLASS_COUNT:
        yield f"These are the {MAX_LISTED_CLASS_COUNT} lowest of {len(rows):,} classes. --json lists all."


def format_percentage(value: float | None, interval: Sequence[float] | None, decimals: int = 1) -> str:
    """Format a percentage with its confidence interval.

    Args:
        value: The percentage.
        interval: Its lower and upper bounds.
        decimals: Number of decimal places.

    Returns:
        Text such as "81.0% (74.2 to 86.3)", or "-" if either argument is None.
    """
    if value is None or interval is None:
        return "-"
    return f"{value:.{decimals}f}% ({interval[0]:.{decimals}f} to {interval[1]:.{decimals}f})"
