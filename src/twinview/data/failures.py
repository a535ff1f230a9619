"""Messages about the files and annotations that were skipped."""

from collections import Counter
from collections.abc import Mapping
from itertools import islice

from twinview.utils.logging import logger
from twinview.utils.text import format_count

# A warning names this many failures. The command's result lists all.
MAX_LOGGED_FAILURES = 10


def warn_about_failures(failures: Mapping[str, str], noun: str = "unusable file") -> None:
    """Log the first failures, if there are any.

    Args:
        failures: The reason for skipping each item, by its path.
        noun: What an item is, in the singular.
    """
    if not failures:
        return
    lines = [f"Skipped {format_count(len(failures), noun)}:"]
    lines += [f"  {path}: {reason}" for path, reason in islice(failures.items(), MAX_LOGGED_FAILURES)]
    if len(failures) > MAX_LOGGED_FAILURES:
        lines.append(f"  and {len(failures) - MAX_LOGGED_FAILURES:,} more, listed under 'skipped' in the JSON result")
    logger.warning("\n".join(lines))


def describe_most_common_failure(failures: Mapping[str, str]) -> str:
    """Summarize failures in one line.

    Args:
        failures: The reason for skipping each item, by its path. It must not be empty.

    Returns:
        One path to which the most common reason applies, and that reason.
    """
    most_common_reason = Counter(failures.values()).most_common(1)[0][0]
    example_path = next(path for path, reason in failures.items() if reason == most_common_reason)
    return f"{example_path}: {most_common_reason}"
