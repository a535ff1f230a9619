"""The user's files on which an export is verified, and what they require of its usage code."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from twinview.data.codecs.registry import get_suffix
from twinview.data.decoded_dataset import DecodedDataset, load_decoded_dataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.intensity_window import MIN_MISSING_MAGNITUDE, get_bit_depth
from twinview.data.preprocessing import Preprocessing, convert_channels
from twinview.data.storage.files import LocalFile, StoredFile
from twinview.exporters.pillow_reader import read_image
from twinview.utils.sampling import sample_indices
from twinview.utils.typing import Array

CHECKED_FILE_COUNT = 32  # The usage code runs on one file at a time, so this bounds the duration of verification.


@dataclass(frozen=True)
class FileSample:
    """The files on which an export is verified.

    Attributes:
        decoded: The files, as `predict` decodes them.
        paths: Their paths. An image that is not a local file has a temporary one.
        example_path: The path that the usage code shows, or None if no image is a local file.
        dtypes: The pixel types of the files.
        no_data: By bit depth, the values that some file declares as missing and no file uses as data.
        is_readable_by_pillow: Whether `read_image` decodes every file to the same pixels as twinview.
    """

    decoded: DecodedDataset
    paths: list[str]
    example_path: str | None
    dtypes: set[np.dtype[np.generic]]
    no_data: dict[str, list[float]]
    is_readable_by_pillow: bool


def select_diverse_images(dataset: ImageDataset, max_count: int) -> ImageDataset:
    """Select a seeded sample of images in which every file extension is represented.

    Args:
        dataset: The images to select from.
        max_count: The size of the sample, if there are enough images.

    Returns:
        The sample, in the order of `dataset`.
    """
    indices_by_suffix = defaultdict(list)
    for index in sample_indices(len(dataset)).tolist():
        indices_by_suffix[get_suffix(Path(dataset.paths[index]).name)].append(index)
    interleaved = (index for group in zip_longest(*indices_by_suffix.values()) for index in group if index is not None)
    return dataset.select_subset(sorted(islice(interleaved, max_count)))


def create_file_sample(dataset: ImageDataset, preprocessing: Preprocessing, scratch_directory: Path) -> FileSample:
    """Decode and inspect up to `CHECKED_FILE_COUNT` images.

    Args:
        dataset: Readable images to select from.
        preprocessing: What the model applies to them.
        scratch_directory: Where the images that are not local files are saved, because the usage code reads files.

    Returns:
        The sample.
    """
    decoded = load_decoded_dataset(select_diverse_images(dataset, CHECKED_FILE_COUNT), preprocessing)
    dataset = decoded.images
    files = [dataset.get_file(index) for index in range(len(dataset))]
    paths = []
    dtypes = set()
    declared_values: dict[str, set[float]] = defaultdict(set)
    is_readable_by_pillow = True
    for index, image in enumerate(_decode_images(dataset)):
        paths.append(_create_local_file(files[index], image, scratch_directory / f"image-{index}"))
        dtypes.add(image.dtype)
        if np.ma.is_masked(image):
            declared_values[get_bit_depth(image)] |= _find_masked_values(image)
        is_readable_by_pillow = is_readable_by_pillow and _matches_pillow(paths[-1], image)
    return FileSample(
        decoded=decoded,
        paths=paths,
        example_path=next((file.name for file in files if isinstance(file, LocalFile)), None),
        dtypes=dtypes,
        no_data=_remove_values_in_use(declared_values, dataset),
        is_readable_by_pillow=is_readable_by_pillow,
    )


def _decode_images(dataset: ImageDataset) -> Iterator[Array]:
    """Decode one image at a time, since they are at full resolution."""
    return (dataset.read_image(index).pixels for index in range(len(dataset)))


def _find_masked_values(image: Array) -> set[float]:
    """Return the values under an image's mask, except those that every intensity window already treats as missing."""
    masked_values = np.unique(np.ma.getdata(image)[np.ma.getmaskarray(image)]).tolist()
    return {value for value in masked_values if abs(value) < MIN_MISSING_MAGNITUDE}


def _remove_values_in_use(declared_values: dict[str, set[float]], dataset: ImageDataset) -> dict[str, list[float]]:
    """Return the declared no-data values of each bit depth that no image of that bit depth uses as data."""
    if not declared_values:
        return {}
    unused_values = {bit_depth: set(values) for bit_depth, values in declared_values.items()}
    for image in _decode_images(dataset):
        candidates = unused_values.get(get_bit_depth(image), set())
        candidates -= {value for value in candidates if np.ma.filled(image == value, False).any()}
    return {bit_depth: sorted(values) for bit_depth, values in unused_values.items()}


def _create_local_file(file: StoredFile | None, image: Array, path_stem: Path) -> str:
    """Return the path of a sample's own file, of a copy of it, or of its pixels if it is only a part of a file."""
    if isinstance(file, LocalFile):
        return file.name
    if file is None:
        return str(_save_image(image, path_stem))
    path = path_stem.with_name(path_stem.name + get_suffix(Path(file.name).name))
    path.write_bytes(file.read_bytes())
    return str(path)


def _save_image(image: Array, path_stem: Path) -> Path:
    """Save an (H, W, C) image losslessly, and return its path."""
    if image.dtype == np.uint8 and image.shape[-1] in (1, 3):
        path = path_stem.with_suffix(".png")
        Image.fromarray(convert_channels(image, 3)).save(path, compress_level=1)
    else:
        path = path_stem.with_suffix(".tif")
        tifffile.imwrite(path, image.transpose(2, 0, 1), photometric="minisblack", metadata={"axes": "CYX"})
    return path


def _matches_pillow(path: str, image: Array) -> bool:
    try:
        return image.dtype == np.uint8 and np.array_equal(read_image(path), convert_channels(image, 3))
    except Exception:  # Pillow raises many kinds of exception on a format that it does not support.
        return False
