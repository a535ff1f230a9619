"""Writers of manifests that `load_dataset` reads back as the same images."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from twinview.data.boxes import BOX_COLUMNS, has_boxes, split_identifiers
from twinview.data.image_dataset import ImageDataset
from twinview.data.storage.locations import format_location
from twinview.data.storage.urls import is_url
from twinview.utils.csv_io import write_csv
from twinview.utils.output_file import OutputFile


def write_result_manifest(
    output: OutputFile, dataset: ImageDataset, header: Sequence[str], rows: Iterable[Sequence[Any]]
) -> None:
    """Write per-image results as a CSV manifest.

    If the file is not in `dataset.root`, a last column `data_folder` leads there, so that it can be read back.
    The coordinates of boxes follow the first column.

    Args:
        output: The destination.
        dataset: The dataset that the rows describe.
        header: The column names.
        rows: The values of each row. The first is one of `dataset.paths`.
    """
    if has_boxes(dataset.paths):
        header = [header[0], *BOX_COLUMNS, *header[1:]]
        rows = map(_split_box_cell, rows)
    data_directory = format_data_directory(dataset, output.path.resolve().parent)
    if data_directory == ".":
        write_csv(output, header, rows)
    else:
        write_csv(output, [*header, "data_folder"], ([*row, data_directory] for row in rows))


def format_data_directory(dataset: ImageDataset, base_directory: Path) -> str:
    """Format the `data_folder` cell of a result file.

    Args:
        dataset: The dataset that the file describes.
        base_directory: The directory of the file.

    Returns:
        The URL or the relative path of `dataset.root`, or "." if the column is not needed.
    """
    if dataset.is_in_memory or all(map(is_url, dataset.paths)):
        return "."
    return format_location(dataset.root or Path.cwd(), base_directory)


def describe_source(dataset: ImageDataset, base_directory: Path | None) -> dict[str, str]:
    """Build the `picked_from` cells, from which `finetune` reads the dataset that labeled images were selected from.

    Args:
        dataset: The selected images. If they come from a labeling manifest, its own source is passed on.
        base_directory: The directory that paths are relative to, or None for absolute paths.

    Returns:
        The cell of each column that applies. It is empty if the dataset has no source to read again.
    """
    source_path = dataset.picked_from or dataset.source_path
    if source_path is None:
        return {}
    path_column, annotations, fps = (
        (dataset.picked_from_path_column, dataset.picked_from_annotations, dataset.picked_from_fps)
        if dataset.picked_from
        else (dataset.path_column, dataset.annotations_path, dataset.fps)
    )
    cells = {
        "picked_from": format_location(source_path, base_directory),
        "picked_from_path_column": path_column,
        "picked_from_annotations": annotations and format_location(annotations, base_directory),
        "picked_from_fps": fps,
    }
    return {name: str(cell) for name, cell in cells.items() if cell}


def _split_box_cell(row: Sequence[Any]) -> list[Any]:
    columns = split_identifiers([row[0]], with_boxes=True)
    return [*("" if cell is None else cell for (cell,) in columns.values()), *row[1:]]
