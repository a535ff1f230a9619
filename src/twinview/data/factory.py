"""The entry point for reading data: selects the reader for any supported source of images."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from twinview.data.codecs.registry import has_image_suffix
from twinview.data.codecs.video import has_video_suffix
from twinview.data.image_dataset import ImageDataset
from twinview.data.readers.archives import read_archive_shards
from twinview.data.readers.columns import ColumnSelection, MissingColumnError
from twinview.data.readers.directory import read_directory
from twinview.data.readers.file_listing import has_image_signature
from twinview.data.readers.in_memory import read_in_memory_dataset
from twinview.data.readers.manifest import MANIFEST_SUFFIXES, read_manifest, read_parquet
from twinview.data.readers.options import ReadOptions
from twinview.data.readers.regions import apply_regions
from twinview.data.readers.shard_set import ShardSet, expand_shard_pattern, find_directory_shards, has_shard_suffix
from twinview.data.readers.torchvision_datasets import ARCHIVE_FILENAMES, read_named_dataset
from twinview.data.samples import split_fragment
from twinview.data.storage.files import StorageError
from twinview.data.storage.locations import Location, VirtualPath, parse_location, split_filename
from twinview.data.storage.remote import clear_remote_metadata
from twinview.data.storage.resolver import resolve_file
from twinview.data.storage.urls import is_url, register_url
from twinview.errors import TwinviewError, format_parameter, format_suggestions
from twinview.utils.typing import PathLike

# The path or URL of a directory, archive, manifest or image; a pattern of shards; a benchmark's name; a list of paths
# or images; an array; a pandas Series or DataFrame; or a map-style dataset.
DataSource = Any


def load_dataset(
    data: DataSource,
    classes: PathLike | None = None,
    *,
    path_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    annotations: PathLike | None = None,
    fps: float | None = None,
) -> ImageDataset:
    """List the images of a source with their labels, splits and groups.

    Args:
        data: Any supported source of images. An `ImageDataset` is not read again.
        classes: A text file with one class to keep on each line, as ImageNet-100 is defined.
        path_column: The manifest column or dataset key that holds the image. A source without columns ignores it.
        label_column: The column or key that holds the label, or several one-hot columns.
        annotations: The bounding boxes of the images. Each box is then one sample.
        fps: The number of frames to read from each second of a video.

    Returns:
        The dataset. Labels that cannot be used as classes raise no error here, but set its `label_error`.

    Raises:
        TwinviewError: If `data` or `classes` cannot be read, or a named column or class does not exist.
    """
    label_columns = (label_column,) if isinstance(label_column, str) else tuple(label_column or ())
    dataset = _read_source(data, ReadOptions(ColumnSelection(path_column, label_columns), annotations, fps))
    return dataset if classes is None else _select_classes(dataset, classes)


def load_unlabeled_dataset(
    data: DataSource, path_column: str | None, annotations: PathLike | Location | None = None, fps: float | None = None
) -> ImageDataset:
    """List the images of a command's secondary source, ignoring its label columns so that they cannot cause an error.

    Args:
        data: Any supported source of images.
        path_column: The path column, if `data` has one of this name. It may have been named for the primary source.
        annotations: The bounding boxes of the images. Each box is then one sample.
        fps: The number of frames to read from each second of a video.

    Returns:
        The dataset, with its splits and groups.

    Raises:
        TwinviewError: If `data` cannot be read.
    """
    try:
        return _read_source(data, ReadOptions(ColumnSelection(path_column, ignores_labels=True), annotations, fps))
    except MissingColumnError:
        if path_column is None:
            raise
    return _read_source(data, ReadOptions(ColumnSelection(ignores_labels=True), annotations, fps))


def read_class_list(path: PathLike) -> list[str]:
    """Read a text file with one class on each line.

    Args:
        path: The value of the parameter `classes`.

    Returns:
        The distinct classes, in the order of the file.

    Raises:
        TwinviewError: If the file cannot be read or is empty.
    """
    location = parse_location(path)
    argument = format_parameter("classes", location)
    try:
        lines = location.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise TwinviewError(f"Cannot read the class list {argument}: {error}") from error
    classes = list(dict.fromkeys(filter(None, map(str.strip, lines))))
    if not classes:
        raise TwinviewError(f"The class list {argument} is empty.")
    return classes


def find_shards(data: DataSource) -> ShardSet | None:
    """Find the archives or Parquet files that a source consists of, without opening them.

    Args:
        data: Any supported source of images.

    Returns:
        The shards, of which `load_dataset` can read any subset; or None if `data` is another kind of source.

    Raises:
        TwinviewError: If `data` is a pattern that matches no shard, or that names a missing one.
    """
    if isinstance(data, ShardSet):
        return data
    if _is_shard_list(data):
        return ShardSet.from_list(data)
    if not isinstance(data, str | os.PathLike | VirtualPath) or data == "":
        return None
    clear_remote_metadata()
    return _find_location_shards(parse_location(data))


def source_exists(source: str | Location) -> bool:
    """Check that a recorded source can still be read.

    Args:
        source: The `source_path` of a dataset.

    Returns:
        Whether it is a directory, a file, or a pattern whose shards exist.

    Raises:
        StorageError: If the network fails.
    """
    try:
        return find_shards(source) is not None or parse_location(source).exists()
    except StorageError:
        raise
    except TwinviewError:
        return False


def _is_shard_list(data: DataSource) -> bool:
    if not (isinstance(data, list | tuple) and data):
        return False
    paths = (register_url(os.fspath(item)) if isinstance(item, str | os.PathLike) else "" for item in data)
    return all(has_shard_suffix(path) and not split_fragment(path)[1] for path in paths)


def _find_location_shards(location: Location) -> ShardSet | None:
    """An existing path takes precedence over a pattern. A URL with a wildcard is not tried, since servers reject it."""
    is_pattern_url = is_url(str(location)) and has_shard_suffix(str(location))
    if is_pattern_url and (shards := expand_shard_pattern(location)):
        return shards
    if location.is_file():
        return ShardSet.from_file(location) if has_shard_suffix(location.name) else None
    return find_directory_shards(location) if location.is_dir() else expand_shard_pattern(location)


def _read_source(data: DataSource, options: ReadOptions) -> ImageDataset:
    if isinstance(data, ImageDataset) and options.annotations is None and options.fps is None:
        return data
    dataset = data if isinstance(data, ImageDataset) else _list_images(data, options)
    return apply_regions(dataset, options.annotations, options.fps)


def _list_images(data: DataSource, options: ReadOptions) -> ImageDataset:
    if isinstance(data, ShardSet):
        return _read_shards(data, options, is_subset=True)
    clear_remote_metadata()
    if isinstance(data, str | os.PathLike | VirtualPath):
        return _read_location_or_name(data, options)
    if _is_shard_list(data):
        return _read_shards(ShardSet.from_list(data), options)
    dataset = read_in_memory_dataset(data, options.columns)
    if dataset.is_in_memory or dataset.root:
        return dataset
    return replace(dataset, paths=list(map(register_url, dataset.paths)))


def _read_location_or_name(data: PathLike | VirtualPath, options: ReadOptions) -> ImageDataset:
    """Read a directory, a file, a pattern or a benchmark. An existing path takes precedence over a benchmark."""
    source = register_url(str(data) if isinstance(data, VirtualPath) else os.fspath(data))
    if source:  # An empty string would otherwise mean the working directory.
        location = parse_location(source)
        if shards := _find_location_shards(location):
            return _read_shards(shards, options)
        if location.is_file():
            return _read_file(source, location, options.columns)
        if location.is_dir():
            return read_directory(location, options)
        if split_fragment(source)[1]:  # One box, frame or row.
            return ImageDataset.from_paths(source, [source], is_explicit_list=True)
    if source in ARCHIVE_FILENAMES:
        options.columns.reject_label_columns(source)
        return read_named_dataset(source)
    hint = format_suggestions(source, ARCHIVE_FILENAMES)
    if not hint:
        hint = (
            " Pass a directory or archive of images, a CSV manifest or a benchmark's name "
            f"({', '.join(ARCHIVE_FILENAMES)})."
        )
    raise TwinviewError(f"There is no directory or file {source!r}.{hint}")


def _read_shards(shards: ShardSet, options: ReadOptions, is_subset: bool = False) -> ImageDataset:
    if shards.is_parquet:
        return read_parquet(shards, options.columns, is_subset)
    return read_archive_shards(shards, options, is_subset)


def _read_file(source: str, path: Location, columns: ColumnSelection) -> ImageDataset:
    if path.suffix.lower() in MANIFEST_SUFFIXES:
        return read_manifest(path, columns)
    columns.reject_label_columns(source)
    if not (has_image_suffix(path.name) or has_video_suffix(path.name) or has_image_signature(resolve_file(str(path)))):
        raise TwinviewError(
            f"{source} is not a directory, an image, a zip or tar file, or a manifest "
            f"({', '.join(MANIFEST_SUFFIXES)}). If it is another archive, extract it. If it is a table, save it as CSV."
        )
    root, filename = split_filename(path)
    return ImageDataset.from_paths(source, [filename], root=root, source_path=path.resolve(), is_explicit_list=True)


def _select_classes(dataset: ImageDataset, class_list_path: PathLike) -> ImageDataset:
    """Keep the images of the listed classes. The list also confirms the labels, so it clears `label_error`."""
    classes = set(read_class_list(class_list_path))
    if unknown_classes := classes.difference(dataset.labels):
        argument = format_parameter("classes", parse_location(class_list_path))
        raise TwinviewError(f"{argument} lists {min(unknown_classes)!r}, which is not a class of {dataset.name}.")
    subset = dataset.select_subset(index for index, label in enumerate(dataset.labels) if label in classes)
    return replace(subset, label_error=None)
