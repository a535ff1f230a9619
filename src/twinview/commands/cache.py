"""The `cache` command."""

from typing import TypedDict

from twinview.commands.result import create_result
from twinview.utils.disk_cache import CacheEntry, clear_cache_entries, get_cache_directory, list_cache_entries


class CacheResult(TypedDict):
    """The result of `cache`.

    Attributes:
        folder: The cache directory.
        cleared: Whether the entries were deleted.
        entries: The entries that were listed or deleted.
    """

    folder: str
    cleared: bool
    entries: list[CacheEntry]


def cache(clear: bool = False) -> CacheResult:
    """List or clear the decoded images and features that are cached on disk.

    Args:
        clear: Delete them. Downloaded benchmarks and entries that are being written remain.

    Returns:
        A dict with the cache directory as `folder`, and the type, source and size of its `entries`.
    """
    entries = clear_cache_entries() if clear else list_cache_entries()
    return create_result("cache", CacheResult(folder=str(get_cache_directory()), cleared=clear, entries=entries))
