"""Manifests inside a directory: Hugging Face's `metadata.csv` and its variants, and Roboflow's `_classes.csv`."""

import re
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from twinview.data.class_names import find_unlabeled_markers, format_classes_hint
from twinview.data.image_dataset import ImageDataset
from twinview.data.label_format import LabelCell, RawLabels
from twinview.data.readers.columns import ColumnSelection, MissingColumnError
from twinview.data.readers.label_parsing import remove_markers, unify_spellings
from twinview.data.readers.manifest import read_manifest
from twinview.data.readers.status_column import exclude_images
from twinview.data.readers.table import validate_group_splits
from twinview.data.storage.files import StorageError
from twinview.data.storage.locations import Location, make_absolute, parse_location
from twinview.errors import TwinviewError
from twinview.utils.logging import logger
from twinview.utils.text import format_count

METADATA_FILENAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "_classes.csv")


@dataclass
class _Metadata:
    """The result of reading a dataset's metadata files."""

    # Each usable file, with the path prefix of the images that it applies to.
    manifests: list[tuple[str, ImageDataset]] = field(default_factory=list)
    # Why a file's labels cannot be used for any task.
    label_errors: list[str] = field(default_factory=list)
    # Why a file provides no labels, in which case the directory names apply.
    missing_label_reasons: list[str] = field(default_factory=list)


def apply_metadata_files(dataset: ImageDataset, columns: ColumnSelection) -> ImageDataset:
    """Override the annotations that directory names imply with those in metadata files.

    A file applies to the images in its directory and below it. One that cannot be read only sets `label_error`,
    unless `columns` names a column.

    Args:
        dataset: The images of a directory, labeled by its layout.
        columns: The columns that the user named.

    Returns:
        The same images, with the labels, splits and groups of the metadata files.

    Raises:
        TwinviewError: If a column is named, and a metadata file lacks it or cannot be read; or if a label column is
            named and there is no metadata file.
    """
    metadata_paths = _find_metadata_files(dataset)
    if not metadata_paths:
        columns.reject_label_columns(f"the directory {dataset.name}")
        return dataset
    metadata = _read_metadata_files(metadata_paths, columns)
    labeled_prefixes = tuple(prefix for prefix, manifest in metadata.manifests if manifest.has_manifest_labels)
    merged = _merge_manifests(dataset, metadata.manifests)
    try:
        if len(labeled_prefixes) > 1:
            merged = _unify_labels(merged)
        validate_group_splits(merged)
    except TwinviewError as error:
        metadata.label_errors.append(str(error))

    directory_classes = {
        label
        for path, label in zip(dataset.paths, dataset.labels, strict=True)
        if label and not path.startswith(labeled_prefixes)
    }
    label_error = _select_label_error(merged, metadata, directory_classes)
    return replace(merged, label_error=label_error, path_column=columns.path)


def _find_metadata_files(dataset: ImageDataset) -> list[tuple[str, Location]]:
    """List each metadata file with the path prefix of its directory, outermost first."""
    assert dataset.root is not None
    image_directories = map(PurePosixPath, {path.rpartition("/")[0] for path in dataset.paths})
    directories = {ancestor for directory in image_directories for ancestor in (directory, *directory.parents)}
    metadata_paths = []
    for directory in sorted(directories, key=lambda directory: directory.parts):
        for filename in METADATA_FILENAMES:
            path = dataset.root / directory / filename
            if path.is_file():
                prefix = "".join(f"{part}/" for part in directory.parts)
                metadata_paths.append((prefix, path))
    return metadata_paths


def _read_metadata_files(metadata_paths: list[tuple[str, Location]], columns: ColumnSelection) -> _Metadata:
    metadata = _Metadata()
    for prefix, path in metadata_paths:
        try:
            # The file may be a link to a blob in the Hugging Face cache, so its paths start from the link's directory.
            manifest = read_manifest(path, columns, base_directory=path.parent.resolve())
        except TwinviewError as error:
            if columns.path or columns.labels or isinstance(error, StorageError):
                raise
            logger.warning(f"Ignoring {path.name}: {error}")
            if isinstance(error, MissingColumnError):
                metadata.missing_label_reasons.append(str(error))
            else:
                metadata.label_errors.append(str(error))
            continue
        if not any(parse_location(manifest.get_location(index)).is_file() for index in range(len(manifest))):
            reason = f"{manifest.name} lists no existing file; its first path is {manifest.paths[0]!r}."
            logger.warning(f"Ignoring {path.name}: {reason}")
            metadata.missing_label_reasons.append(reason)
            continue
        metadata.manifests.append((prefix, manifest))
        if manifest.label_error and not manifest.raw_labels:
            metadata.missing_label_reasons.append(manifest.label_error)
    return metadata


def _merge_manifests(dataset: ImageDataset, manifests: list[tuple[str, ImageDataset]]) -> ImageDataset:
    """Apply each manifest to the images whose paths start with its prefix. A later manifest takes precedence."""
    labels = list(dataset.labels)
    splits = list(dataset.splits)
    groups = list(dataset.groups)
    cells: dict[str, LabelCell] = {}
    cluster_labeled_paths = set()
    unsure_labels = {}
    excluded_labels = {}
    for prefix, manifest in manifests:
        rows = _append_excluded_rows(manifest)
        for index, row_index in _match_images(dataset, prefix, rows).items():
            path = dataset.paths[index]
            if manifest.has_manifest_labels:
                labels[index] = None
                cells.pop(path, None)
            if row_index is None:
                continue
            row_path = rows.paths[row_index]
            labels[index] = rows.labels[row_index] or labels[index]
            splits[index] = rows.splits[row_index] or splits[index]
            groups[index] = rows.groups[row_index]
            if manifest.raw_labels and row_path in manifest.raw_labels.cells:
                cells[path] = manifest.raw_labels.cells[row_path]
            if row_path in manifest.cluster_labeled_paths:
                cluster_labeled_paths.add(path)
            if row_path in manifest.unsure_labels:
                unsure_labels[path] = manifest.unsure_labels[row_path] or labels[index]
                labels[index] = None
            if row_index >= len(manifest):
                excluded_labels[path] = labels[index]
    merged = replace(
        dataset,
        labels=labels,
        splits=splits,
        groups=groups,
        raw_labels=_merge_raw_labels([manifest for _, manifest in manifests], cells),
        has_manifest_labels=any(manifest.has_manifest_labels for _, manifest in manifests),
        has_predicted_labels=any(manifest.has_predicted_labels for _, manifest in manifests),
        cluster_labeled_paths=frozenset(cluster_labeled_paths),
        unsure_labels=unsure_labels,
    )
    return exclude_images(merged, [path in excluded_labels for path in merged.paths], excluded_labels)


def _append_excluded_rows(manifest: ImageDataset) -> ImageDataset:
    """List the excluded rows after the others, since their files are among the directory's images too."""
    excluded = manifest.excluded_images or manifest.select_subset([])
    return replace(
        manifest,
        paths=manifest.paths + excluded.paths,
        labels=manifest.labels + excluded.labels,
        splits=manifest.splits + excluded.splits,
        groups=manifest.groups + excluded.groups,
    )


def _merge_raw_labels(manifests: list[ImageDataset], cells: dict[str, LabelCell]) -> RawLabels | None:
    """Give `cells` the properties of the first manifest whose labels are not classes, or else of the first."""
    candidates = [manifest.raw_labels for manifest in manifests if manifest.raw_labels]
    if not candidates:
        return None
    return replace(max(candidates, key=lambda raw_labels: bool(raw_labels.class_error)), cells=cells)


def _match_images(dataset: ImageDataset, prefix: str, manifest: ImageDataset) -> dict[int, int | None]:
    """Map the index of each image below `prefix` to its index in `manifest`, or to None if it is not listed."""
    assert dataset.root is not None
    directory = (dataset.root / prefix).resolve()
    unmatched_files = {manifest.get_location(index): index for index in range(len(manifest))}
    matches = {
        index: unmatched_files.pop(make_absolute(str(directory / path.removeprefix(prefix))), None)
        for index, path in enumerate(dataset.paths)
        if path.startswith(prefix)
    }
    if unmatched_files:
        logger.warning(
            f"{manifest.name} lists {format_count(len(unmatched_files), 'image')} not found in its directory, "
            f"such as {min(unmatched_files)}."
        )
    unlisted_indices = [index for index, manifest_index in matches.items() if manifest_index is None]
    if unlisted_indices and any(manifest.labels):
        logger.warning(
            f"Treating {format_count(len(unlisted_indices), 'image')} that {manifest.name} does not list as "
            f"unlabeled, such as {dataset.paths[unlisted_indices[0]]}."
        )
    return matches


def _unify_labels(dataset: ImageDataset) -> ImageDataset:
    """Apply the rules that depend on the whole set of class names, of which each metadata file holds a subset."""
    markers = find_unlabeled_markers(set(filter(None, dataset.labels)))
    labels = remove_markers(dataset.name, dataset.labels, markers)
    return replace(dataset, labels=unify_spellings(dataset.name, labels, "label"))


def _select_label_error(merged: ImageDataset, metadata: _Metadata, directory_classes: set[str]) -> str | None:
    """Select the error to report, given the classes that still come from directory names."""
    if metadata.label_errors:
        return metadata.label_errors[0]
    if merged.raw_labels and merged.raw_labels.class_error:
        return merged.raw_labels.class_error
    missing_label_reason = next(iter(metadata.missing_label_reasons), None)
    names_without_digits = {re.sub(r"\d", "", name) for name in directory_classes}
    are_directories_numbered = len(directory_classes) > 1 and len(names_without_digits) == 1
    if missing_label_reason and are_directories_numbered:
        return f"{missing_label_reason} The numbered directories may be shards. {format_classes_hint()}"
    if directory_classes and merged.label_error:  # The layout is ambiguous, and no metadata file overrides all of it.
        return merged.label_error
    if not any(merged.labels):
        return missing_label_reason
    return None
