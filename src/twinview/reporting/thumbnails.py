"""Thumbnails of images of any bit depth and channel count, for embedding in a page."""

import base64
import io
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from twinview.data.image_dataset import ImageDataset
from twinview.data.parallel_decoder import ParallelDecoder
from twinview.data.statistics import compute_dataset_statistics
from twinview.models.embedding import resolve_preprocessing
from twinview.models.encoder import Encoder
from twinview.utils.cpu import get_core_count
from twinview.utils.typing import Array

# Users judge fine detail in these images, so the quality is high and the chroma is not subsampled.
JPEG_OPTIONS = {"quality": 88, "subsampling": 0}


class Thumbnail(NamedTuple):
    """The RGB thumbnail of the image at `image_index` of a dataset, and whether that has 8 bits per channel."""

    image_index: int
    image: Image.Image
    is_8_bit: bool


def create_thumbnail(pixels: Array, width: int, height: int) -> Image.Image:
    """Convert pixels to an RGB image, by taking the first, middle and last channel.

    Args:
        pixels: Shape (H, W, C). Either uint8, or floating point and clipped here to [0, 1].
        width: The output width in pixels.
        height: The output height in pixels.

    Returns:
        The resized image.
    """
    if pixels.dtype != np.uint8:
        pixels = (pixels.astype(np.float32).clip(0, 1) * 255).round().astype(np.uint8)
    num_channels = pixels.shape[-1]
    image = Image.fromarray(np.ascontiguousarray(pixels[..., [0, num_channels // 2, num_channels - 1]]))
    return image.resize((width, height), Image.Resampling.BICUBIC)


def encode_data_url(image: Image.Image, jpeg_options: Mapping[str, Any] = JPEG_OPTIONS) -> str:
    """Encode an image for the `src` attribute of an `<img>` element.

    Args:
        image: An RGB image.
        jpeg_options: The options of Pillow's encoder.

    Returns:
        A base64 JPEG data URL.
    """
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", **jpeg_options)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def iterate_thumbnails(dataset: ImageDataset, model: Encoder, max_size: int) -> Iterator[Thumbnail]:
    """Create an uncropped thumbnail of each image, in its own aspect ratio, without holding all of them in memory.

    Args:
        dataset: The images.
        model: Supplies the channel count and intensity windows, so that the page shows what the model receives.
        max_size: The longest edge in pixels. Smaller images are not enlarged.

    Yields:
        The thumbnail of each readable image, in order.
    """
    if not len(dataset):
        return
    image_statistics = compute_dataset_statistics(dataset).image_statistics
    size = min(max_size, max(max(image.width, image.height) for image in image_statistics))
    preprocessing = replace(
        resolve_preprocessing(model, dataset),
        height=size,
        width=size,
        center_crop=None,
        validates_intensity=False,
        min_decode_size=0,  # A thumbnail does not need a full-size decode.
    )
    decoder = ParallelDecoder(dataset, preprocessing, get_core_count())
    for indices, chunk_pixels in decoder.decode_with_progress(np.arange(len(dataset))):
        for index, pixels in zip(indices.tolist(), chunk_pixels, strict=True):
            width, height, bit_depth = decoder.metadata[["width", "height", "bit_depth"]][index].item()
            scale = min(1, size / max(width, height))
            image = create_thumbnail(pixels, max(1, round(scale * width)), max(1, round(scale * height)))
            yield Thumbnail(index, image, bit_depth == b"8-bit")


def create_thumbnails(dataset: ImageDataset, model: Encoder, max_size: int) -> list[Image.Image | None]:
    """Collect the results of `iterate_thumbnails`.

    Args:
        dataset: The images.
        model: Supplies the channel count and intensity windows.
        max_size: The longest edge in pixels.

    Returns:
        One RGB image for each image, or None if it is unreadable.
    """
    images = {thumbnail.image_index: thumbnail.image for thumbnail in iterate_thumbnails(dataset, model, max_size)}
    return [images.get(index) for index in range(len(dataset))]
