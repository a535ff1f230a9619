import io

import imagecodecs
import numpy as np
import pydicom
import pytest
from helpers.image_encoding import create_dicom_dataset, decode_bytes, encode_dicom

from twinview.data.factory import load_dataset

RAMP = np.linspace(0, 1, 64).reshape(8, 8, 1)
STORED_VALUES = (RAMP * 4095).round().astype(np.uint16)
FRAME_ENCODERS = {
    "JPEGLosslessSV1": lambda frame: imagecodecs.jpeg8_encode(frame.view(np.uint16), lossless=True, bitspersample=16),
    "JPEGLSLossless": lambda frame: imagecodecs.jpegls_encode(frame.view(np.uint16)),
    "JPEG2000Lossless": lambda frame: imagecodecs.jpeg2k_encode(frame, reversible=True, codecformat="J2K"),
}


def create_lut(entries, bit_count):
    lut = pydicom.Dataset()
    lut.add_new("LUTDescriptor", "US", [len(entries), 0, bit_count])
    lut.add_new("LUTData", "OW", entries.astype("<u2").tobytes())
    return lut


def encode_compressed_dicom(pixels, syntax_name):
    dataset = pydicom.dcmread(io.BytesIO(encode_dicom(pixels, bits_stored=16)))
    syntax = getattr(pydicom.uid, syntax_name)
    if syntax_name in FRAME_ENCODERS:
        dataset.PixelData = pydicom.encaps.encapsulate([bytes(FRAME_ENCODERS[syntax_name](pixels[..., 0]))])
        dataset.file_meta.TransferSyntaxUID = syntax
    else:
        dataset.compress(syntax, generate_instance_uid=False)
    file = io.BytesIO()
    pydicom.dcmwrite(file, dataset)
    return file.getvalue()


@pytest.mark.parametrize("syntax_name", [*FRAME_ENCODERS, "RLELossless"])
@pytest.mark.parametrize("pixels", [STORED_VALUES, STORED_VALUES.astype(np.int16) - 1000], ids=["unsigned", "signed"])
def test_decode_dicom_decompresses_losslessly(syntax_name, pixels):
    np.testing.assert_array_equal(decode_bytes(encode_compressed_dicom(pixels, syntax_name)).pixels, pixels)


@pytest.mark.parametrize("keyword", ["SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"])
def test_decode_dicom_applies_enhanced_rescale(keyword):
    rescale = create_dicom_dataset(RescaleSlope=2, RescaleIntercept=-1024)
    group = create_dicom_dataset(PixelValueTransformationSequence=[rescale])
    frames = np.stack([STORED_VALUES, STORED_VALUES // 2])
    decoded = decode_bytes(encode_dicom(frames, Modality="CT", **{keyword: [group]}))
    np.testing.assert_array_equal(decoded.pixels, STORED_VALUES * 2.0 - 1024)


def test_decode_dicom_counts_frames():
    assert decode_bytes(encode_dicom(np.stack([STORED_VALUES] * 2))).frame_count == 2


@pytest.mark.parametrize("is_implicit", [True, False])
def test_decode_dicom_needs_no_file_meta_or_suffix(tmp_path, is_implicit):
    content = encode_dicom(STORED_VALUES, has_file_meta=False, is_implicit=is_implicit, Modality="MR")
    (tmp_path / "IM0001").write_bytes(content)
    np.testing.assert_array_equal(load_dataset(tmp_path).read_image(0).pixels, STORED_VALUES)


@pytest.mark.parametrize("bits_stored", [10, 14])
def test_decode_dicom_scales_radiograph_by_bit_depth(bits_stored):
    stored_values = (RAMP * (2**bits_stored - 1)).round().astype(np.uint16)
    pixels = decode_bytes(encode_dicom(stored_values, bits_stored, Modality="DX")).pixels
    np.testing.assert_allclose(pixels / 65535, RAMP, atol=1e-3)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"WindowCenter": 1024, "WindowWidth": 2048}, (2 * RAMP).clip(0, 1)),
        (
            {"WindowCenter": 1024, "WindowWidth": 2048, "PhotometricInterpretation": "MONOCHROME1"},
            1 - (2 * RAMP).clip(0, 1),
        ),
        ({"WindowCenter": 0, "WindowWidth": 0, "RescaleSlope": None, "RescaleIntercept": None}, RAMP),
        ({"VOILUTSequence": [create_lut(np.linspace(0, 1, 4096) ** 2 * 255, 8)]}, RAMP**2),
    ],
    ids=["window", "inverted", "invalid", "lut"],
)
def test_decode_dicom_applies_voi_to_radiograph(attributes, expected):
    pixels = decode_bytes(encode_dicom(STORED_VALUES, Modality="CR", **attributes)).pixels
    np.testing.assert_allclose(pixels / 65535, expected, atol=5e-3)


def test_decode_dicom_inverts_monochrome1_after_modality_lut():
    entries = (np.linspace(0, 1, 4096) ** 2 * 65535).round()
    content = encode_dicom(
        STORED_VALUES, PhotometricInterpretation="MONOCHROME1", ModalityLUTSequence=[create_lut(entries, 16)]
    )
    np.testing.assert_array_equal(decode_bytes(content).pixels, 65535 - entries[STORED_VALUES])


@pytest.mark.parametrize("modality", ["CT", "DX"])
def test_decode_dicom_marks_padding_range_as_missing(modality):
    content = encode_dicom(STORED_VALUES, Modality=modality, PixelPaddingValue=4095, PixelPaddingRangeLimit=3000)
    np.testing.assert_array_equal(np.ma.masked_invalid(decode_bytes(content).pixels).mask, STORED_VALUES >= 3000)
