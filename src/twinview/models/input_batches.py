"""Batches of images on a model's device, loaded while the network runs on earlier ones."""

import threading
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, compress

import numpy as np
import torch
from torch import Tensor

from twinview.data.codecs.registry import get_suffix
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.parallel_decoder import NO_HASHES, ParallelDecoder
from twinview.data.preprocessing import Box, Preprocessing
from twinview.transforms.spatial import is_resized_height_first, resize_like_pillow
from twinview.utils.device_transfer import HostToDeviceTransfer, allocate_staging_tensor, stage_array
from twinview.utils.prefetch import prefetch_map
from twinview.utils.typing import Array, HashArray, IntArray

type ImageBatch = tuple[IntArray, Tensor]  # Image indices (B,) and their pixels (B, H, W, C).
type PendingBatch = tuple[IntArray, HostToDeviceTransfer]  # An `ImageBatch` whose pixels are still being transferred.

# Their decoders release the GIL, so threads scale. Other formats go through worker processes and the image cache.
THREADED_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp"}
# Below this input size, images are so cheap to decode that the GIL would limit threads.
MIN_STREAMED_SIZE = 96
# Images in each decoding task: enough to amortize the kernel launches of their resize.
IMAGES_PER_TASK = 32
# A task's images are padded to a common size. Larger ones are resized on the host, which bounds the memory.
MAX_DEVICE_RESIZE_SIZE = 1024
# Each thread has two tasks in flight, so this bounds the memory on a machine with many cores.
MAX_DECODING_THREADS = 32
# A resize holds a float32 copy of its images on the device. All share one stream, so concurrency would gain nothing.
_resize_lock = threading.Lock()


def convert_to_model_input(pixels: Array | Tensor, device: torch.device, is_planar: bool = False) -> Tensor:
    """Convert decoded images to the input format of an encoder.

    Args:
        pixels: Images of shape (B, H, W, C), either uint8 or floating-point in [0, 1].
        device: The destination.
        is_planar: Whether to store each channel contiguously, instead of keeping the channels last in memory.

    Returns:
        Float32 images of shape (B, C, H, W) in [0, 1].
    """
    if not isinstance(pixels, Tensor):
        pixels = torch.from_numpy(pixels)
    images = pixels.to(device).permute(0, 3, 1, 2)
    images = (images.contiguous() if is_planar else images).float()
    return images.div_(255) if pixels.dtype == torch.uint8 else images


def should_stream(dataset: ImageDataset, preprocessing: Preprocessing, device: torch.device) -> bool:
    """Decide whether `load_file_batches` is faster than decoding into the image cache first.

    Args:
        dataset: The dataset.
        preprocessing: The model's preprocessing.
        device: The model's device.

    Returns:
        True on CUDA, if most files can be decoded in threads and the input is a square of a suitable size.
    """
    if device.type != "cuda" or dataset.is_in_memory or preprocessing.windows:
        return False
    if preprocessing.height != preprocessing.width or preprocessing.height > MAX_DEVICE_RESIZE_SIZE:
        return False
    threaded_count = sum(get_suffix(path) in THREADED_SUFFIXES for path in dataset.paths)
    return preprocessing.height >= MIN_STREAMED_SIZE and 2 * threaded_count > len(dataset)


def load_decoded_batches(
    decoded: DecodedDataset, indices: IntArray, batch_size: int, device: torch.device
) -> Iterator[ImageBatch]:
    """Copy decoded images to a device. On CUDA, threads prefetch the next batches.

    Args:
        decoded: The images.
        indices: The images to load, of shape (N,).
        batch_size: Images in each batch but the last.
        device: The destination.

    Returns:
        An iterator over consecutive chunks of `indices`, each with its pixels.
    """

    def start_transfer(batch_indices: IntArray) -> PendingBatch:
        return batch_indices, HostToDeviceTransfer([stage_array(decoded[batch_indices], device)], device)

    index_chunks = _split_indices(indices, batch_size)
    if device.type == "cuda":
        return _wait_for_transfers(prefetch_map(start_transfer, index_chunks, thread_count=2, depth=2))
    return _wait_for_transfers(map(start_transfer, index_chunks))


def load_file_batches(
    decoder: ParallelDecoder,
    indices: IntArray,
    batch_size: int,
    device: torch.device,
    known_hashes: HashArray = NO_HASHES,
) -> Iterator[ImageBatch]:
    """Decode files in threads and resize them on a device, because a resize costs the host more than decoding does.

    Args:
        decoder: The images. It records their hashes and the files that cannot be read.
        indices: The images to decode, of shape (N,).
        batch_size: Images in each batch but the last.
        device: The destination.
        known_hashes: Sorted content hashes of images to skip.

    Returns:
        An iterator over the indices of the images that were decoded, with their pixels.
    """
    preprocessing = decoder.preprocessing
    prepare_resize = partial(preprocessing.prepare_resize, max_size=MAX_DEVICE_RESIZE_SIZE)

    def decode_and_transfer(task_indices: IntArray) -> list[PendingBatch]:
        decoded_indices, images = decoder.decode_in_thread(task_indices, prepare_resize, known_hashes)
        # The order of the horizontal and vertical passes affects rounding, so each order gets its own transfer.
        axis_orders = np.array(
            [is_resized_height_first(image.shape[0], image.shape[1], preprocessing.height) for image, _ in images]
        )
        pending_batches = []
        for is_height_first in set(axis_orders.tolist()):
            is_in_group = axis_orders == is_height_first
            transfer = _transfer_and_resize(list(compress(images, is_in_group)), preprocessing, is_height_first, device)
            pending_batches.append((decoded_indices[is_in_group], transfer))
        return pending_batches

    thread_count = min(decoder.worker_count, MAX_DECODING_THREADS)
    prefetch_depth = 2 * thread_count + batch_size // IMAGES_PER_TASK
    tasks = prefetch_map(decode_and_transfer, _split_indices(indices, IMAGES_PER_TASK), thread_count, prefetch_depth)
    return _regroup_batches(_wait_for_transfers(chain.from_iterable(tasks)), batch_size)


def load_uncached_batches(decoder: ParallelDecoder, batch_size: int, device: torch.device) -> Iterator[ImageBatch]:
    """Decode all images of a decoder in bounded memory, without reading or writing the image cache.

    Args:
        decoder: The images. It records their metadata and the files that cannot be read.
        batch_size: Images in each batch but the last.
        device: The model's device. The pixels are on it, or on the host.

    Returns:
        An iterator over the indices of the images that were decoded, with their pixels. They may be out of order.
    """
    indices = np.arange(len(decoder.images))
    if should_stream(decoder.images, decoder.preprocessing, device):
        return load_file_batches(decoder, indices, batch_size, device)
    chunks = ((chunk_indices, torch.from_numpy(pixels)) for chunk_indices, pixels in decoder.decode_chunks(indices))
    return _regroup_batches(chunks, batch_size)


def _transfer_and_resize(
    images: list[tuple[Array, Box]], preprocessing: Preprocessing, is_height_first: bool, device: torch.device
) -> HostToDeviceTransfer:
    """Pad images to a common size, and start copying them to `device`, where each one's box is resized."""

    def resize_images(padded_images: Tensor, geometry: Tensor) -> list[Tensor]:
        sizes, boxes = geometry.split([2, 4], dim=1)
        output_size = preprocessing.height
        interpolation = preprocessing.interpolation
        return [resize_like_pillow(padded_images, sizes, boxes, output_size, interpolation, is_height_first)]

    padded_shape = map(max, zip(*(image.shape for image, _ in images), strict=True))
    padded_images = allocate_staging_tensor([len(images), *padded_shape], torch.uint8, device)
    for destination, (image, _) in zip(padded_images.numpy(), images, strict=True):
        destination[: image.shape[0], : image.shape[1]] = image
    geometry = np.array([(*image.shape[:2], *box) for image, box in images], np.float32)  # (N, 6)
    with _resize_lock:
        return HostToDeviceTransfer([padded_images, stage_array(geometry, device)], device, resize_images)


def _split_indices(indices: IntArray, chunk_size: int) -> Iterator[IntArray]:
    return (indices[start : start + chunk_size] for start in range(0, len(indices), chunk_size))


def _wait_for_transfers(pending_batches: Iterable[PendingBatch]) -> Iterator[ImageBatch]:
    return ((indices, transfer.wait()[0]) for indices, transfer in pending_batches)


def _regroup_batches(batches: Iterable[ImageBatch], batch_size: int) -> Iterator[ImageBatch]:
    """Regroup into batches of one size, since cuDNN selects its kernels again for each new shape."""
    buffered_indices: IntArray = np.empty(0, np.int64)
    buffered_pixels: list[Tensor] = []
    for indices, pixels in batches:
        buffered_indices = np.concatenate([buffered_indices, indices])
        buffered_pixels.append(pixels)
        while len(buffered_indices) >= batch_size:
            concatenated = torch.cat(buffered_pixels)
            yield buffered_indices[:batch_size], concatenated[:batch_size]
            buffered_indices = buffered_indices[batch_size:]
            buffered_pixels = [concatenated[batch_size:]]
    if len(buffered_indices):
        yield buffered_indices, torch.cat(buffered_pixels)
