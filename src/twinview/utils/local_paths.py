"""Arguments that must be paths of the local file system."""

import os
import re
from pathlib import Path

from twinview.errors import TwinviewError, format_parameter
from twinview.utils.typing import PathLike

# `Path` reduces the two slashes after a scheme to one. A Windows drive letter is too short to match.
URL_SCHEME_PATTERN = re.compile(r"(?:\w+::)*([a-zA-Z]\w+):[/\\]")


def parse_local_path(name: str, path: PathLike) -> Path:
    """Convert an argument to a path. A URL would otherwise become a local directory, named with its credentials.

    Args:
        name: The parameter's name, for the error message.
        path: The value that the caller passed.

    Returns:
        The path, with a leading `~` expanded.

    Raises:
        TwinviewError: If `path` is a URL.
    """
    if match := URL_SCHEME_PATTERN.match(os.fspath(path)):
        raise TwinviewError(
            f"{format_parameter(name)} must be a local path, but starts with {match[1]}://. Only data is read from "
            "URLs, so use a local path and copy the files yourself."
        )
    return Path(path).expanduser()
