"""The fragment reader of boxes."""

from collections.abc import Iterator, Sequence

from twinview.data.boxes import parse_box_fragment
from twinview.data.codecs.registry import decode_image, get_suffix
from twinview.data.storage.files import StoredFile
from twinview.errors import TwinviewError
from twinview.utils.typing import Array


def read_boxes(file: StoredFile, fragments: Sequence[str]) -> Iterator[Array | Exception]:
    """Decode an image once, at full size, and crop its boxes.

    Args:
        file: The image.
        fragments: Texts that match `BOX_FRAGMENT_PATTERN`.

    Yields:
        For each fragment, pixels of shape (H, W, C), or an error if the box does not lie within the image.
    """
    with file.open() as stream:
        image = decode_image(stream, get_suffix(file.name))
    for fragment in fragments:
        box = parse_box_fragment(fragment)
        assert box is not None
        if min(box.size) == 0 or box.x_max > image.width or box.y_max > image.height:
            yield TwinviewError(f"the box is empty or exceeds the image, which is {image.width} x {image.height}")
        else:
            # A view would keep the whole image in memory.
            yield image.pixels[box.y_min : box.y_max, box.x_min : box.x_max].copy()
