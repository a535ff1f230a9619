"""The thumbnails of a review page, whose resolution falls with their number so that the file's size is bounded."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from PIL import Image

from twinview.curation.review_manifest import ReviewManifest, select_locations
from twinview.data.storage.locations import parse_location
from twinview.models.encoder import Encoder
from twinview.reporting.label_studio_tasks import BROWSER_SUFFIXES
from twinview.reporting.thumbnails import encode_data_url, iterate_thumbnails

# The thumbnails share these two budgets equally. The pixels bound the time, and the bytes bound the file.
MAX_TOTAL_PIXELS = 125_000_000
MAX_TOTAL_BYTES = 48_000_000
MAX_THUMBNAIL_SIZE = 768
MIN_THUMBNAIL_SIZE = 32
# A thumbnail that exceeds its bytes is encoded at this JPEG quality, and then shrunk by this factor until it fits.
REDUCED_JPEG_OPTIONS = {"quality": 72, "optimize": True}
SHRINK_FACTOR = 0.85


class PageImage(TypedDict):
    """One image in the page's data.

    Attributes:
        name: Its path relative to the dataset.
        url: The data URL of its thumbnail, or "" if it is unreadable.
        originalUrl: The URL of its file if a browser can show more detail from that, and otherwise "".
    """

    name: str
    url: str
    originalUrl: str


def create_page_images(manifest: ReviewManifest, rows: Sequence[int], model: Encoder) -> dict[int, PageImage]:
    """Create the thumbnails of a page.

    Args:
        manifest: The page's manifest.
        rows: The distinct rows that the page shows.
        model: Supplies the channel count and intensity windows.

    Returns:
        The image of each of `rows`.
    """
    if not rows:
        return {}
    root_prefix = f"{manifest.source.root}{os.sep}"
    images = {
        row: PageImage(name=manifest.rows[row].location.removeprefix(root_prefix), url="", originalUrl="")
        for row in rows
    }
    max_size = min(MAX_THUMBNAIL_SIZE, math.isqrt(MAX_TOTAL_PIXELS // len(rows)))
    dataset = select_locations(manifest.source, [manifest.rows[row].location for row in rows])
    for thumbnail in iterate_thumbnails(dataset, model, max_size):
        row = rows[thumbnail.image_index]
        images[row]["url"] = _encode_within_limit(thumbnail.image, MAX_TOTAL_BYTES // len(rows))
        # A browser would show an image of another bit depth without the model's intensity window.
        if thumbnail.is_8_bit and not manifest.source.is_in_memory:
            images[row]["originalUrl"] = _format_file_url(manifest.rows[row].location)
    return images


def _encode_within_limit(image: Image.Image, max_length: int) -> str:
    url = encode_data_url(image)
    size = max(image.size)
    while len(url) > max_length and size >= MIN_THUMBNAIL_SIZE:
        reduced_image = image.copy()
        reduced_image.thumbnail((size, size))
        url = encode_data_url(reduced_image, REDUCED_JPEG_OPTIONS)
        size = int(size * SHRINK_FACTOR)
    return url


def _format_file_url(location: str) -> str:
    """Return the URL of a local file in a format that browsers show, and "" for any other sample."""
    if not location.lower().endswith(BROWSER_SUFFIXES):
        return ""
    path = parse_location(location)
    return path.as_uri() if isinstance(path, Path) else ""
