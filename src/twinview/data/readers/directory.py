"""Reader for a directory of images, which may be an archive or at a URL."""

import mimetypes
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from twinview.data.codecs.registry import IMAGE_SUFFIXES, get_suffix
from twinview.data.image_dataset import ImageDataset
from twinview.data.readers.annotations.formats import warn_about_unused_annotations
from twinview.data.readers.directory_layout import parse_layout
from twinview.data.readers.file_listing import find_archive_index, list_files
from twinview.data.readers.mask_detection import find_masks
from twinview.data.readers.metadata_files import METADATA_FILENAMES, apply_metadata_files
from twinview.data.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from twinview.data.readers.video import select_video_paths
from twinview.data.storage.locations import Location
from twinview.data.storage.resolver import resolve_file
from twinview.errors import TwinviewError
from twinview.utils.logging import logger
from twinview.utils.output_file import find_registered_outputs
from twinview.utils.text import format_count

# Files with these extensions, or with a text or audio MIME type, are not images and are skipped without a warning.
NON_IMAGE_SUFFIXES = {
    "",
    *(".json", ".jsonl", ".xml", ".yaml", ".yml", ".toml", ".ini", ".xmp", ".tfw", ".prj", ".cls"),  # Metadata
    *(".md", ".rst", ".ipynb", ".log"),  # Documents
    *(".xlsx", ".parquet", ".db", ".cache"),  # Tables
    *(".npz", ".safetensors", ".onnx", ".pt", ".pth"),  # Embeddings and models
}
# The warning about unsupported files counts this many of the most frequent extensions, to fit on one line.
MAX_LISTED_SUFFIX_COUNT = 8


def read_directory(root: Location, options: ReadOptions = DEFAULT_READ_OPTIONS) -> ImageDataset:
    """List the images in a directory tree with the annotations of its subdirectory names and metadata files.

    Segmentation masks, twinview's own outputs and files of unsupported formats are listed in `excluded_files`.

    Args:
        root: The directory or archive, as the user passed it.
        options: The options that the user set.

    Returns:
        The images, sorted by path.

    Raises:
        TwinviewError: If the tree contains no image.
    """
    listing = list_files(root)
    dataset = collect_images(str(root), root, listing, report_archive_problems(root), options)
    dataset = apply_layout(dataset, [path.rpartition("/")[0] for path in dataset.paths])
    return apply_metadata(dataset, listing[1], options)


def collect_images(
    name: str,
    root: Location,
    listing: tuple[list[str], list[str]],
    excluded_files: Mapping[str, str],
    options: ReadOptions,
) -> ImageDataset:
    """Build an unlabeled dataset from a listing, without segmentation masks and twinview's own outputs.

    Args:
        name: How messages refer to the dataset.
        root: The directory or archive that was listed.
        listing: The images and the other files, relative to `root`. Others that could be images are reported.
        excluded_files: The reason for each file that the listing omits.
        options: The options that the user set.

    Returns:
        The images, in the same order.

    Raises:
        TwinviewError: If there is no image.
    """
    image_paths, other_paths = select_video_paths(root, *listing, options.fps)
    if options.annotations is None:
        warn_about_unused_annotations(root, other_paths)
    unsupported_paths = list(filter(_can_be_image, other_paths))
    if not image_paths:
        message = f"Found no images in {name} or its subdirectories"
        if unsupported_paths:
            message += f", only {_format_suffix_counts(unsupported_paths)}"
        raise TwinviewError(f"{message}. The supported extensions are {' '.join(sorted(IMAGE_SUFFIXES))}")
    if unsupported_paths:
        logger.warning(
            f"Skipped {format_count(len(unsupported_paths), 'file')} of an unsupported format in {name}: "
            f"{_format_suffix_counts(unsupported_paths)}."
        )

    real_root = root.resolve()
    dataset = ImageDataset.from_paths(
        name,
        image_paths,
        root=real_root,
        source_path=real_root,
        excluded_files={**excluded_files, **dict.fromkeys(unsupported_paths, "unsupported file format")},
    )
    return _exclude_derived_images(dataset)


def apply_layout(dataset: ImageDataset, directories: list[str]) -> ImageDataset:
    """Assign the labels and splits that directory names imply.

    Args:
        dataset: The images.
        directories: The directory of each image, relative to the dataset's root.

    Returns:
        The same images with their annotations.
    """
    layout = parse_layout(set(directories), dataset.name)
    dataset = replace(
        dataset,
        labels=list(map(layout.labels.get, directories)),
        splits=list(map(layout.splits.get, directories)),
        label_error=layout.label_error,
    )
    return _remove_nested_copy_labels(dataset) if layout.labels else dataset


def has_metadata_file(paths: Iterable[str]) -> bool:
    """Check a listing for a metadata file.

    Args:
        paths: The files that are not images.

    Returns:
        Whether one of them has a name in `METADATA_FILENAMES`.
    """
    return any(path.rpartition("/")[2].lower() in METADATA_FILENAMES for path in paths)


def apply_metadata(dataset: ImageDataset, other_paths: Iterable[str], options: ReadOptions) -> ImageDataset:
    """Apply the metadata files among a dataset's images, unless the user has passed box annotations.

    Args:
        dataset: The images, labeled by their layout.
        other_paths: The other files of the listing.
        options: The options that the user set.

    Returns:
        The same images.

    Raises:
        TwinviewError: If a label column is named that no metadata file has.
    """
    if options.annotations is not None:  # A table next to them lists boxes, so it would give an image several labels.
        return dataset
    if has_metadata_file(other_paths):  # Looking for one at a URL costs requests, which the server may deny.
        return apply_metadata_files(dataset, options.columns)
    options.columns.reject_label_columns(f"the directory {dataset.name}")
    return dataset


def report_archive_problems(root: Location) -> dict[str, str]:
    """Warn about what is missing from the listing of an archive.

    Args:
        root: A directory, for which there is nothing to report, or an archive.

    Returns:
        The reason for each omission, by its path relative to `root`. "." is the archive itself.
    """
    index, _ = find_archive_index(root)
    if index is None:
        return {}
    reasons = dict.fromkeys(index.outside_names, "the path leads outside the archive")
    if reasons:
        logger.warning(
            f"Skipped {format_count(len(reasons), 'member')} whose path leads outside {index.archive.name}, "
            f"such as {min(reasons)}."
        )
    if index.damage:
        reasons["."] = f"members of the archive may be missing, because {index.damage}"
        logger.warning(f"Members of {index.archive.name} may be missing, because {index.damage}.")
    return reasons


def _can_be_image(path: str) -> bool:
    suffix = get_suffix(path.rpartition("/")[2])
    mime_type = mimetypes.types_map.get(suffix, "")
    return suffix not in NON_IMAGE_SUFFIXES and not mime_type.startswith(("text/", "audio/"))


def _format_suffix_counts(paths: Iterable[str]) -> str:
    suffix_counts = Counter(map(get_suffix, paths)).most_common(MAX_LISTED_SUFFIX_COUNT)
    return ", ".join(f"{suffix} ({count:,})" for suffix, count in suffix_counts)


def _exclude_derived_images(dataset: ImageDataset) -> ImageDataset:
    """Move segmentation masks and twinview's own outputs to `excluded_files`."""
    mask_paths = find_masks(dataset)
    if mask_paths:
        logger.warning(
            f"Skipped {format_count(len(mask_paths), 'segmentation mask')} in {dataset.name}, "
            f"such as {min(mask_paths)}."
        )
    reasons = dict.fromkeys(mask_paths, "segmentation mask of another image")
    if isinstance(dataset.root, Path):
        reasons |= dict.fromkeys(find_registered_outputs(dataset.root, dataset.paths), "output of a twinview command")
    if not reasons:
        return dataset
    subset = dataset.select_subset(index for index, path in enumerate(dataset.paths) if path not in reasons)
    if len(subset) == 0:
        raise TwinviewError(
            f"Found no images in {dataset.name} or its subdirectories, except twinview's own outputs, "
            f"such as {min(reasons)}."
        )
    return replace(subset, excluded_files={**dataset.excluded_files, **reasons})


def _remove_nested_copy_labels(dataset: ImageDataset) -> ImageDataset:
    """Remove the label of NAME/cat/1.png if cat/1.png has the same content, so that the label counts once."""
    original_indices: dict[tuple[str | None, str], int] = {}
    labels = list(dataset.labels)
    copy_paths = []
    for index in sorted(range(len(dataset)), key=lambda index: dataset.paths[index].count("/")):
        _, class_directory, subpath = f"/{dataset.paths[index]}".partition(f"/{labels[index]}/")
        if not class_directory or labels[index] is None:
            continue
        original_index = original_indices.setdefault((dataset.splits[index], class_directory + subpath), index)
        if original_index == index:
            continue
        with suppress(OSError):  # An unreadable file is reported when it is decoded.
            if _read_file(dataset, original_index) == _read_file(dataset, index):
                labels[index] = None
                copy_paths.append(dataset.paths[index])
    if copy_paths:
        logger.warning(
            f"Treating {format_count(len(copy_paths), 'image')} in a nested copy of {dataset.name} as unlabeled, "
            f"such as {copy_paths[0]}."
        )
    return replace(dataset, labels=labels)


def _read_file(dataset: ImageDataset, index: int) -> bytes:
    return resolve_file(dataset.get_location(index)).read_bytes()
