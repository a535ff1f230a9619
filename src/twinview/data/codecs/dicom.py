"""DICOM: the first frame, through pydicom's grayscale pipeline (PS3.4 N.2.1): modality LUT, VOI LUT, inversion."""

from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from twinview.data.codecs.array_utils import DecodedImage, validate_image_size, wrap_pixels
from twinview.errors import TwinviewError, require_extra
from twinview.utils.typing import Array

# The preamble or, in a file without one, the first element of group 0002 or 0008.
DICOM_SIGNATURE = rb".{128}DICM|\x02\0[\0\x01]\0(?:UL|OB)|\x08\0[\0\x05\x08\x16]\0(?:UL|CS|UI|.\0\0\0)"
# Their values are measurements that do not scale with BitsStored, such as Hounsfield units or counts.
QUANTITATIVE_MODALITIES = {"CT", "MR", "NM", "PT", "RTDOSE"}
# Their values have no unit, and their range depends on the detector.
RADIOGRAPHY_MODALITIES = {"CR", "DX", "IO", "MG", "PX", "RF", "RG", "XA"}
# A DICOM lookup table has at most this many entries, so this many input levels cover its whole output range.
MAX_LUT_ENTRIES = 1 << 16
UINT16_MAX = 65535
# The JPEG 2000 decoder inverts its color transform, and the JPEG decoder upsamples the chroma channels.
DECOMPRESSED_COLOR_SPACES = {"YBR_ICT": "RGB", "YBR_RCT": "RGB", "YBR_FULL_422": "YBR_FULL"}


def decode_dicom(file: BinaryIO) -> DecodedImage:
    """Decode the first frame of a DICOM file.

    Args:
        file: A binary file, positioned at its start. It needs neither a preamble nor file meta information.

    Returns:
        Measurements as float32 in the modality's units, with NaN for padding. Other data of more than 8 bits as
        uint16, scaled to the full range and with padding masked. 8-bit data without a rescale as uint8.

    Raises:
        TwinviewError: If the `dicom` extra is not installed, the file has no image, or the image is too large.
    """
    with require_extra("dicom", "Reading DICOM"):
        import pydicom
        from pydicom.pixels.processing import apply_color_lut
        from pydicom.pixels.utils import pixel_array

    dataset = pydicom.dcmread(file, force=True)
    if "Rows" not in dataset:
        raise TwinviewError("a DICOM file without an image (it has no Rows element)")
    validate_image_size(dataset.Columns, dataset.Rows)
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    _set_transfer_syntax(dataset)
    _merge_functional_groups(dataset)
    _decompress_first_frame(dataset, frame_count)
    stored_values = pixel_array(dataset, index=0)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        decoded = wrap_pixels(apply_color_lut(stored_values, dataset))
    else:
        decoded = _transform_stored_values(np.atleast_3d(stored_values), dataset)
    return decoded._replace(frame_count=frame_count)


def _set_transfer_syntax(dataset: Any) -> None:
    """Give a file without file meta information the transfer syntax that pydicom parsed it with."""
    from pydicom import uid

    if not dataset.file_meta.get("TransferSyntaxUID"):
        is_implicit, is_little_endian = dataset.original_encoding
        explicit_syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit_syntax


def _merge_functional_groups(dataset: Any) -> None:
    """Copy the first frame's rescale and VOI window of an enhanced file to the top level, where pydicom reads them."""
    for groups_keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        if groups := dataset.get(groups_keyword):
            for keyword in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                if items := groups[0].get(keyword):
                    dataset.update(items[0])


def _decompress_first_frame(dataset: Any, frame_count: int) -> None:
    """Replace the pixel data by its first frame, for the transfer syntaxes that pydicom needs more plugins for."""
    import imagecodecs
    from pydicom import encaps, uid

    def decode_jpeg(frame: bytes) -> Array:
        # Equal input and output color spaces return the samples as they are stored, and pydicom converts them.
        color_space = "RGB" if dataset.SamplesPerPixel == 3 else None
        return np.asarray(imagecodecs.jpeg8_decode(frame, colorspace=color_space, outcolorspace=color_space))

    decoders: dict[str, Any] = {
        **dict.fromkeys((uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1), decode_jpeg),
        **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
        **dict.fromkeys(uid.JPEG2000TransferSyntaxes, imagecodecs.jpeg2k_decode),
    }
    decode_frame = decoders.get(dataset.file_meta.get("TransferSyntaxUID"))
    if decode_frame is None:
        return
    pixels = decode_frame(encaps.get_frame(dataset.PixelData, 0, number_of_frames=frame_count))
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.PixelData = pixels.astype(f"<u{dataset.BitsAllocated // 8}").tobytes()
    dataset.NumberOfFrames = 1
    dataset.PlanarConfiguration = 0
    interpretation = dataset.PhotometricInterpretation
    dataset.PhotometricInterpretation = DECOMPRESSED_COLOR_SPACES.get(interpretation, interpretation)


def _transform_stored_values(stored_values: Array, dataset: Any) -> DecodedImage:
    """Apply the grayscale pipeline to `stored_values` (H, W, C), as far as the modality calls for."""
    from pydicom.pixels.processing import apply_modality_lut

    if stored_values.dtype.kind == "f":  # FloatPixelData has no BitsStored and is always MONOCHROME2.
        return wrap_pixels(apply_modality_lut(stored_values, dataset).astype(np.float32))
    if dataset.get("RescaleSlope") is None or dataset.get("RescaleIntercept") is None:
        dataset.pop("RescaleSlope", None)  # pydicom fails on an element that is present but empty.
    is_signed = bool(dataset.PixelRepresentation)
    level_count = 1 << dataset.BitsStored
    min_level = -level_count // 2 if is_signed else 0
    levels = np.linspace(min_level, min_level + level_count - 1, min(level_count, MAX_LUT_ENTRIES), dtype=np.int64)
    modality_levels = apply_modality_lut(levels, dataset)
    has_rescale = not np.array_equal(modality_levels, levels)
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
    if stored_values.dtype == np.uint8 and not has_rescale:
        return wrap_pixels(level_count - 1 - stored_values if is_inverted else stored_values)

    rescaled_values = apply_modality_lut(stored_values, dataset)
    is_padding = _find_padding(stored_values, dataset)
    # The dtype is the same with and without a rescale, so that all scans of a dataset share one intensity window.
    modality_values = rescaled_values.astype(np.float32)
    if is_inverted:
        modality_values = float(modality_levels.min()) + float(modality_levels.max()) - modality_values
    modality_values[is_padding] = np.nan
    modality = dataset.get("Modality")
    if modality not in RADIOGRAPHY_MODALITIES and (modality in QUANTITATIVE_MODALITIES or has_rescale or is_signed):
        return wrap_pixels(modality_values)

    brightness = _apply_voi(rescaled_values, modality_levels, dataset)
    if is_inverted:
        brightness = 1 - brightness
    pixels = (brightness * UINT16_MAX).round().astype(np.uint16)
    if is_padding.any():
        pixels = np.ma.masked_where(is_padding, pixels, copy=False)
    return wrap_pixels(pixels)._replace(modality_values=modality_values)


def _apply_voi(values: Array, modality_levels: Array, dataset: Any) -> Array:
    """Scale `values` to [0, 1] by the VOI LUT or window. Without either, use the range of `modality_levels`."""
    from pydicom.pixels.processing import apply_voi_lut

    output_levels = modality_levels
    if lookup_tables := dataset.get("VOILUTSequence"):
        lookup_tables[0].LUTDescriptor[2] = 16  # With 8 bits per entry, pydicom's indices overflow.
        output_levels = apply_voi_lut(modality_levels.astype(np.int64), dataset)
        values = apply_voi_lut(values.astype(np.int64), dataset)
    else:
        with suppress(ValueError):  # An invalid window, such as WindowWidth=0, leaves the stored values usable.
            values = apply_voi_lut(values, dataset)
    low = float(output_levels.min())
    high = float(output_levels.max())
    return np.clip((values.astype(np.float32) - low) / (high - low), 0, 1)


def _find_padding(stored_values: Array, dataset: Any) -> NDArray[np.bool]:
    """Return a mask of the values from PixelPaddingValue to PixelPaddingRangeLimit (PS3.3 C.7.5.1.1.2)."""
    elements = [dataset.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    # Some encoders store a negative limit with the unsigned VR. The cast restores its sign.
    limits = np.array([limit for limit in elements if isinstance(limit, int)]).astype(stored_values.dtype)
    if not len(limits):
        return np.zeros(stored_values.shape, bool)
    return np.asarray((limits.min() <= stored_values) & (stored_values <= limits.max()))
