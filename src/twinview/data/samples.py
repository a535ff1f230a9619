"""The reader interface: how any sample gets its content hash and its pixels.

A sample is a file, a fragment of a file, or an object in memory. To add a kind of fragment, write its reader and list
it in `FRAGMENT_READERS`.
"""

import io
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, groupby
from typing import Any

import numpy as np
import xxhash

from twinview.data.box_cropping import read_boxes
from twinview.data.boxes import BOX_FRAGMENT_PATTERN
from twinview.data.codecs.array_utils import DecodedImage, wrap_pixels
from twinview.data.codecs.registry import convert_in_memory_image, decode_image, get_suffix
from twinview.data.parquet_images import ROW_FRAGMENT_PATTERN, read_parquet_rows
from twinview.data.storage.archive_member import ArchiveMember
from twinview.data.storage.files import MAX_READ_BYTES, StorageError, StoredFile, compute_text_hash
from twinview.data.storage.resolver import download_files, is_existing_file, read_files, resolve_files
from twinview.data.storage.urls import is_registered_host, is_url, register_url
from twinview.data.video_frames import FRAME_FRAGMENT_PATTERN, read_frames
from twinview.utils.typing import Array

# Takes a file and fragments of it. For each, it yields an encoded image, pixels (H, W, C) at full size, or the
# exception that makes it unreadable.
type FragmentReader = Callable[[StoredFile, Sequence[str]], Iterator[bytes | Array | Exception]]
# A content hash with its image, which is None if the hash is known; or why the sample is unreadable.
type ReadResult = tuple[int, DecodedImage | None] | Exception

# The reader for each syntax of the text after "#". Other text is part of a file's name.
FRAGMENT_READERS: dict[re.Pattern[str], FragmentReader] = {
    ROW_FRAGMENT_PATTERN: read_parquet_rows,
    BOX_FRAGMENT_PATTERN: read_boxes,
    FRAME_FRAGMENT_PATTERN: read_frames,
}


@dataclass(frozen=True)
class FileFragment:
    """A sample that is a part of a file.

    Attributes:
        file: The file.
        fragment: The text after "#" in the sample's identifier.
    """

    file: StoredFile
    fragment: str

    def compute_signature(self) -> int:
        """Hash the file's signature and the fragment. Return 0 if the file is inaccessible."""
        file_signature = self.file.compute_signature()
        return compute_text_hash(f"{file_signature}#{self.fragment}") if file_signature else 0


@dataclass(frozen=True)
class SequenceItem:
    """A sample in memory. It is fetched when it is read, since a map-style dataset may decode it then.

    Attributes:
        sequence: Holds PIL images, arrays, tensors, the bytes of image files, or identifiers.
        index: The sample's index in it.
    """

    sequence: Sequence[Any]
    index: int

    def compute_signature(self) -> int:
        """Return 0, since only the content identifies an object in memory."""
        return 0


type Sample = StoredFile | FileFragment | SequenceItem


def split_fragment(identifier: str) -> tuple[str, str]:
    """Split a sample's identifier, such as `clip.mp4#t=1.5`.

    Args:
        identifier: A path or URL, with or without a fragment.

    Returns:
        The location of the file, and the fragment or "".
    """
    if "#" in identifier:
        location, _, fragment = identifier.rpartition("#")
        if _find_fragment_reader(fragment):
            return location, fragment
    return identifier, ""


def resolve_samples(identifiers: Sequence[str]) -> list[StoredFile | FileFragment]:
    """Get the handles of samples, which any process can read.

    Args:
        identifiers: Paths, or URLs without credentials, with or without fragments.

    Returns:
        The sample for each identifier.

    Raises:
        StorageError: If the network or the cache fails.
    """
    if not any("#" in identifier for identifier in identifiers):
        return list(resolve_files(identifiers))
    parts = list(map(split_fragment, identifiers))
    files = resolve_files([location for location, _ in parts])
    return [
        FileFragment(file, fragment) if fragment else file for file, (_, fragment) in zip(files, parts, strict=True)
    ]


def select_existing_identifiers(identifiers: Iterable[str]) -> list[str]:
    """Select the samples of an earlier run whose file still exists.

    Args:
        identifiers: Absolute identifiers. A URL is contacted only if the user has given one of the same host.

    Returns:
        The subset, in order.

    Raises:
        StorageError: If the network or the cache fails.
    """
    candidates = [identifier for identifier in identifiers if not is_url(identifier) or is_registered_host(identifier)]
    files = resolve_files([split_fragment(identifier)[0] for identifier in candidates])
    return list(compress(candidates, map(is_existing_file, files)))


def download_samples(samples: Iterable[Sample]) -> None:
    """Download the remote data of samples that are about to be read, concurrently.

    Args:
        samples: Samples of any kind.

    Raises:
        StorageError: If the network or the cache fails.
    """
    sources = (sample.file if isinstance(sample, FileFragment) else sample for sample in samples)
    download_files(source for source in sources if not isinstance(source, SequenceItem))


def read_samples(
    samples: Iterable[Sample], min_size: int | None, known_hashes: Container[int] = ()
) -> Iterator[ReadResult]:
    """Hash and decode samples. Consecutive samples of one archive or file share one pass over it.

    The hash covers the bytes of an encoded image, wherever it is stored, or else the pixels.

    Args:
        samples: The samples to read.
        min_size: If set, a large image may be decoded at a reduced size, with both edges at least this long.
        known_hashes: The hashes of the images that the caller does not need decoded.

    Yields:
        The result for each sample, in order.

    Raises:
        StorageError: If the network or the cache fails.
    """
    for _, group in groupby(samples, _get_group_key):
        group_samples = list(group)
        remaining_count = len(group_samples)
        try:
            for content in _read_contents(group_samples):
                remaining_count -= 1
                yield _try_hash_and_decode(content, min_size, known_hashes)
        except StorageError:
            raise
        except Exception as error:  # The file that the samples share is unreadable.
            yield from [error] * remaining_count


def decode_sample(source: Any, min_size: int | None = None) -> DecodedImage:
    """Decode one image without a dataset.

    Args:
        source: An identifier, the bytes of an image file, a PIL image, an array or a tensor.
        min_size: If set, a large image may be decoded at a reduced size, with both edges at least this long.

    Returns:
        The image.

    Raises:
        Exception: If the image is unreadable. Each decoding library has its own exception types.
    """
    result = _hash_and_decode_item(source, min_size, ())
    if isinstance(result, Exception):
        raise result
    _, image = result
    assert image is not None
    return image


def _find_fragment_reader(fragment: str) -> FragmentReader | None:
    return next((reader for pattern, reader in FRAGMENT_READERS.items() if pattern.fullmatch(fragment)), None)


def _get_group_key(sample: Sample) -> tuple[str, FragmentReader | None] | None:
    if isinstance(sample, FileFragment):
        return sample.file.name, _find_fragment_reader(sample.fragment)
    if isinstance(sample, ArchiveMember) and not sample.is_streamed:
        return sample.archive.name, None
    return None


def _read_contents(samples: list[Any]) -> Iterator[Any]:
    """Read what the samples of one group share. The samples that share nothing are passed on."""
    first_sample = samples[0]
    if isinstance(first_sample, FileFragment):
        reader = _find_fragment_reader(first_sample.fragment)
        assert reader is not None
        yield from reader(first_sample.file, [sample.fragment for sample in samples])
    elif _get_group_key(first_sample):
        for member, content in zip(samples, read_files(samples), strict=True):
            yield content if isinstance(content, OSError) else (content, member.name)
    else:
        yield from samples


def _try_hash_and_decode(content: Any, min_size: int | None, known_hashes: Container[int]) -> ReadResult:
    try:
        result = _hash_and_decode(content, min_size, known_hashes)
    except Exception as error:  # The decoding libraries raise many types for corrupt files.
        result = error
    if isinstance(result, StorageError):
        raise result
    return result


def _hash_and_decode(content: Any, min_size: int | None, known_hashes: Container[int]) -> ReadResult:
    match content:
        case (bytes(data), str(name)):
            return _hash_and_decode_bytes(data, name, min_size, known_hashes)
        case StoredFile():
            return _hash_and_decode_file(content, min_size, known_hashes)
        case SequenceItem():
            return _hash_and_decode_item(content.sequence[content.index], min_size, known_hashes)
        case bytes():
            return _hash_and_decode_bytes(content, "", min_size, known_hashes)
        case Exception():
            return content
    image = wrap_pixels(content)
    # The seed separates uniform regions that have the same area and different shapes.
    seed = compute_text_hash(str(image.pixels.shape))
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(image.pixels).data, seed), image


def _hash_and_decode_item(item: Any, min_size: int | None, known_hashes: Container[int]) -> ReadResult:
    if isinstance(item, str | os.PathLike):
        (result,) = read_samples(resolve_samples([register_url(os.fspath(item))]), min_size, known_hashes)
        return result
    if isinstance(item, bytes | bytearray | memoryview):
        return _hash_and_decode_bytes(bytes(item), "", min_size, known_hashes)
    image = convert_in_memory_image(item)
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(image.pixels).data), image


def _hash_and_decode_bytes(data: bytes, name: str, min_size: int | None, known_hashes: Container[int]) -> ReadResult:
    content_hash = xxhash.xxh3_64_intdigest(data)
    if content_hash in known_hashes:
        return content_hash, None
    return content_hash, decode_image(io.BytesIO(data), get_suffix(name), min_size)


def _hash_and_decode_file(file: StoredFile, min_size: int | None, known_hashes: Container[int]) -> ReadResult:
    data = file.read_if_small()
    if data is not None:
        return _hash_and_decode_bytes(data, file.name, min_size, known_hashes)
    with file.open() as stream:
        # Decoding comes first, because it can reject an oversized image from the header without reading the rest.
        image = decode_image(stream, get_suffix(file.name), min_size)
        stream.seek(0)
        hasher = xxhash.xxh3_64()
        while block := stream.read(MAX_READ_BYTES):
            hasher.update(block)
        return hasher.intdigest(), image
