"""TIFF, including GeoTIFF no-data values and the channel stacks of ImageJ and OME."""

import io
import math
import re
import struct
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from twinview.data.codecs.array_utils import (
    DEFAULT_ORIENTATION,
    DecodedImage,
    apply_exif_orientation,
    composite_alpha,
    convert_to_channels_last,
    get_max_value,
    parse_orientation,
    standardize_pixels,
    validate_image_size,
    wrap_pixels,
)
from twinview.data.codecs.pillow import convert_pillow_image, open_image_header
from twinview.errors import TwinviewError
from twinview.utils.typing import Array

# A page is a thumbnail if the largest page has at least this many times its pixels.
MIN_THUMBNAIL_AREA_RATIO = 16
# An extra sample is alpha only if more than this fraction of its values is fully opaque or fully transparent.
MIN_BINARY_ALPHA_FRACTION = 0.5
# tifffile's axis codes within one image: height, width, samples, channels, and the unnamed axis of a saved array.
IMAGE_AXES = "YXSCQ"


def decode_tiff(file: BinaryIO) -> DecodedImage:
    """Decode the first full-resolution image of a TIFF file, with all its channels.

    Args:
        file: A seekable binary file, positioned at its start.

    Returns:
        The image. If the file declares a no-data value and has more than 8 bits, its pixels are a masked array.

    Raises:
        TwinviewError: If the image is too large, or no metadata says what the pages of a multi-page file are.
    """
    import tifffile

    with tifffile.TiffFile(file, name="image.tif") as tiff_file:
        ome_filenames = set(re.findall(r'FileName="([^"]*)"', tiff_file.ome_metadata or ""))
        if len(ome_filenames) > 1:
            # An OME dataset may store each channel in a separate file. Each file is then read from its pages alone.
            series = None
            frame_count = len(tiff_file.pages)
        else:
            series, frame_count = _select_series(list(tiff_file.series))
        page = series.keyframe if series else tiff_file.pages.first
        return wrap_pixels(_read_pixels(file, series, page))._replace(frame_count=frame_count)


def _select_series(all_series: list[Any]) -> tuple[Any, int]:
    """Return the first series that is not a thumbnail, and the number of full-resolution images in the file."""
    areas = [series.keyframe.imagewidth * series.keyframe.imagelength for series in all_series]
    max_area = max(areas, default=0)
    candidates = [
        series
        for series, area in zip(all_series, areas, strict=True)
        if not series.keyframe.is_mask
        and area * MIN_THUMBNAIL_AREA_RATIO > max_area
        and (area == max_area or not series.keyframe.is_reduced)
    ] or all_series
    first_series = candidates[0]
    frame_count = sum(series.size // _count_image_values(series) for series in candidates)
    has_one_size = len({series.keyframe.shape for series in candidates}) == 1
    has_named_axis = any(axis in first_series.axes for axis in "CTZ")
    has_metadata = has_named_axis or first_series.kind not in ("generic", "uniform", "shaped")
    if frame_count > 1 and has_one_size and not has_metadata:
        raise TwinviewError(
            f"a multi-page TIFF whose {frame_count:,} pages could be channels, slices or separate images; save each "
            "page as a file or, if they are channels, save it with the axes 'CYX' in ImageJ or tifffile"
        )
    return first_series, frame_count


def _has_channel_pages(series: Any) -> bool:
    """Return whether the pages are channels: the file says so (axis C), or it is a saved 3-D array (axis Q)."""
    return "S" not in series.axes and ("C" in series.axes or series.axes in ("QYX", "YXQ"))


def _count_image_values(series: Any) -> int:
    """Return the number of values in one image of the series, with all its channels."""
    if not _has_channel_pages(series):
        return int(series.keyframe.size)
    return math.prod(size for axis, size in zip(series.axes, series.shape, strict=True) if axis in IMAGE_AXES)


def _read_pixels(file: BinaryIO, series: Any, page: Any) -> Array:
    """Return the first image of `series`, whose keyframe is `page`, as (H, W, C) in display orientation."""
    from tifffile import PHOTOMETRIC

    is_palette = page.photometric == PHOTOMETRIC.PALETTE and page.samplesperpixel == 1
    if not is_palette and page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB):
        return convert_pillow_image(_open_page_with_pillow(file, page))  # Pillow converts CMYK, Lab and YCbCr.
    samples = _read_samples(series, page)
    # With several channels, or more than 8 bits, a color map only says how to display the measured values.
    if is_palette and page.colormap is not None and samples.shape[-1] == 1 and page.bitspersample <= 8:
        pixels = _apply_color_map(samples[..., 0], page)
    else:
        pixels = _interpret_samples(samples, page)
    return apply_exif_orientation(pixels, parse_orientation(page.tags.valueof("Orientation", DEFAULT_ORIENTATION)))


def _open_page_with_pillow(file: BinaryIO, page: Any) -> Image.Image:
    """Open one page. Pillow cannot seek to a SubIFD, so it gets a copy of the file whose header points at the page."""
    if page.offset != page.parent.pages.first.offset:
        file.seek(0)
        content = bytearray(file.read())
        struct.pack_into(page.parent.tiff.offsetformat, content, page.parent.tiff.offsetsize, page.offset)
        file = io.BytesIO(content)
    return open_image_header(file)


def _read_samples(series: Any, page: Any) -> Array:
    """Return the stored values of the first image as (H, W, C)."""
    is_channel_stack = bool(series) and _has_channel_pages(series)
    source = series if is_channel_stack else page
    validate_image_size(page.imagewidth, page.imagelength, source.size // (page.imagewidth * page.imagelength))
    samples = source.asarray()
    if is_channel_stack and series.kind == "shaped" and source.axes == "QYX":
        return convert_to_channels_last(samples)
    samples = samples[tuple(slice(None) if axis in IMAGE_AXES else 0 for axis in source.axes)]
    axes = [axis for axis in source.axes if axis in IMAGE_AXES]
    return standardize_pixels(np.moveaxis(samples, (axes.index("Y"), axes.index("X")), (0, 1)))


def _apply_color_map(indices: Array, page: Any) -> Array:
    """Convert palette `indices` (H, W) to 8-bit RGB pixels (H, W, 3)."""
    colors = page.colormap.T
    if colors.max() > 255:  # The standard specifies 16-bit entries, but some encoders write 8-bit ones.
        colors = colors >> 8
    if page.bitspersample == 1:  # `standardize_pixels` turned these into 0 and 255.
        indices = indices // 255
    pixels: Array = colors.astype(np.uint8)[indices]
    return pixels


def _interpret_samples(samples: Array, page: Any) -> Array:
    """Apply the page's bit depth, photometric interpretation, alpha and no-data value to `samples` (H, W, C)."""
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    max_level = (1 << page.bitspersample) - 1
    if 1 < page.bitspersample < 8:
        samples = (np.arange(max_level + 1) * (255 / max_level)).round().astype(np.uint8)[samples]
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        samples = _invert_samples(samples, max_level)
    if page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,):
        samples = composite_alpha(samples, is_premultiplied=True)
    elif page.extrasamples == (EXTRASAMPLE.UNASSALPHA,) and _is_alpha_channel(samples[..., -1]):
        samples = composite_alpha(samples)
    no_data_tag = page.tags.valueof("GDAL_NODATA")
    if no_data_tag is not None and samples.dtype != np.uint8:
        no_data_value = float(str(no_data_tag).replace(",", "."))
        # A masked array keeps the file's dtype, which selects the intensity window.
        samples = np.ma.masked_where(samples == no_data_value, samples, copy=False)
    return samples


def _invert_samples(samples: Array, max_level: int) -> Array:
    if samples.dtype.kind == "f":
        return 1 - samples
    if samples.dtype == np.uint16:  # This dtype also holds samples of 9 to 15 bits.
        return max_level - samples
    return ~samples


def _is_alpha_channel(channel: Array) -> bool:
    """Return whether `channel` is mostly opaque or transparent. Encoders also tag a near-infrared channel as alpha."""
    is_opaque = channel == get_max_value(channel)
    return bool(is_opaque.any() and (is_opaque | (channel == 0)).mean() > MIN_BINARY_ALPHA_FRACTION)
