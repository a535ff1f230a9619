"""The image reader that an export's usage code shows for ordinary 8-bit files.

The function's source text is printed as is, so it is brief and refers to no constant or helper.
"""

import numpy as np
from PIL import Image, ImageOps


def read_image(path: str) -> np.ndarray:
    """Decode the 8-bit image file `path` to upright RGB of shape (H, W, 3), or raise ValueError."""
    file = Image.open(path)
    # Pillow opens a 16-bit color PNG or TIFF in an 8-bit mode, and drops the low byte.
    bit_depths = getattr(file, "tag_v2", {}).get(258, ())  # TIFF's BitsPerSample tag.
    if file.mode.startswith(("I", "F")) or 16 in bit_depths or ";16B" in str(file.tile):
        raise ValueError(f"Expected 8-bit pixels in {path}. Export again with such files as the data.")
    image = ImageOps.exif_transpose(file)
    if not image.has_transparency_data:
        return np.array(image.convert("RGB"))
    rgba = np.array(image.convert("RGBA"), np.float32)
    alpha = rgba[..., 3:] / 255 if rgba[..., 3].any() else 1
    on_black = rgba[..., :3] * alpha
    on_white = np.round(on_black + 255 * (1 - alpha))
    # A shape that is at least 90% white would be invisible on a white background.
    return np.array(on_white if on_white.min() < 230 else on_black.round(), np.uint8)
