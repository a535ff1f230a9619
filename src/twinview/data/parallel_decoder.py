"""Decodes many images on all cores. Worker processes import this module, so it must not import torch."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched, pairwise

import joblib
import numpy as np
import psutil

from twinview.data.boxes import split_box_path
from twinview.data.codecs.array_utils import DecodedImage
from twinview.data.image_dataset import ImageDataset
from twinview.data.intensity_window import get_bit_depth
from twinview.data.preprocessing import Preprocessing
from twinview.data.samples import Sample, download_samples, read_samples
from twinview.data.storage.files import describe_error
from twinview.data.storage.sparse_members import fetch_sparse_members
from twinview.utils.prefetch import prefetch_map
from twinview.utils.progress import track_progress
from twinview.utils.typing import Array, HashArray, IntArray

# What decoding records about each image. `key` is the hash of its content, and the key of the pixel cache.
IMAGE_METADATA_DTYPE = np.dtype(
    [("key", "u8"), ("width", "u4"), ("height", "u4"), ("num_channels", "u2"), ("bit_depth", "S7")]
)
NO_HASHES = np.empty(0, np.uint64)
# Threads contend for the GIL, so on small images several are slower than one. Processes take time to start, which
# only a dataset of this size repays.
MIN_IMAGES_FOR_PROCESSES = 5000
# Worker processes stay available for the next call, and exit when they have been idle for this long.
IDLE_WORKER_TIMEOUT_SECONDS = 10
# A job decodes one chunk. Large chunks amortize the dispatch, and these limits bound the size of a job's result.
MAX_CHUNK_IMAGES = 256
MAX_CHUNK_BYTES = 4 << 20
# A small dataset is split into at least this many chunks per worker, so that the load is balanced.
MIN_CHUNKS_PER_WORKER = 4
# Chunks are dispatched this many per worker at a time, so that results do not accumulate in memory.
MAX_PENDING_CHUNKS_PER_WORKER = 8


class ParallelDecoder:
    """Decodes and preprocesses the images of a dataset, and records each image's metadata or error.

    Args:
        dataset: The dataset, of N images.
        preprocessing: The conversion of each image to a fixed-size array.
        worker_count: The maximum number of threads or processes.
        is_random_access: Whether the images are requested in random order, so that downloading more of a remote
            archive than each image would be wasted.

    Attributes:
        metadata: Records of `IMAGE_METADATA_DTYPE`, of shape (N,). A width of 0 marks an image that was not decoded.
        failures: Maps the index of each unreadable image to the reason.
    """

    def __init__(
        self, dataset: ImageDataset, preprocessing: Preprocessing, worker_count: int, is_random_access: bool = False
    ) -> None:
        self.images = dataset
        self.preprocessing = preprocessing
        self.worker_count = worker_count
        self.is_random_access = is_random_access
        self.metadata = np.zeros(len(dataset), IMAGE_METADATA_DTYPE)
        self.failures: dict[int, str] = {}

    def decode_chunks(self, indices: IntArray, known_hashes: HashArray = NO_HASHES) -> Iterator[tuple[IntArray, Array]]:
        """Decode images in parallel, and yield them in order.

        Args:
            indices: The images to decode.
            known_hashes: Content hashes of images that are only hashed, not decoded.

        Yields:
            The indices (B,) of the images of one chunk that were decoded, and their pixels (B, H, W, C).
        """
        chunks = self._split_into_chunks(indices)
        hash_set = _SortedHashSet(np.sort(known_hashes))
        batches = list(batched(chunks, MAX_PENDING_CHUNKS_PER_WORKER * self.worker_count, strict=False))
        # Downloads run in this process, which has the credentials, while the previous batch is decoded.
        sample_batches: Iterator[list[Sequence[Sample]]] = map(self._fetch_samples, batches)
        if len(batches) > 1 and self.images.is_remote:
            sample_batches = prefetch_map(self._fetch_samples, batches, thread_count=1, depth=1)
        with self._create_pool(len(indices), len(chunks)) as pool:
            for batch, sample_lists in zip(batches, sample_batches, strict=True):
                jobs = [
                    joblib.delayed(_decode_chunk)(samples, self.preprocessing, hash_set) for samples in sample_lists
                ]
                for chunk, (metadata, failures, pixels) in zip(batch, pool(jobs), strict=True):
                    yield self._record_results(chunk, metadata, failures), pixels

    def decode_with_progress(
        self, indices: IntArray, known_hashes: HashArray = NO_HASHES
    ) -> Iterator[tuple[IntArray, Array]]:
        """Run `decode_chunks` and report its progress.

        Args:
            indices: The images to decode, in ascending order.
            known_hashes: Content hashes of images that are only hashed, not decoded.

        Yields:
            The indices (B,) of the images of one chunk that were decoded, and their pixels (B, H, W, C).
        """
        with track_progress("Decoding") as update_progress:
            for decoded_indices, pixels in self.decode_chunks(indices, known_hashes):
                yield decoded_indices, pixels
                if len(decoded_indices):
                    update_progress((int(np.searchsorted(indices, decoded_indices[-1])) + 1) / len(indices))

    def decode_in_thread[T](
        self, indices: IntArray, convert: Callable[[DecodedImage], T], known_hashes: HashArray
    ) -> tuple[IntArray, list[T]]:
        """Decode images in the calling thread, for a caller that manages its own thread pool.

        Args:
            indices: The images to decode.
            convert: Applied to each decoded image, in place of the preprocessing.
            known_hashes: Sorted content hashes of images that are only hashed, not decoded.

        Returns:
            The indices of the images that were decoded, and the result of `convert` for each.
        """
        (samples,) = self._fetch_samples([indices])
        hash_set = _SortedHashSet(known_hashes)
        metadata, failures, results = _decode_images(samples, self.preprocessing.decode_size, hash_set, convert)
        return self._record_results(indices, metadata, failures), results

    def _fetch_samples(self, chunks: Sequence[IntArray]) -> list[Sequence[Sample]]:
        """Resolve the samples of each chunk, and download the remote ones."""
        samples = self.images.get_samples(np.concatenate(chunks).tolist())
        if self.is_random_access:
            samples = fetch_sparse_members(samples)
        download_samples(samples)
        bounds = np.cumsum([0, *map(len, chunks)]).tolist()
        return [samples[start:end] for start, end in pairwise(bounds)]

    def _split_into_chunks(self, indices: IntArray) -> list[IntArray]:
        balanced_size = len(indices) // (MIN_CHUNKS_PER_WORKER * self.worker_count)
        chunk_size = max(1, min(MAX_CHUNK_IMAGES, MAX_CHUNK_BYTES // self.preprocessing.nbytes, balanced_size))
        chunks = []
        start = 0
        while start < len(indices):
            end = start + chunk_size
            max_end = min(start + MAX_CHUNK_IMAGES, len(indices))
            while end < max_end and self._is_same_image(indices[end - 1], indices[end]):
                end += 1
            chunks.append(indices[start:end])
            start = end
        return chunks

    def _is_same_image(self, first_index: int, second_index: int) -> bool:
        """Check whether two samples are boxes of one image, which each chunk would have to decode again."""
        image_path, box = split_box_path(self.images.paths[first_index])
        return box is not None and split_box_path(self.images.paths[second_index])[0] == image_path

    def _create_pool(self, image_count: int, chunk_count: int) -> joblib.Parallel:
        worker_count = max(1, min(self.worker_count, chunk_count))
        if image_count < MIN_IMAGES_FOR_PROCESSES or self.images.is_in_memory:
            return joblib.Parallel(worker_count, batch_size=1, backend="threading")
        return joblib.Parallel(
            worker_count,
            batch_size=1,
            backend="loky",
            idle_worker_timeout=IDLE_WORKER_TIMEOUT_SECONDS,
            initializer=_exit_with_parent,
            initargs=(os.getpid(),),
        )

    def _record_results(self, indices: IntArray, metadata: Array, failures: dict[int, str]) -> IntArray:
        """Store the results for the images `indices`, and return the indices of those that were decoded."""
        self.metadata[indices] = metadata
        self.failures.update({int(indices[position]): reason for position, reason in failures.items()})
        return indices[metadata["width"] > 0]


@dataclass(frozen=True)
class _SortedHashSet:
    """A set of hashes as a sorted array, which joblib shares with worker processes without pickling it."""

    hashes: HashArray

    def __contains__(self, content_hash: object) -> bool:
        index = self.hashes.searchsorted(np.array(content_hash, np.uint64))
        return bool(index < len(self.hashes) and self.hashes[index] == content_hash)


def _decode_chunk(
    samples: Sequence[Sample], preprocessing: Preprocessing, known_hashes: _SortedHashSet
) -> tuple[Array, dict[int, str], Array]:
    """Run `_decode_images` with `preprocessing`, and stack the pixels to (B, H, W, C)."""
    metadata, failures, pixels = _decode_images(samples, preprocessing.decode_size, known_hashes, preprocessing)
    return metadata, failures, np.array(pixels, preprocessing.dtype).reshape(-1, *preprocessing.shape)


def _decode_images[T](
    samples: Sequence[Sample], min_size: int, known_hashes: _SortedHashSet, convert: Callable[[DecodedImage], T]
) -> tuple[Array, dict[int, str], list[T]]:
    """Return the metadata of all images, the failures by index, and `convert` of each image that was decoded."""
    metadata = np.zeros(len(samples), IMAGE_METADATA_DTYPE)
    failures = {}
    results = []
    index = -1  # `enumerate` would hold each image while the next one is decoded.
    for read_result in read_samples(samples, min_size, known_hashes):
        index += 1
        if isinstance(read_result, Exception):
            failures[index] = describe_error(read_result)
            continue
        content_hash, image = read_result
        if image is None:
            metadata["key"][index] = content_hash
            continue
        try:
            result = convert(image)
            bit_depth = get_bit_depth(image.pixels)
            metadata[index] = (content_hash, image.width, image.height, image.pixels.shape[2], bit_depth)
            results.append(result)
        except Exception as error:
            failures[index] = describe_error(error)
        del image, read_result  # The image may be large, so it is freed before the next one is decoded.
    return metadata, failures, results


def _exit_with_parent(parent_pid: int) -> None:
    """End this worker when its parent ends. The workers of a killed process would otherwise wait for it forever."""

    def wait_for_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent_pid).wait()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
