"""Anomaly maps as images: grayscale PNG files, and color overlays for a page.

A gray level depends only on the map's value and the model, so that the heat maps of different calls are comparable.
"""

import io
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import PurePath

import numpy as np
import xxhash
from PIL import Image

from twinview.data.decoded_dataset import DecodedDataset, load_decoded_dataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.storage.urls import is_url
from twinview.feature_cache import stream_anomaly_maps
from twinview.models.anomaly_threshold import DEFAULT_FALSE_POSITIVE_RATE
from twinview.models.embedding import resolve_preprocessing
from twinview.models.encoder import Encoder
from twinview.reporting.heatmap_refinement import refine_heatmap
from twinview.reporting.thumbnails import create_thumbnails, encode_data_url
from twinview.utils.cpu import get_core_count
from twinview.utils.output_file import OutputDirectory
from twinview.utils.prefetch import prefetch_map
from twinview.utils.typing import FloatArray

MIN_SCALE = 1e-3  # Keeps the scale positive for a detector that was fitted on identical images.
PNG_COMPRESSION_LEVEL = 1  # zlib's fastest level.

# Each row is a gray level and its RGBA color in an overlay. Levels in between are interpolated.
OVERLAY_COLOR_STOPS = np.array(
    [
        (112, 255, 230, 0, 0),
        (136, 255, 210, 0, 120),
        (165, 255, 90, 0, 150),
        (200, 220, 0, 30, 170),
    ]
)
HEATMAP_LEGEND = (
    "A heat map is transparent where a region looks normal, yellow where it is about as unusual as the worst "
    "regions of normal images, and red where it is far more unusual."
)

# These replace the parts of an image's path that would lead out of the output directory.
ROOT_DIRECTORY_NAME = "_root"
PARENT_DIRECTORY_NAME = "_parent"
MAX_FILENAME_BYTES = 255  # The limit of ext4, APFS and NTFS.
TRUNCATED_FILENAME_LENGTH = 50  # In characters, each of which has at most 4 bytes.


def compute_heatmap_scale(model: Encoder) -> float:
    """Compute the map value that becomes the middle gray level.

    Args:
        model: A model with an anomaly detector.

    Returns:
        Its threshold at the default false-positive rate, whichever rate a command was given.
    """
    return max(model.get_anomaly_detector().get_threshold(DEFAULT_FALSE_POSITIVE_RATE), MIN_SCALE)


def render_heatmap(anomaly_map: FloatArray, scale: float, size: tuple[int, int]) -> Image.Image:
    """Convert an anomaly map to gray levels.

    A value v becomes 255 v / (v + scale). This never saturates, so the peak of a strong anomaly remains visible.
    Negative values become 0.

    Args:
        anomaly_map: One value for each patch, of shape (h, w).
        scale: The result of `compute_heatmap_scale`.
        size: The output width and height in pixels.

    Returns:
        An 8-bit grayscale image.
    """
    values = anomaly_map.clip(min=0)
    levels = (255 * values / (values + scale)).round().astype(np.uint8)
    return Image.fromarray(levels).resize(size, Image.Resampling.BICUBIC)


def overlay_heatmap(image: Image.Image, heatmap: Image.Image) -> Image.Image:
    """Color the anomalous regions of an image.

    Args:
        image: An RGB image.
        heatmap: The result of `render_heatmap`, of the same size.

    Returns:
        An RGB image, which equals `image` where the heat map is dark.
    """
    stop_levels, *stop_channels = OVERLAY_COLOR_STOPS.T
    palette = np.stack([np.interp(np.arange(256), stop_levels, channel) for channel in stop_channels], axis=1)
    overlay = Image.fromarray(palette.round().astype(np.uint8)[np.asarray(heatmap)])
    return Image.composite(overlay.convert("RGB"), image, overlay)


def create_heatmap_urls(dataset: ImageDataset, model: Encoder, max_size: int) -> list[str]:
    """Run a model on a few images, and create a thumbnail of each with its heat map overlaid.

    Args:
        dataset: The images.
        model: A model with an anomaly detector.
        max_size: The longest edge in pixels. Smaller images are not enlarged.

    Returns:
        One data URL for each image, or an empty string if it is unreadable.
    """
    if not len(dataset):
        return []
    thumbnails = create_thumbnails(dataset, model, max_size)
    decoded = load_decoded_dataset(dataset, resolve_preprocessing(model, dataset), ignore_errors=True)
    scale = compute_heatmap_scale(model)
    urls = [""] * len(dataset)
    for indices, _, anomaly_maps in stream_anomaly_maps(model, decoded):
        for index, anomaly_map in zip(decoded.source_indices[indices], anomaly_maps, strict=True):
            if thumbnail := thumbnails[index]:
                heatmap = render_heatmap(anomaly_map, scale, thumbnail.size)
                urls[index] = encode_data_url(overlay_heatmap(thumbnail, heatmap))
    return urls


def assign_heatmap_names(dataset: ImageDataset) -> list[str]:
    """Name each image's heat map by the image's relative path plus ".png".

    A name never leads out of the output directory, and two different paths never get the same name.

    Args:
        dataset: The images. The path of an in-memory image is its index.

    Returns:
        One relative path with forward slashes for each image.
    """
    name_by_path = {path: _convert_to_relative_name(path, dataset) for path in dataset.paths}
    assigned_names = set()
    # A path that needs no conversion comes first, so that it keeps its name.
    for path in sorted(name_by_path, key=lambda path: (name_by_path[path] != path, path)):
        name = name_by_path[path]
        directory, separator, filename = name.rpartition("/")
        if name in assigned_names or len(os.fsencode(f"{filename}.png")) > MAX_FILENAME_BYTES:
            path_hash = xxhash.xxh3_64_hexdigest(os.fsencode(path))
            name_by_path[path] = f"{directory}{separator}{filename[:TRUNCATED_FILENAME_LENGTH]}-{path_hash}"
        assigned_names.add(name_by_path[path])
    return [f"{name_by_path[path]}.png" for path in dataset.paths]


def write_heatmaps(
    output: OutputDirectory,
    names: Sequence[str],
    model: Encoder,
    decoded: DecodedDataset,
    anomaly_maps: Iterable[tuple[int, FloatArray]],
) -> None:
    """Write anomaly maps as PNG files, each at the size and in the display orientation of its image.

    Args:
        output: The destination.
        names: The result of `assign_heatmap_names` for the dataset that was decoded.
        model: The model that produced the maps.
        decoded: The readable images.
        anomaly_maps: Pairs of an index into `decoded` and a map of shape (h, w). They are consumed lazily.

    Raises:
        TwinviewError: If a file must not be replaced or cannot be written.
    """
    scale = compute_heatmap_scale(model)

    def encode_heatmap(indexed_map: tuple[int, FloatArray]) -> tuple[str, bytes]:
        index, anomaly_map = indexed_map
        buffer = io.BytesIO()
        heatmap = render_heatmap(anomaly_map, scale, decoded.metadata[["width", "height"]][index].item())
        heatmap = refine_heatmap(heatmap, decoded[np.array([index])][0], anomaly_map.shape)
        heatmap.save(buffer, "PNG", compress_level=PNG_COMPRESSION_LEVEL)
        return names[decoded.source_indices[index]], buffer.getvalue()

    thread_count = get_core_count()
    output.write_files(prefetch_map(encode_heatmap, anomaly_maps, thread_count, depth=thread_count))


def _convert_to_relative_name(path: str, dataset: ImageDataset) -> str:
    # A URL has characters that Windows does not allow in a file name.
    pure_path = PurePath(path.replace("://", "/").replace("?", "_") if is_url(path) else path)
    with suppress(ValueError):  # The path is already relative, or lies outside the dataset's root.
        pure_path = pure_path.relative_to(str(dataset.root or ""))
    replacements = {pure_path.anchor: ROOT_DIRECTORY_NAME, "..": PARENT_DIRECTORY_NAME}
    return "/".join(replacements.get(part, part) for part in pure_path.parts)
