"""Reader for Python objects: a list, an array, a tensor, a table or a map-style dataset."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from twinview.data.codecs.array_utils import MAX_COLOR_CHANNELS, MAX_MULTISPECTRAL_CHANNELS
from twinview.data.image_dataset import ImageDataset, LazySubset
from twinview.data.readers.columns import (
    IMAGE_KEYS,
    LABEL_KEYS,
    ColumnSelection,
    MissingColumnError,
    create_image_key_error,
    format_columns,
)
from twinview.data.readers.data_frames import (
    is_image_object,
    is_instance_of,
    list_series_values,
    read_data_frame,
    read_hugging_face_dataset,
    unwrap_image,
)
from twinview.data.readers.label_parsing import assign_class_names, assign_labels, format_cell
from twinview.errors import TwinviewError, format_parameter
from twinview.utils.csv_io import RowLocations

DATASET_NAME = "the given images"


def read_in_memory_dataset(data: Any, columns: ColumnSelection) -> ImageDataset:
    """List the images in a Python object, without copying them.

    Args:
        data: One image, a pandas, Polars or Arrow table, a Series, a Hugging Face dataset, or a sequence. Each item of
            a sequence is an image, a path, an (image, label) pair or a dict.
        columns: The columns or dict keys that the user named.

    Returns:
        The images in row order. If every item is a path, the dataset consists of those files.

    Raises:
        TwinviewError: If `data` is empty or of an unsupported type, or its images or a named key cannot be identified.
    """
    if is_instance_of(data, "polars", "LazyFrame"):
        data = data.collect()
    if is_instance_of(data, "pyarrow", "Table") or any(
        is_instance_of(data, library, "DataFrame") for library in ("pandas", "polars")
    ):
        return read_data_frame(data, columns)
    if any(is_instance_of(data, "datasets", name) for name in ("Dataset", "DatasetDict")):
        dataset = read_hugging_face_dataset(data, columns)
        if dataset is not None:
            return dataset
    # A pandas Series is subscripted by its index, which is not the row order after a shuffle or a filter.
    if any(is_instance_of(data, library, "Series") for library in ("pandas", "polars")):
        data = list_series_values(data)
    if _is_single_image(data):
        data = [data]
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")) or isinstance(data, dict):
        raise TwinviewError(
            f"Cannot read images from an object of type {type(data).__name__}. "
            "Pass a path, a list, an array or a map-style dataset."
        )
    if len(data) == 0:
        raise TwinviewError(f"The {type(data).__name__} of images is empty.")
    return _read_sequence(data, columns)


def _read_sequence(data: Any, columns: ColumnSelection) -> ImageDataset:
    indices = range(len(data))
    first_item = unwrap_image(data[0])
    image_key, label_key = _select_keys(first_item, columns)
    sources = LazySubset(
        lambda index: unwrap_image(data[index] if image_key is None else data[index][image_key]), indices
    )
    if all(isinstance(source, str | os.PathLike) for source in sources):
        dataset = ImageDataset.from_paths(DATASET_NAME, list(map(os.fspath, sources)), is_explicit_list=True)
    else:
        identifiers = list(map(str, indices))
        dataset = ImageDataset.from_paths(DATASET_NAME, identifiers, in_memory_images=sources, is_explicit_list=True)

    if label_key is not None:
        labels = [_convert_label(data[index][label_key]) for index in indices]
        return _assign_labels(dataset, labels, _get_class_names(data, label_key))
    if isinstance(first_item, Mapping) and (other_keys := [key for key in first_item if key != image_key]):
        label_error = (
            f"None of the keys {format_columns(other_keys)} is recognized as the label. "
            f"Select one with {format_parameter('label_column')}."
        )
        return replace(dataset, label_error=label_error)
    return dataset


def _is_single_image(data: Any) -> bool:
    """Distinguish one image from a sequence of images, or raise if a 3-D array could be either."""
    shape = tuple(getattr(data, "shape", ())) if hasattr(data, "dtype") else ()
    if len(shape) != 3:
        return isinstance(data, Image.Image | bytes) or len(shape) == 2
    first, middle, last = shape
    # Tensors are (C, H, W) by convention. NumPy has no such convention.
    is_rgb_tensor = first == 3 and hasattr(data, "detach")
    can_be_channels_last = last <= MAX_MULTISPECTRAL_CHANNELS
    is_square_multispectral = can_be_channels_last and first == middle != last
    if last <= MAX_COLOR_CHANNELS or is_rgb_tensor or is_square_multispectral:
        return True
    if first == 3 or (middle != last and (can_be_channels_last or first == middle)):
        raise TwinviewError(
            f"The channel axis of an array of shape {shape} is ambiguous: it could be one image with several channels "
            f"or {first:,} grayscale images. Pass `[array]` for one image, or `list(array)` for a batch."
        )
    return False


def _select_keys(item: Any, columns: ColumnSelection) -> tuple[Any, Any]:
    """Select the subscripts of an item's image and label. None means that it is the image, or has no label."""
    if isinstance(item, Mapping):
        return _select_image_key(item, columns), _select_label_key(item, columns)
    columns.reject_label_columns(DATASET_NAME)
    if not isinstance(item, tuple | list):
        return None, None
    has_scalar_label = len(item) > 1 and np.ndim(item[1]) == 0
    return 0, (1 if has_scalar_label else None)


def _select_image_key(item: Mapping[Any, Any], columns: ColumnSelection) -> Any:
    if columns.path is not None:
        _require_key(item, "path_column", columns.path)
        return columns.path
    for key in IMAGE_KEYS:
        if key in item:
            return key
    pixel_keys = [key for key, value in item.items() if is_image_object(unwrap_image(value))]
    if len(pixel_keys) != 1:
        raise create_image_key_error(list(item))
    return pixel_keys[0]


def _select_label_key(item: Mapping[Any, Any], columns: ColumnSelection) -> Any:
    if len(columns.labels) > 1:
        raise TwinviewError(f"A dataset of dicts has one label key; got {columns.format_label_argument()}.")
    if columns.labels:
        _require_key(item, "label_column", columns.labels[0])
        return columns.labels[0]
    # A value with more dimensions is a segmentation mask.
    return next((key for key in LABEL_KEYS if key in item and getattr(item[key], "ndim", 0) <= 1), None)


def _require_key(item: Mapping[Any, Any], parameter: str, key: str) -> None:
    if key not in item:
        raise MissingColumnError(
            f"{format_parameter(parameter, key)} is not a key of the dataset's items, "
            f"whose keys are {format_columns(list(item))}."
        )


def _convert_label(value: Any) -> str:
    """Convert a label to the text that a manifest would contain. A dict, such as a detection target, is no label."""
    return "" if isinstance(value, Mapping) else format_cell(value)


def _get_class_names(data: Any, label_key: Any) -> dict[str, str]:
    """Get the class name of each integer label, as a Hugging Face or torchvision dataset declares it."""
    while hasattr(data, "indices") and hasattr(data, "dataset"):  # This unwraps torch.utils.data.Subset.
        data = data.dataset
    features = getattr(data, "features", None)
    if isinstance(features, Mapping):
        names: Sequence[str] = getattr(features.get(label_key), "names", ())
        return {str(index): name for index, name in enumerate(names)}
    if getattr(data, "target_transform", None) is None:
        return {str(index): str(name) for name, index in getattr(data, "class_to_idx", {}).items()}
    return {}


def _assign_labels(dataset: ImageDataset, labels: list[str], class_names: Mapping[str, str]) -> ImageDataset:
    """Label the images with the declared class names or, if those do not apply, by the rules for a manifest."""
    locations = RowLocations(DATASET_NAME, range(len(labels)), "row")
    # A wrapper or a transform may have replaced the labels that the names were declared for.
    if class_names and set(labels) <= {*class_names, "-1", ""}:
        return assign_class_names(dataset, locations, list(map(class_names.get, labels)))
    return assign_labels(dataset, labels, locations)
