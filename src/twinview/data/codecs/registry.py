"""Selects the decoder for a file or an in-memory image.

Every decoder returns pixels of shape (H, W, C) in display orientation, at the bit depth of the source. To add a
format, write its decoder and list it in `DECODERS` and `IMAGE_SUFFIXES`.
"""

import re
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from twinview.data.codecs.array_utils import DecodedImage, convert_to_channels_last, wrap_pixels
from twinview.data.codecs.dicom import DICOM_SIGNATURE, decode_dicom
from twinview.data.codecs.high_bit_depth import decode_heic, decode_jpeg_xl_or_2000, decode_npy
from twinview.data.codecs.jpeg import JPEG_SIGNATURE, decode_simple_jpeg
from twinview.data.codecs.pillow import convert_pillow_image, decode_with_pillow
from twinview.data.codecs.tiff import decode_tiff
from twinview.errors import TwinviewError

IMAGE_SUFFIXES = {
    f".{extension}"
    for extension in (
        *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "avif", "bmp", "dib", "gif", "tif", "tiff"),
        *("ppm", "pgm", "pbm", "pnm", "pfm", "jp2", "j2k", "j2c", "jpx", "jpf", "jxl", "tga", "pcx", "qoi", "psd"),
        *("ico", "dds", "sgi", "heic", "heif", "dcm", "dicom", "ima", "npy"),
    )
}
# Older DICOM files have no signature, so their suffix selects the decoder.
DICOM_SUFFIXES = (".dcm", ".dicom")
# Maps the signature at the start of a file to its decoder. Pillow decodes all other files.
DECODERS: dict[re.Pattern[bytes], Callable[[BinaryIO], DecodedImage]] = {
    re.compile(DICOM_SIGNATURE, re.DOTALL): decode_dicom,
    re.compile(rb"II[*+]\0|MM\0[*+]"): decode_tiff,
    re.compile(rb"\x93NUMPY"): decode_npy,
    re.compile(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1(?!.{0,32}avi[fs]))", re.DOTALL): decode_heic,
    re.compile(rb"\xff\x0a|\0\0\0\x0cJXL |\0\0\0\x0cjP  |\xff\x4f\xff\x51"): decode_jpeg_xl_or_2000,
}
# The formats that scanners and download tools write without a suffix.
SUFFIXLESS_SIGNATURES = re.compile(
    DICOM_SIGNATURE + rb"|\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8[79]a|II\*\0|MM\0\*", re.DOTALL
)
# The longest signature is DICOM's: a preamble of 128 bytes, then "DICM".
MAX_SIGNATURE_BYTES = 132
# Bytes read before a decoder is selected. A JPEG file that fits in them is a candidate for the simplejpeg fast path.
PREFIX_BYTES = 1 << 18


def decode_image(file: BinaryIO, suffix: str, min_size: int | None = None) -> DecodedImage:
    """Decode an image file, in the format that its content indicates.

    Args:
        file: A seekable binary file, positioned at its start.
        suffix: The file's suffix in lowercase, with the dot. It only identifies DICOM files without a signature.
        min_size: If set, a large image may be downscaled while it is decoded, but neither edge below this length.

    Returns:
        The first frame of the file.

    Raises:
        TwinviewError: If the format is unknown, the image is too large, or its layout is ambiguous. For a corrupt
            file, the decoding libraries raise their own exception types.
    """
    prefix = file.read(PREFIX_BYTES)
    is_small_jpeg = prefix.startswith(JPEG_SIGNATURE) and len(prefix) < PREFIX_BYTES
    if is_small_jpeg and (decoded := decode_simple_jpeg(prefix, min_size)):
        return decoded
    file.seek(0)
    for signature, decode in DECODERS.items():
        if signature.match(prefix):
            return decode(file)
    if suffix in DICOM_SUFFIXES:
        return decode_dicom(file)
    try:
        return decode_with_pillow(file, prefix, min_size)
    except Image.DecompressionBombError as error:
        raise TwinviewError(
            "the image exceeds PIL.Image.MAX_IMAGE_PIXELS, which Pillow enforces for this format; "
            "save it as PNG, JPEG or RGB TIFF"
        ) from error


def convert_in_memory_image(image: Any) -> DecodedImage:
    """Convert an in-memory image to the representation of a decoded file.

    Args:
        image: A PIL image, or an array or tensor of shape (H, W), (H, W, C) or (C, H, W).

    Returns:
        The image at its full size. Its pixels may share memory with `image`.

    Raises:
        TwinviewError: If an array is not a single image, is too large, or has an ambiguous channel axis.
    """
    if isinstance(image, Image.Image):
        return wrap_pixels(convert_pillow_image(image))
    if hasattr(image, "detach"):  # A tensor. Decoding processes must not import torch to check the type.
        image = image.detach().cpu()
    return wrap_pixels(convert_to_channels_last(np.asarray(image)))


def get_suffix(filename: str) -> str:
    """Extract the suffix of a file name, without the overhead of `pathlib`.

    Args:
        filename: A file name or path.

    Returns:
        The text from the last dot, in lowercase, or an empty string if there is no dot.
    """
    return filename[filename.rfind(".") :].lower() if "." in filename else ""


def has_image_suffix(filename: str) -> bool:
    """Check whether a file is named like an image.

    Args:
        filename: A file name or path.

    Returns:
        Whether its suffix, in any letter case, is that of a supported format.
    """
    return get_suffix(filename) in IMAGE_SUFFIXES
