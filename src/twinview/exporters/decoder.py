"""The entry points of the decoder module that accompanies an export whose files Pillow alone would misread.

`bundling` copies these functions, and all that they use of twinview, into that module. They must not use torch.
"""

from pathlib import Path

import numpy as np

from twinview.data.codecs.array_utils import DecodedImage
from twinview.data.codecs.registry import decode_image, get_suffix
from twinview.data.intensity_window import IntensityWindow, get_bit_depth, select_pixels
from twinview.data.preprocessing import Preprocessing, compute_resize_size
from twinview.utils.typing import Array

DEFAULT_WINDOW = IntensityWindow([0.0], [255.0])  # A graph without an intensity window takes 8-bit values.


def read_tensor(path: str, preprocessing: Preprocessing) -> Array:
    """Decode, resize and scale an image file.

    Args:
        path: The image file.
        preprocessing: The model's preprocessing.

    Returns:
        A float32 batch of shape (1, C, H, W), in which the intensity window is [0, 1].
    """
    image = preprocess_image(_decode_file(path), preprocessing)
    return np.ascontiguousarray(image.transpose(2, 0, 1)[None])


def read_pixels(path: str, preprocessing: Preprocessing, dtype: str) -> Array:
    """Decode an image file for an ONNX graph that contains the preprocessing.

    Args:
        path: The image file.
        preprocessing: The model's preprocessing.
        dtype: The graph's input type. A file of another bit depth is converted to this type's intensity window.

    Returns:
        A batch of shape (1, H, W, C) and type `dtype`. Missing pixels have a value that the graph maps to 0.
    """
    decoded = _decode_file(path)
    pixels = select_pixels(decoded, preprocessing.windows)
    bit_depth = get_bit_depth(np.empty(0, dtype))
    window = preprocessing.windows.get(bit_depth, DEFAULT_WINDOW)
    if get_bit_depth(pixels) == bit_depth:
        values = _fill_missing_pixels(pixels, window)
    else:
        # The image is resized here, because rounding it to `dtype` at full size would change the model's output.
        image = preprocess_image(decoded._replace(pixels=pixels, modality_values=None), preprocessing)
        low, high = np.array([window.low, window.high], float)
        values = low + _pad_for_center_crop(image, preprocessing) * (high - low)
    if np.dtype(dtype).kind != "f" and values.dtype != dtype:
        values = np.round(values.astype(float)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(over="ignore"):  # A float64 no-data value may exceed float32's range.
        return np.ascontiguousarray(values[None], dtype)


def _decode_file(path: str) -> DecodedImage:
    with Path(path).open("rb") as file:
        return decode_image(file, get_suffix(str(path)))


def preprocess_image(decoded: DecodedImage, preprocessing: Preprocessing) -> Array:
    """Resize and scale a decoded image.

    Args:
        decoded: An image of any size and bit depth.
        preprocessing: The model's preprocessing.

    Returns:
        The model's input as float32 of shape (H, W, C).
    """
    image = preprocessing(decoded)
    return image.astype(np.float32) / (255 if image.dtype == np.uint8 else 1)


def _fill_missing_pixels(pixels: Array, window: IntensityWindow) -> Array:
    """Replace masked pixels by a value that the graph maps to 0."""
    values = np.ma.getdata(pixels)
    if not np.ma.is_masked(pixels):
        return values
    is_missing = np.ma.getmaskarray(pixels)
    if pixels.dtype.kind == "f":
        return np.where(is_missing, np.nan, values)
    if window.no_data:
        return np.where(is_missing, window.no_data[0], values)
    return np.where(is_missing, np.array(window.low, float), values)


def _pad_for_center_crop(image: Array, preprocessing: Preprocessing) -> Array:
    """Pad a preprocessed image (H, W, C), so that the graph's resize and center crop return it unchanged."""
    padding = compute_resize_size(preprocessing.width, preprocessing.center_crop) - preprocessing.width
    leading_margin = round(padding / 2)
    margins = (leading_margin, padding - leading_margin)
    return np.pad(image, (margins, margins, (0, 0)))
