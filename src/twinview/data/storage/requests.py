"""Requests to an fsspec file system, with bounded retries and with errors that contain no credentials."""

import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from twinview.data.storage.files import StorageError, describe_error
from twinview.data.storage.urls import HTTP_SCHEMES, is_http_url, remove_credentials
from twinview.errors import require_extra

MISSING_FILE_REASON = "No such file or directory"
# The pause before each retry. A backend such as s3fs also retries within each attempt.
RETRY_DELAYS_SECONDS = (0.2, 1.0, 3.0)
# An HTTP request fails if connecting, or waiting for the next bytes, takes longer than this.
HTTP_TIMEOUT_SECONDS = 30
MISSING_STATUSES = (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
DENIED_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
EXTRAS_BY_SCHEME = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http"}


def send_request[T](url: str, credentials: tuple[str, str], request: Callable[[Any, str], T]) -> T:
    """Call a method of the file system that serves a URL, and retry it after a transient failure.

    Args:
        url: The URL without credentials.
        credentials: The result of `restore_credentials` for it.
        request: Takes the fsspec file system and the path to give it.

    Returns:
        The result of `request`.

    Raises:
        OSError: If the server answers that the file does not exist.
        StorageError: If access is denied, or every attempt fails.
    """
    origin, path = credentials
    filesystem = _get_filesystem(url, origin)
    # Other file systems take their credentials when they are created.
    request_path = origin + path if is_http_url(url) else url
    for delay in (*RETRY_DELAYS_SECONDS, None):
        try:
            return request(filesystem, request_path)
        except Exception as error:  # Each backend has its own exception types.
            cause = _find_cause(error)
        status = getattr(cause, "status", None)
        # The errors are raised outside the handler, because a chained exception may show credentials.
        if isinstance(cause, FileNotFoundError | NotADirectoryError) or status in MISSING_STATUSES:
            raise FileNotFoundError(None, MISSING_FILE_REASON)
        reason = remove_credentials(describe_error(cause), origin).rstrip(".")
        if isinstance(cause, PermissionError) or status in DENIED_STATUSES or "Credential" in type(cause).__name__:
            raise StorageError(
                f"Access to {url} was denied: {reason}. Check the credentials. twinview does not save those in a URL, "
                "so to read its outputs back, set them in the environment or in fsspec's configuration."
            )
        if delay is not None:
            time.sleep(delay)
    raise StorageError(
        f"Cannot read {url} in {len(RETRY_DELAYS_SECONDS) + 1} attempts: {reason}. "
        "Check the connection and rerun the command, which reuses the finished downloads."
    )


def _find_cause(error: Exception) -> Exception:
    """Unwrap the FileNotFoundError that fsspec raises for every failure of an HTTP request, even a timeout."""
    is_http_error = isinstance(error, FileNotFoundError) and str(error).startswith(HTTP_SCHEMES)
    return error.__cause__ if is_http_error and isinstance(error.__cause__, Exception) else error


def _get_filesystem(url: str, origin: str) -> Any:
    """Get the file system of a host. fsspec caches it, and adds the options of its own configuration."""
    import fsspec

    scheme = url.partition(":")[0]
    try:
        if extra := EXTRAS_BY_SCHEME.get(scheme):
            with require_extra(extra, f"The scheme {scheme}://"):
                fsspec.get_filesystem_class(scheme)
        if scheme in HTTP_SCHEMES:
            import aiohttp

            timeout = aiohttp.ClientTimeout(sock_connect=HTTP_TIMEOUT_SECONDS, sock_read=HTTP_TIMEOUT_SECONDS)
            client_options = {"timeout": timeout, **fsspec.config.conf.get("http", {}).get("client_kwargs", {})}
            return fsspec.filesystem(scheme, client_kwargs=client_options, simple_links=False)
        # Only the origin is parsed, since fsspec would take `::` in a file name for a chain of file systems.
        return fsspec.url_to_fs(origin, use_listings_cache=False)[0]
    except Exception as error:  # The scheme is unknown, its package is not installed, or connecting has failed.
        reason = remove_credentials(describe_error(error), origin)
    raise StorageError(f"Cannot open {url}: {reason}")
