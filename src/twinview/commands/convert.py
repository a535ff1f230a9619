"""The `convert` command."""

from typing import TypedDict

from twinview.commands.result import create_result
from twinview.commands.types import AnnotationsPath, FrameRate, LabelColumn, Overwrite, PathColumn
from twinview.config.types import TaskName
from twinview.curation.review_manifest import ReviewManifest, list_review_rows
from twinview.data.factory import DataSource, load_dataset
from twinview.data.targets import parse_targets
from twinview.errors import TwinviewError, format_parameter
from twinview.reporting.label_studio_tasks import TASK_FILE_SUFFIX, write_label_studio_tasks
from twinview.reporting.review.manifest_table import write_manifest_csv
from twinview.utils.output_file import OutputFile
from twinview.utils.typing import PathLike


class ConvertResult(TypedDict):
    """The result of `convert`.

    Attributes:
        out: The file that was written.
        config: The labeling config that was written beside Label Studio's tasks, or None.
        task: The given or inferred task.
        images: Number of images, without the excluded ones.
        labeled: Number of them that have a label.
    """

    out: str
    config: str | None
    task: TaskName
    images: int
    labeled: int


def convert(
    data: DataSource,
    out: PathLike,
    *,
    task: TaskName | None = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    overwrite: Overwrite = False,
) -> ConvertResult:
    """Write a dataset's paths, labels, splits and groups as a CSV manifest or as tasks for Label Studio.

    Args:
        data: A directory of images, a manifest, an export of Label Studio, or any other source of files.
        out: The CSV manifest (.csv) or the tasks (.json) to write.
        task: "single-label", "multi-label" or "regression". Default: inferred from the labels.
        path_column: The manifest column that holds the image paths, if its header is not recognized.
        label_column: The manifest column that holds the labels, or several columns of 0 and 1.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        overwrite: Replace an output file that twinview did not write, or that has been edited since.

    Returns:
        A dict with the files written, the `task`, and the numbers of `images` and of `labeled` ones.

    Raises:
        TwinviewError: If the images are in memory, the labels are invalid, or `out` must not be replaced.
    """
    dataset = load_dataset(data, path_column=path_column, label_column=label_column, annotations=annotations, fps=fps)
    if dataset.is_in_memory:
        raise TwinviewError(
            f"A manifest refers to files, but {format_parameter('data')} holds its images in memory. "
            "Save them as files or as Parquet, and pass that."
        )
    output = OutputFile.from_argument(out, (".csv", TASK_FILE_SUFFIX), overwrite, dataset.iterate_input_files())
    targets = parse_targets(dataset.drop_repeated_paths(), task)
    config_path = None
    if output.suffix == TASK_FILE_SUFFIX:
        config_path = str(write_label_studio_tasks(output, targets.dataset, targets.task, targets.names))
    else:
        rows = list_review_rows(targets.dataset)
        write_manifest_csv(output, ReviewManifest(targets.dataset, rows, targets.task, dataset.class_order))
    entries = ConvertResult(
        out=str(output.path),
        config=config_path,
        task=targets.task,
        images=len(targets.dataset),
        labeled=int(targets.is_labeled.sum()),
    )
    return create_result("convert", entries)
