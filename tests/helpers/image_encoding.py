"""Encodes arrays as image files in memory, and decodes such files."""

import io

import pydicom
import tifffile
from PIL import Image

from twinview.data.codecs.registry import decode_image

ORIENTATION_TAG = 274
GDAL_NODATA_TAG = 42113


def decode_bytes(content, min_size=None):
    """Decode a file that has no suffix."""
    return decode_image(io.BytesIO(content), "", min_size)


def encode_with_pillow(pixels, image_format, mode=None, **save_options):
    """Return the file that Pillow saves for `pixels`, after an optional conversion to `mode`."""
    image = Image.fromarray(pixels)
    if mode:
        image = image.convert(mode)
    file = io.BytesIO()
    image.save(file, image_format, **save_options)
    return file.getvalue()


def create_exif(orientation):
    """Create EXIF data that holds only an Orientation tag."""
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    return exif


def encode_heic(pixels):
    """Return a HEIC file of high quality."""
    import pillow_heif

    file = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(file, quality=98)
    return file.getvalue()


def encode_tiff(pixels, **options):
    """Return the file that `tifffile.imwrite` saves."""
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def create_dicom_dataset(**attributes):
    """Create a pydicom dataset from element keywords."""
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return dataset


def encode_dicom(pixels, bits_stored=12, has_file_meta=True, is_implicit=True, **attributes):
    """Return a MONOCHROME2 DICOM file of `pixels`, which have shape (H, W, 1) or (frames, H, W, 1)."""
    dataset = create_dicom_dataset(SOPClassUID=pydicom.uid.SecondaryCaptureImageStorage)
    dataset.set_pixel_data(pixels[..., 0], "MONOCHROME2", bits_stored)
    dataset.update(attributes)
    del dataset.file_meta
    file = io.BytesIO()
    dataset.save_as(file, implicit_vr=is_implicit, little_endian=True, enforce_file_format=has_file_meta)
    return file.getvalue()
