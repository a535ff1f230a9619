"""Datasets of preprocessed pixels. Files are decoded once, and cached on disk by their content hash."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from twinview.data.failures import describe_most_common_failure, warn_about_failures
from twinview.data.image_dataset import ImageDataset
from twinview.data.parallel_decoder import IMAGE_METADATA_DTYPE, ParallelDecoder
from twinview.data.preprocessing import Preprocessing
from twinview.errors import TwinviewError
from twinview.utils.array_store import ArrayStore, ConcatenatedArrayView
from twinview.utils.cpu import get_available_memory_bytes, get_core_count
from twinview.utils.disk_cache import open_cache_entry, try_free_space
from twinview.utils.logging import logger
from twinview.utils.typing import Array, HashArray, IntArray

# An entry of the hash index: `key` is a file's signature, and `hash` is the hash of its content.
HASH_INDEX_DTYPE = np.dtype([("key", "u8"), ("hash", "u8")])
HASH_INDEX_DIRECTORY_NAME = "hash_index"
# Above this fraction of unreadable images, the input as a whole is probably wrong, so it is rejected.
MAX_UNREADABLE_FRACTION = 0.5
# Uncached pixels stay in memory if they need less than this fraction of what is available. The model needs the rest.
MAX_MEMORY_FRACTION = 0.5


@dataclass(frozen=True)
class DecodedDataset:
    """The N readable images of a dataset, preprocessed to one shape.

    Indexing with an array of B indices returns pixels of shape (B, H, W, C).

    Attributes:
        images: The readable images.
        preprocessing: The conversion that produced the pixels.
        metadata: Records of `IMAGE_METADATA_DTYPE`, of shape (N,).
        skipped: Maps the path of each excluded or unreadable file to the reason.
        source_indices: The index (N,) of each image in the dataset that was passed to the decoder.
    """

    images: ImageDataset
    preprocessing: Preprocessing
    metadata: Array
    skipped: dict[str, str]
    source_indices: IntArray
    _stored_pixels: ConcatenatedArrayView | None  # None if images are decoded on demand.

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, indices: IntArray) -> Array:
        if self._stored_pixels is not None:
            return self._stored_pixels[indices]
        decoder = ParallelDecoder(self.images, self.preprocessing, get_core_count(), is_random_access=True)
        chunks = [pixels for _, pixels in decoder.decode_chunks(indices)]
        if decoder.failures:
            index, reason = next(iter(decoder.failures.items()))
            raise TwinviewError(
                f"{self.images.paths[index]} is no longer readable: {reason}. Restore the file and rerun the command."
            )
        return np.concatenate(chunks)

    @property
    def hashes(self) -> HashArray:
        """The content hash (N,) of each image."""
        return np.ascontiguousarray(self.metadata["key"])

    @property
    def areas(self) -> IntArray:
        """The pixel count (N,) of each image at full resolution."""
        return np.asarray(self.metadata["width"].astype(np.int64) * self.metadata["height"])

    @property
    def nbytes(self) -> int:
        """The total size of the preprocessed pixels."""
        return len(self) * self.preprocessing.nbytes

    def get_aspect_ratios(self, indices: IntArray) -> Array:
        """Return the aspect ratios of source images, which preprocessing does not preserve.

        Args:
            indices: The images, of shape (B,).

        Returns:
            Each image's width divided by its height, of shape (B,).
        """
        return np.asarray(self.metadata["width"][indices] / self.metadata["height"][indices])

    def select_subset(self, indices: IntArray) -> DecodedDataset:
        """Select images without copying their pixels.

        Args:
            indices: The images to keep, in their new order.

        Returns:
            The subset. Its `source_indices` still refer to the dataset that was decoded.
        """
        return replace(
            self,
            images=self.images.select_subset(indices),
            metadata=self.metadata[indices],
            source_indices=self.source_indices[indices],
            _stored_pixels=None if self._stored_pixels is None else self._stored_pixels.select_subset(indices),
        )

    def compute_fingerprint(self, annotations: Sequence[str | None] = ()) -> str:
        """Hash the content and the order of the images, but not their paths.

        Args:
            annotations: Further values that the fingerprint should depend on, such as labels or groups.

        Returns:
            16 hexadecimal digits.
        """
        return xxhash.xxh3_64_hexdigest(self.hashes.tobytes() + ascii(list(annotations)).encode())


def load_decoded_dataset(
    dataset: ImageDataset, preprocessing: Preprocessing, use_cache: bool = True, ignore_errors: bool = False
) -> DecodedDataset:
    """Decode and preprocess a dataset, skipping its unreadable images.

    Args:
        dataset: The dataset.
        preprocessing: The conversion of each image to a fixed-size array.
        use_cache: Whether to read and write the pixel cache on disk. In-memory images are never cached.
        ignore_errors: Whether to skip unreadable images without a warning, however many there are.

    Returns:
        The readable images.

    Raises:
        TwinviewError: If most images are unreadable and `ignore_errors` is false, or the cache is not writable.
    """
    decoder = ParallelDecoder(dataset, preprocessing, get_core_count())
    if use_cache and not dataset.is_in_memory:
        metadata, stored_pixels = _decode_into_cache(decoder)
    else:
        metadata, stored_pixels = _decode_into_memory(decoder)
    return build_decoded_dataset(decoder, metadata, stored_pixels, ignore_errors)


def can_store_pixels(dataset: ImageDataset, preprocessing: Preprocessing) -> bool:
    """Check whether `load_decoded_dataset` would keep the pixels, instead of decoding them for each use.

    Args:
        dataset: The dataset.
        preprocessing: The conversion of each image to a fixed-size array.

    Returns:
        Whether all pixels fit in memory, or those that the cache lacks fit on its disk.
    """
    if _fits_in_memory(len(dataset), preprocessing):
        return True
    if dataset.is_in_memory:
        return False
    decoder = ParallelDecoder(dataset, preprocessing, worker_count=1)
    with open_hash_index(decoder) as directory:
        store = ArrayStore(directory, preprocessing.shape, preprocessing.dtype, IMAGE_METADATA_DTYPE)
        uncached_count = np.count_nonzero(store.find_indices(decoder.metadata["key"]) < 0)
        return try_free_space(directory, int(uncached_count) * preprocessing.nbytes)


def build_decoded_dataset(
    decoder: ParallelDecoder,
    metadata: Array,
    stored_pixels: ConcatenatedArrayView | None = None,
    ignore_errors: bool = False,
) -> DecodedDataset:
    """Build the dataset of the images that a decoder could read, and warn about the others.

    Args:
        decoder: A decoder that has processed its N images.
        metadata: Records of `IMAGE_METADATA_DTYPE`, of shape (N,).
        stored_pixels: The pixels (N, H, W, C). If None, the dataset decodes images on demand.
        ignore_errors: Whether to skip unreadable images without a warning, however many there are.

    Returns:
        The readable images.

    Raises:
        TwinviewError: If most images are unreadable and `ignore_errors` is false.
    """
    dataset = decoder.images
    failures = {dataset.paths[index]: reason for index, reason in sorted(decoder.failures.items())}
    if not ignore_errors:
        report_failures(dataset.name, failures, len(decoder.failures), len(dataset))
    all_indices = np.arange(len(dataset))
    skipped = {**dataset.excluded_files, **failures}
    decoded = DecodedDataset(dataset, decoder.preprocessing, metadata, skipped, all_indices, stored_pixels)
    if not failures:
        return decoded
    return decoded.select_subset(np.setdiff1d(all_indices, list(decoder.failures)))


def report_failures(dataset_name: str, failures: Mapping[str, str], failure_count: int, image_count: int) -> None:
    """Warn about unreadable images, or reject a dataset that consists mostly of them.

    Args:
        dataset_name: The name of the dataset in the message.
        failures: Maps the path of each unreadable image to the reason.
        failure_count: The number of unreadable images. A path that is listed twice counts twice.
        image_count: The number of images that were read, successfully or not.

    Raises:
        TwinviewError: If more than `MAX_UNREADABLE_FRACTION` of the images are unreadable.
    """
    if failure_count > MAX_UNREADABLE_FRACTION * image_count:
        raise create_unreadable_dataset_error(dataset_name, failures, image_count)
    warn_about_failures(failures)


def create_unreadable_dataset_error(
    dataset_name: str, failures: Mapping[str, str], attempted_count: int
) -> TwinviewError:
    """Create the error for a dataset in which most images are unreadable.

    Args:
        dataset_name: The name of the dataset in the message.
        failures: Maps the path of each unreadable image to the reason. It must not be empty.
        attempted_count: The number of images that were read, successfully or not.

    Returns:
        An error that gives the most common reason, and one file that it applies to.
    """
    return TwinviewError(
        f"Cannot use {len(failures):,} of the {attempted_count:,} images read from {dataset_name}. "
        f"{describe_most_common_failure(failures)}"
    )


@contextmanager
def open_hash_index(decoder: ParallelDecoder) -> Iterator[Path]:
    """Fill in the content hashes of unchanged files without reading them, and on exit store the new hashes.

    Args:
        decoder: A decoder of image files. The hashes are written to `decoder.metadata["key"]`.

    Yields:
        The directory of the cache entry for the decoder's preprocessing, which is locked meanwhile.

    Raises:
        TwinviewError: If the cache is not writable.
    """
    dataset = decoder.images
    hashes = decoder.metadata["key"]
    signatures = dataset.compute_signatures()
    with open_cache_entry("images", str(dataset.root or dataset.name), decoder.preprocessing) as directory:
        index_directory = directory / HASH_INDEX_DIRECTORY_NAME
        index_directory.mkdir(exist_ok=True)
        hash_index = ArrayStore(index_directory, (0,), "u1", HASH_INDEX_DTYPE)  # It has metadata, but no array data.
        entry_indices = hash_index.find_indices(signatures)
        is_indexed = entry_indices >= 0
        hashes[is_indexed] = hash_index.metadata["hash"][entry_indices[is_indexed]]
        yield directory
        is_new = ~is_indexed & (hashes != 0) & (signatures != 0)
        if is_new.any():
            new_entries = np.rec.fromarrays([signatures[is_new], hashes[is_new]], HASH_INDEX_DTYPE)
            hash_index.append([(new_entries, np.empty(0))])


def _fits_in_memory(image_count: int, preprocessing: Preprocessing) -> bool:
    return image_count * preprocessing.nbytes < MAX_MEMORY_FRACTION * get_available_memory_bytes()


def _decode_into_memory(decoder: ParallelDecoder) -> tuple[Array, ConcatenatedArrayView | None]:
    """Decode all images, and return their metadata and pixels. The pixels are None if they do not fit in memory."""
    image_count = len(decoder.images)
    preprocessing = decoder.preprocessing
    pixels = None
    if _fits_in_memory(image_count, preprocessing):
        pixels = np.zeros((image_count, *preprocessing.shape), preprocessing.dtype)
    for indices, chunk_pixels in decoder.decode_with_progress(np.arange(image_count)):
        if pixels is not None:
            pixels[indices] = chunk_pixels
    return decoder.metadata, None if pixels is None else ConcatenatedArrayView.from_array(pixels)


def _decode_into_cache(decoder: ParallelDecoder) -> tuple[Array, ConcatenatedArrayView | None]:
    """Decode the images that the cache lacks, and return the metadata and the memory-mapped pixels of all images.

    A file's signature maps to its content hash, and that to its pixels. Unreadable files are retried every time.
    """
    preprocessing = decoder.preprocessing
    hashes = decoder.metadata["key"]
    with open_hash_index(decoder) as directory:
        store = ArrayStore(directory, preprocessing.shape, preprocessing.dtype, IMAGE_METADATA_DTYPE)
        uncached_indices = np.flatnonzero(store.find_indices(hashes) < 0)
        if len(uncached_indices):
            required_bytes = len(uncached_indices) * preprocessing.nbytes
            if not try_free_space(directory, required_bytes):
                logger.warning(
                    f"The cache directory {directory.parent} has no space for {required_bytes / 1e9:.1f} GB of decoded "
                    "images. Decoding them on the fly."
                )
                return _decode_into_memory(decoder)
            chunks = decoder.decode_with_progress(uncached_indices, store.metadata["key"])
            store.append((decoder.metadata[indices], pixels) for indices, pixels in chunks)
    store_indices = store.find_indices(hashes)
    is_stored = store_indices >= 0
    metadata = np.zeros(len(hashes), IMAGE_METADATA_DTYPE)
    metadata[is_stored] = store.metadata[store_indices[is_stored]]
    return metadata, store.get_rows(store_indices)
