"""The `pick` command."""

from typing import TypedDict

from twinview.checkpoint.loading import EncoderLike, resolve_encoder
from twinview.commands.result import create_result
from twinview.commands.types import (
    AnnotationsPath,
    ClassListPath,
    FrameRate,
    ImageSize,
    LabelColumn,
    OptionalOutputPath,
    Overwrite,
    PathColumn,
)
from twinview.config.types import TaskName
from twinview.curation.labeling_round import plan_labeling_round
from twinview.data.factory import DataSource, load_dataset, read_class_list
from twinview.errors import TwinviewError, format_parameter
from twinview.reporting.review.manifest_table import write_manifest_csv, write_manifest_tasks
from twinview.reporting.review.pick_page import write_pick_page
from twinview.reporting.review.warning_log import record_warnings
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device
from twinview.utils.output_file import OutputFile
from twinview.utils.validation import validate_argument


class PickResult(TypedDict):
    """The result of `pick`.

    Attributes:
        paths: The images to label, in dataset order.
        out: The file that was written, if any.
        skipped: The reason for each file that could not be used, by path.
    """

    paths: list[str]
    out: str | None
    skipped: dict[str, str]


@manage_cpu_resources
@record_warnings()
def pick(
    model: EncoderLike,
    data: DataSource,
    out: OptionalOutputPath = None,
    *,
    count: int = 100,
    task: TaskName | None = None,
    classes: ClassListPath = None,
    seed: int = 0,
    image_size: ImageSize = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> PickResult:
    """Select images to label: typical and diverse ones, weighted by uncertainty if the model is a classifier.

    The labels of a manifest and those that a classifier stores are carried over to `out`, and the selection avoids the
    regions that they cover. If the model has an anomaly model from `adapt`, part of `count` goes to images with high
    anomaly scores and to small clusters.

    Args:
        model: A run directory, a model file, the name of a pretrained model, or an `Encoder`.
        data: The images to select from: a directory, a manifest, or images in memory. Held-out splits are excluded.
        out: A review page (.html), a manifest (.csv) whose `label` column is to be filled in, or Label Studio tasks
            (.json).
        count: The number of images to select.
        task: What the labels are: "single-label", "multi-label" or "regression". The default is the task of a trained
            model or of the existing labels, and otherwise "single-label".
        classes: A text file with one class or tag on each line, which the page offers in that order.
        seed: Seeds the initialization of the k-means that spreads the selection.
        image_size: The input resolution in pixels. By default it is the model's own.
        path_column: The manifest column that holds the image paths. By default it is detected.
        label_column: The manifest column, or columns, that hold the labels. By default they are detected.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        device: The device to run on, such as "cpu" or "cuda". By default it is the fastest available.
        overwrite: Replace `out` even if twinview did not write it or it has been edited.

    Returns:
        The paths of the selected images.

    Raises:
        TwinviewError: If `count` is not from 1 to the number of unlabeled images, `task` or `classes` does not suit the
            labels, the model or the images cannot be read, or `out` cannot be written or is given for images in memory.
    """
    task = validate_argument("task", task, TaskName | None)
    class_names = [] if classes is None else read_class_list(classes)
    dataset = load_dataset(data, path_column=path_column, label_column=label_column, annotations=annotations, fps=fps)
    output = None
    if out is not None:
        output = OutputFile.from_argument(out, [".csv", ".html", ".json"], overwrite, dataset.iterate_input_files())
        if dataset.is_in_memory:
            raise TwinviewError(
                f"{format_parameter('out', out)} needs file paths, but the images of {dataset.name} are in memory. "
                f"Omit {format_parameter('out')}, and use the result's paths."
            )
    encoder = resolve_encoder(model, device, image_size)
    labeling_round = plan_labeling_round(encoder, dataset, count, seed, task, class_names)

    if output and output.suffix == ".html":
        write_pick_page(output, labeling_round)
    elif output and output.suffix == ".json":
        write_manifest_tasks(output, labeling_round.manifest)
    elif output:
        write_manifest_csv(output, labeling_round.manifest)
    selected = labeling_round.selected
    result = PickResult(
        paths=selected.images.paths, out=str(output.path) if output else None, skipped=selected.decoded.skipped
    )
    return create_result("pick", result, dataset)
