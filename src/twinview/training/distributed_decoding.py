"""The first pass over the training images, which the processes share if the pixels cannot be stored."""

import numpy as np

from twinview.data.decoded_dataset import DecodedDataset, build_decoded_dataset, can_store_pixels, load_decoded_dataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.parallel_decoder import ParallelDecoder
from twinview.data.preprocessing import Preprocessing
from twinview.distributed.process_group import DistributedContext
from twinview.errors import TwinviewError
from twinview.utils.cpu import get_core_count
from twinview.utils.logging import logger


def decode_across_processes(
    dataset: ImageDataset, preprocessing: Preprocessing, distributed: DistributedContext
) -> DecodedDataset:
    """Prepare the training images. Every process calls this.

    A run needs each image's hash and shape, and whether it is readable. If a node cannot store the pixels, each
    process finds these for its own share of the images only, and later decodes its own share of each batch.

    Args:
        dataset: The training images.
        preprocessing: The conversion of each image to a fixed-size array.
        distributed: The processes.

    Returns:
        The readable images.

    Raises:
        TwinviewError: If most images are unreadable, or the processes list different images.
    """
    if distributed.world_size == 1 or not distributed.all_reduce_any(not can_store_pixels(dataset, preprocessing)):
        return load_decoded_dataset(dataset, preprocessing)
    if distributed.all_reduce_any(len(dataset) != distributed.broadcast_object(len(dataset))):
        raise TwinviewError(f"The processes list different numbers of images in {dataset.name}. Copy it to each node.")
    logger.warning(
        f"A node has no space for {len(dataset) * preprocessing.nbytes / 1e9:.1f} GB of decoded images. "
        "Each process decodes its part of each batch on the fly."
    )
    decoder = ParallelDecoder(dataset, preprocessing, get_core_count())
    local_indices = np.arange(len(dataset))[distributed.get_local_slice(len(dataset))]
    for _ in decoder.decode_with_progress(local_indices):
        pass
    local_result = (local_indices, decoder.metadata[local_indices], decoder.failures)
    for indices, metadata, failures in distributed.broadcast_object(distributed.gather_objects(local_result)):
        decoder.metadata[indices] = metadata
        decoder.failures |= failures
    return build_decoded_dataset(decoder, decoder.metadata)
