"""Files at URLs. Each is downloaded in blocks, on demand, into the file cache."""

import io
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, override
from urllib.parse import unquote

from twinview.data.storage.file_cache import FileCache
from twinview.data.storage.files import RangeStream, StorageError, StoredFile, UnreadableFile
from twinview.data.storage.requests import MISSING_FILE_REASON, send_request
from twinview.data.storage.urls import PUBLIC_PARAMETERS_VARIABLE, has_unknown_query, is_http_url, restore_credentials
from twinview.utils.prefetch import prefetch_map

# Most images are one request, and one member of an archive costs little more than itself.
BLOCK_BYTES = 4 * 2**20
# Object stores answer each request slowly, but many at once.
MAX_CONCURRENT_REQUESTS = 32
# A stream that is read in order requests this many blocks at once.
READAHEAD_BLOCK_COUNT = 8
# A file of unknown size is downloaded whole, into memory, so an endless response must be cut off.
MAX_UNSIZED_BYTES = 256 * 2**20
# The keys of fsspec's `info` that change with a file's content, in order of reliability. They vary by backend.
VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "sha", "LastModified", "Last-Modified", "last_modified")
TIMESTAMP_KEYS = ("mtime", "modify", "modificationTime", "updated", "created")
UNKNOWN_QUERY_REASON = (
    "the URL's query was not saved, because it may hold a credential; if it holds none, list its parameters in "
    f"{PUBLIC_PARAMETERS_VARIABLE} and rerun the command that saved the URL"
)

# What listings and requests have revealed since `clear_remote_metadata`.
_known_files: dict[str, StoredFile] = {}
_known_listings: dict[str, tuple[list[str], list[str]]] = {}


@dataclass(frozen=True)
class RemoteFile(StoredFile):
    """One version of a file at a URL.

    Attributes:
        size: Its size in bytes.
        version: Its ETag or timestamp.
        cache: Holds its blocks.
        credentials: The result of `restore_credentials`, which a worker process could not compute.
    """

    size: int
    version: str
    cache: FileCache
    credentials: tuple[str, str] = field(repr=False)

    @override
    def open(self) -> BinaryIO:
        return io.BufferedReader(_BlockStream(self))

    @override
    def get_version(self) -> str:
        return f"{self.size}-{self.version}"

    def list_blocks(self, offset: int, size: int) -> list[Block]:
        """List the blocks that overlap a byte range.

        Args:
            offset: The start of the range.
            size: Its length, which may extend past the end of the file.

        Returns:
            The blocks, in order.
        """
        end = min(offset + size, self.size)
        return [Block(self, index) for index in range(offset // BLOCK_BYTES, -(-end // BLOCK_BYTES))]

    def download_range(self, offset: int, size: int) -> bytes:
        """Request a byte range from the server, without looking in the cache.

        Args:
            offset: The start of the range.
            size: Its length, which may extend past the end of the file.

        Returns:
            The bytes.

        Raises:
            OSError: If the file no longer exists.
            StorageError: If the request fails.
        """
        end = min(offset + size, self.size)

        def request_range(filesystem: Any, path: str) -> bytes:
            content: bytes = filesystem.cat_file(path, start=offset, end=end)
            if len(content) not in (end - offset, self.size):
                raise ConnectionError(f"expected {end - offset:,} bytes, got {len(content):,}")
            return content

        content = send_request(self.name, self.credentials, request_range)
        if len(content) == end - offset:
            return content
        _store_blocks(self, content)  # The server ignores ranges, and has sent the whole file.
        return content[offset:end]


@dataclass(frozen=True)
class Block:
    """The unit in which a remote file is downloaded and cached.

    Attributes:
        file: The file.
        index: The block's index in it.
    """

    file: RemoteFile
    index: int

    @property
    def key(self) -> str:
        """The key in the cache."""
        return f"{self.file.name}\0{self.file.get_version()}\0{BLOCK_BYTES}\0{self.index}"

    @property
    def is_cached(self) -> bool:
        """Whether it can be opened without a request."""
        return self.key in self.file.cache

    def open(self) -> BinaryIO:
        """Open the block in the cache, after downloading it if it is absent."""
        offset = self.index * BLOCK_BYTES
        return self.file.cache.open(self.key, lambda file: file.write(self.file.download_range(offset, BLOCK_BYTES)))


class _BlockStream(RangeStream):
    def __init__(self, file: RemoteFile) -> None:
        super().__init__(file.size)
        self._file = file
        self._block: BinaryIO = io.BytesIO()
        self._block_index: int | None = None
        self._sequential_block_count = 0
        self._error: StorageError | None = None

    @override
    def _read_range(self, offset: int, size: int) -> bytes:
        if self._error:
            raise self._error
        block_index, block_offset = divmod(offset, BLOCK_BYTES)
        if block_index != self._block_index:
            try:
                self._open_block(block_index)
            except StorageError as error:
                self._error = error
                raise
        self._block.seek(block_offset)
        return self._block.read(size)

    def _open_block(self, block_index: int) -> None:
        is_sequential = block_index - 1 == self._block_index
        self._sequential_block_count = self._sequential_block_count + 1 if is_sequential else 0
        # The readahead grows with the blocks read in order, so that one read across a boundary downloads no others.
        block_count = min(self._sequential_block_count, READAHEAD_BLOCK_COUNT)
        block = Block(self._file, block_index)
        if block_count > 1 and not block.is_cached:
            download_blocks(self._file.list_blocks(block_index * BLOCK_BYTES, block_count * BLOCK_BYTES))
        previous_stream = self._block
        self._block = block.open()
        previous_stream.close()
        self._block_index = block_index

    def close(self) -> None:
        """Close the stream, and raise its network failure again, which a decoder may have reported as corruption."""
        was_open = not self.closed
        self._block.close()
        super().close()
        if was_open and self._error:
            raise self._error


def clear_remote_metadata() -> None:
    """Discard the known sizes and versions, so that a file that has changed on its server is noticed."""
    _known_files.clear()
    _known_listings.clear()


def resolve_urls(urls: Iterable[str]) -> dict[str, StoredFile]:
    """Get the size and version of files, with concurrent requests for those that are not known.

    Args:
        urls: URLs without credentials.

    Returns:
        The file at each URL. It is an `UnreadableFile` if it does not exist or is a directory.

    Raises:
        StorageError: If a request fails.
    """
    files = {url: _known_files.get(url) for url in urls}
    requested_files = {}
    if unknown_urls := [url for url, file in files.items() if file is None]:
        cache = FileCache.from_environment()
        requested_files = {
            file.name: file for file in map_requests(lambda url: _request_file(url, cache), unknown_urls)
        }
        _known_files.update(requested_files)
    return {url: file or requested_files[url] for url, file in files.items()}


def scan_remote_directory(url: str) -> tuple[list[str], list[str]]:
    """List one directory. fsspec's recursive `find` is not used, because it omits a directory whose listing fails.

    Args:
        url: A URL without credentials.

    Returns:
        The names of the files and of the subdirectories. Both are empty if there is no such directory.

    Raises:
        StorageError: If a request fails.
    """
    if listing := _known_listings.get(url):
        return listing
    is_http = is_http_url(url)

    def request_listing(filesystem: Any, path: str) -> list[Mapping[str, Any]]:
        return list(filesystem.ls(f"{path}/" if is_http else path, detail=True))

    try:
        entries = send_request(url, restore_credentials(url), request_listing)
    except FileNotFoundError:
        return [], []
    cache = FileCache.from_environment()
    filenames = []
    directory_names = []
    for entry in entries:
        path = entry["name"].rstrip("/")
        name = path.rpartition("/")[2]
        is_directory_marker = not is_http and url.endswith(f"/{path.lstrip('/')}")
        is_sort_link = is_http and "?" in name
        if is_directory_marker or is_sort_link or name in ("", ".", ".."):
            continue
        name = unquote(name) if is_http else name
        if entry["type"] == "directory":
            directory_names.append(name)
            continue
        filenames.append(name)
        if entry.get("size") is not None:
            _known_files[f"{url}/{name}"] = _create_file(f"{url}/{name}", entry, cache)
    _known_listings[url] = (filenames, directory_names)
    return filenames, directory_names


def download_blocks(blocks: Iterable[Block]) -> None:
    """Download the blocks that the cache lacks, concurrently.

    Args:
        blocks: Results of `RemoteFile.list_blocks`. They may repeat.

    Raises:
        StorageError: If a request fails.
    """

    def download_block(block: Block) -> None:
        with suppress(FileNotFoundError):  # A deleted file is reported when it is read.
            block.open().close()

    map_requests(download_block, [block for block in dict.fromkeys(blocks) if not block.is_cached])


def map_requests[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map a function that waits for the network over items, concurrently. The first error cancels the rest.

    Args:
        function: Called once for each item.
        items: The inputs.

    Returns:
        The results, in order.
    """
    if len(items) <= 1:
        return list(map(function, items))
    return list(prefetch_map(function, items, MAX_CONCURRENT_REQUESTS, depth=4 * MAX_CONCURRENT_REQUESTS))


def _request_file(url: str, cache: FileCache) -> StoredFile:
    if url.rpartition("/")[0] in _known_listings and not is_http_url(url):  # A web page need not link to every file.
        return UnreadableFile(url, MISSING_FILE_REASON)
    if has_unknown_query(url):
        return UnreadableFile(url, UNKNOWN_QUERY_REASON)
    credentials = restore_credentials(url)
    try:
        info = send_request(url, credentials, lambda filesystem, path: filesystem.info(path))
        if info["type"] == "directory" or info.get("mimetype") == "text/html":
            return UnreadableFile(url, "Is a directory or a web page")
        if info.get("size") is not None:
            return _create_file(url, info, cache)
        content = send_request(url, credentials, _read_bounded)
    except FileNotFoundError:
        return UnreadableFile(url, MISSING_FILE_REASON)
    if len(content) > MAX_UNSIZED_BYTES:
        return UnreadableFile(url, f"the server states no size, and sends more than {MAX_UNSIZED_BYTES >> 20} MiB")
    file = _create_file(url, {**info, "size": len(content)}, cache)
    _store_blocks(file, content)
    return file


def _read_bounded(filesystem: Any, path: str) -> bytes:
    """Read a file of unknown size, and stop soon after `MAX_UNSIZED_BYTES`."""
    content = io.BytesIO()
    with filesystem.open(path) as stream:
        while content.tell() <= MAX_UNSIZED_BYTES and content.write(stream.read(BLOCK_BYTES)):
            pass
    return content.getvalue()


def _store_blocks(file: RemoteFile, content: bytes) -> None:
    for block in file.list_blocks(0, file.size):
        file.cache.store(block.key, content[block.index * BLOCK_BYTES : (block.index + 1) * BLOCK_BYTES])


def _create_file(url: str, info: Mapping[str, Any], cache: FileCache) -> RemoteFile:
    # A file without a version gets a unique one, so that no later command mistakes cached data for its content.
    version = next((info[key] for key in (*VERSION_KEYS, *TIMESTAMP_KEYS) if info.get(key)), None) or uuid.uuid4()
    return RemoteFile(url, int(info["size"]), str(version), cache, restore_credentials(url))
