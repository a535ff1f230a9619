"""Reader for manifests: files with one row for each image, in CSV, JSON, Excel or Parquet."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from twinview.data.class_names import NUMBER_PATTERN
from twinview.data.image_dataset import ImageDataset
from twinview.data.readers.columns import ColumnSelection
from twinview.data.readers.label_parsing import format_cell
from twinview.data.readers.label_studio import convert_tasks, is_task_list
from twinview.data.readers.label_studio_paths import resolve_label_studio_urls
from twinview.data.readers.manifest_paths import resolve_manifest_paths
from twinview.data.readers.parquet import read_parquet_parts
from twinview.data.readers.shard_set import ShardSet
from twinview.data.readers.spreadsheet import read_workbook
from twinview.data.readers.table import Table, annotate_images, build_table, list_images
from twinview.data.readers.typed_table import build_typed_table, infer_part_splits
from twinview.data.storage.locations import Location, join_location
from twinview.errors import TwinviewError
from twinview.utils.csv_io import read_csv, read_json_array, read_json_lines

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".json", ".xlsx", ".parquet")


def read_manifest(
    manifest_path: Location, columns: ColumnSelection, base_directory: Location | None = None
) -> ImageDataset:
    """Read a manifest.

    Args:
        manifest_path: The file to read, whose extension is one of `MANIFEST_SUFFIXES`.
        columns: The columns that the user named.
        base_directory: The directory that relative paths start from. Defaults to that of the manifest, after
            following symbolic links.

    Returns:
        One image for each row that is not excluded, in order.

    Raises:
        TwinviewError: If the manifest is malformed or empty, lacks a required column, or contradicts itself.
    """
    table = _read_table(manifest_path, columns)
    return _create_dataset(table, manifest_path, base_directory or manifest_path.resolve().parent, columns)


def read_parquet(shards: ShardSet, columns: ColumnSelection, is_subset: bool = False) -> ImageDataset:
    """Read Parquet files as one table, which holds the images or lists their paths.

    Args:
        shards: The files. Their names may indicate splits, as in train-00000-of-00002.parquet.
        columns: The columns that the user named.
        is_subset: Whether `shards` is part of a larger set, in which case it may have no readable row.

    Returns:
        One image for each row that is not excluded, in order. A corrupt file is in `excluded_files`.

    Raises:
        TwinviewError: If no file is readable, or the table lacks a required column or contradicts itself.
    """
    parts, skipped_files = read_parquet_parts(shards.root, shards.paths, columns, allow_no_files=is_subset)
    if is_subset and not any(map(len, parts)):
        return ImageDataset.from_paths(shards.name, [], root=shards.root, excluded_files=skipped_files)
    splits = infer_part_splits(shards.name, [part.name for part in parts])
    table = build_typed_table(shards.name, parts, columns, splits)
    dataset = _create_dataset(table, join_location(shards.root, parts[0].name), shards.root, columns)
    return replace(dataset, source_path=shards.source_path, excluded_files={**skipped_files, **dataset.excluded_files})


def _read_table(path: Location, columns: ColumnSelection) -> Table:
    name = str(path)
    match path.suffix.lower():
        case ".parquet":
            parts, _ = read_parquet_parts(path.parent, [path.name], columns)
            return build_typed_table(name, parts, columns)
        case ".xlsx":
            return build_table(name, "row", *read_workbook(path, columns.has_path_column), columns)
        case ".jsonl":
            return _convert_records(name, "line", read_json_lines(path), columns)
        case ".json":
            return _convert_records(name, "item", dict(enumerate(read_json_array(path))), columns)
    rows = read_csv(path, columns.has_path_column)
    _, header = next(rows)
    return build_table(name, "line", header, rows, columns)


def _convert_records(name: str, unit: str, records: Mapping[Any, dict[str, Any]], columns: ColumnSelection) -> Table:
    """Build a table whose header is the union of the records' keys."""
    if is_task_list(items := list(records.values())):
        unit = "task"
        records, columns = convert_tasks(name, items, columns)
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = ((number, [format_cell(record.get(key)) for key in header]) for number, record in records.items())
    return build_table(name, unit, header, rows, columns)


def _create_dataset(table: Table, path: Location, base_directory: Location, columns: ColumnSelection) -> ImageDataset:
    """Find the images that the table in the file at `path` lists, and annotate them."""
    dataset = list_images(table)
    cells = resolve_label_studio_urls(dataset.paths, base_directory, table.get_first_cell("document_root"))
    root, paths = resolve_manifest_paths(path, base_directory, cells, table.get_cells("data_folder"), dataset.splits)
    dataset = replace(dataset, paths=paths, root=root, source_path=path.resolve(), path_column=columns.path)
    return annotate_images(_add_picked_from(dataset, table, base_directory), table)


def _add_picked_from(dataset: ImageDataset, table: Table, base_directory: Location) -> ImageDataset:
    """Read the columns that `describe_source` writes."""
    source = table.get_first_cell("picked_from")
    if source is None:
        return dataset
    annotations = table.get_first_cell("picked_from_annotations")
    fps = table.get_first_cell("picked_from_fps")
    if fps and not NUMBER_PATTERN.fullmatch(fps):
        raise TwinviewError(f"{dataset.name}: picked_from_fps is {fps!r}. Set it to the number of frames per second.")
    return replace(
        dataset,
        picked_from=join_location(base_directory, source).resolve(),
        picked_from_path_column=table.get_first_cell("picked_from_path_column"),
        picked_from_annotations=join_location(base_directory, annotations).resolve() if annotations else None,
        picked_from_fps=float(fps.replace(",", ".")) if fps else None,
    )
