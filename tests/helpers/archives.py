"""Zip and tar files for testing the readers, written by the standard library."""

import io
import tarfile
import zipfile

import numpy as np
from helpers.image_encoding import encode_with_pillow
from helpers.synthetic_data import create_smooth_image

from twinview.data.decoded_dataset import load_decoded_dataset
from twinview.data.factory import load_dataset
from twinview.data.preprocessing import Preprocessing

PREPROCESSING = Preprocessing(height=8, width=8, num_channels=3)


def encode_image(seed):
    """Return a PNG file whose content is distinct for each seed."""
    return encode_with_pillow(create_smooth_image(seed), "PNG")


def create_members(*names):
    """Map each name to a distinct image."""
    return {name: encode_image(seed) for seed, name in enumerate(names)}


def write_files(root, members):
    """Write a mapping from names to bytes as loose files, and return `root`."""
    for name, content in members.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def write_archive(path, members, compression=zipfile.ZIP_DEFLATED, tar_format=tarfile.PAX_FORMAT):
    """Write a mapping or a list of names with bytes as the archive that the suffix indicates, and return `path`."""
    items = members.items() if isinstance(members, dict) else members
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", compression) as archive:
            for name, content in items:
                archive.writestr(name, content)
        return path
    with tarfile.open(path, f"w:{path.suffix[1:].removeprefix('tar')}", format=tar_format) as archive:
        for name, content in items:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def decode_source(data, **options):
    """List and decode a source."""
    return load_decoded_dataset(load_dataset(data), PREPROCESSING, **options)


def assert_same_images(decoded, expected):
    """Check the content hashes, pixels and annotations of two decoded datasets."""
    np.testing.assert_array_equal(decoded.hashes, expected.hashes)
    indices = np.arange(len(expected))
    np.testing.assert_array_equal(decoded[indices], expected[indices])
    for name in ("labels", "splits", "groups"):
        assert getattr(decoded.images, name) == getattr(expected.images, name)
