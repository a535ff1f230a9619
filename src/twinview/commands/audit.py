"""The `audit` command."""

from typing import TypedDict

from twinview.checkpoint.loading import EncoderLike, list_model_files, resolve_encoder
from twinview.commands.result import create_result
from twinview.commands.types import (
    AnnotationsPath,
    FrameRate,
    ImageSize,
    LabelColumn,
    OptionalOutputPath,
    Overwrite,
    PathColumn,
)
from twinview.config.types import TaskName
from twinview.curation.issues import IssueKind, find_issues
from twinview.curation.task_labels import parse_task_labels
from twinview.data.factory import DataSource, load_dataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.writers import write_result_manifest
from twinview.errors import TwinviewError
from twinview.feature_cache import extract_features
from twinview.models.encoder import Encoder
from twinview.reporting.review.audit_page import write_audit_page
from twinview.reporting.review.warning_log import record_warnings
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device
from twinview.utils.logging import logger
from twinview.utils.output_file import OutputFile
from twinview.utils.validation import validate_argument

SCORE_DECIMALS = 5  # Scores are rounded to this many decimals in the result, to keep the CSV readable.


class AuditRow(TypedDict):
    """One issue, which is also one row of the CSV.

    Attributes:
        path: The image.
        finding: The type of issue.
        score: The severity, from 0 to 1.
        detail: The evidence, as text.
        suggested_label: For a label error, the class, the tags or the value that the other labels imply.
    """

    path: str
    finding: IssueKind
    score: float
    detail: str
    suggested_label: str | None


class AuditResult(TypedDict):
    """The result of `audit`.

    Attributes:
        images: The number of images that were checked.
        findings: The issues, in descending order of score.
        out: The file that was written, if any.
        skipped: The reason for each file that could not be used, by path.
    """

    images: int
    findings: list[AuditRow]
    out: str | None
    skipped: dict[str, str]


@manage_cpu_resources
@record_warnings()
def audit(
    model: EncoderLike,
    data: DataSource,
    out: OptionalOutputPath = None,
    *,
    task: TaskName | None = None,
    image_size: ImageSize = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> AuditResult:
    """Find outliers, label errors, duplicates and leakage between splits. No input file is modified.

    Args:
        model: A run directory, a model file, the name of a pretrained model, or an `Encoder`.
        data: The images to check: a directory, a manifest, or images in memory. Labels are optional.
        out: A CSV file (.csv) that lists the issues, or a page (.html) on which to review and correct them.
        task: What the labels are: "single-label", "multi-label" or "regression". The default is the task of a trained
            model, and is otherwise inferred from the labels.
        image_size: The input resolution in pixels. By default it is the model's own.
        path_column: The manifest column that holds the image paths. By default it is detected.
        label_column: The manifest column, or columns, that hold the labels. By default they are detected.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        device: The device to run on, such as "cpu" or "cuda". By default it is the fastest available.
        overwrite: Replace `out` even if twinview did not write it or it has been edited.

    Returns:
        The issues, the most severe first.

    Raises:
        TwinviewError: If the model or the images cannot be read, the labels do not suit `task`, or `out`
            cannot be written.
    """
    dataset = load_dataset(
        data, path_column=path_column, label_column=label_column, annotations=annotations, fps=fps
    ).drop_repeated_paths()
    output = None
    if out is not None:
        output = OutputFile.from_argument(
            out, [".csv", ".html"], overwrite, dataset.iterate_input_files(), list_model_files(model)
        )
    encoder = resolve_encoder(model, device, image_size)
    dataset = _parse_optional_labels(dataset, task and validate_argument("task", task, TaskName), encoder)
    features = extract_features(encoder, dataset)
    issues = find_issues(features)

    rows = [
        AuditRow(
            path=features.images.paths[issue.image_index],
            finding=issue.kind,
            score=round(issue.score, SCORE_DECIMALS),
            detail=issue.detail,
            suggested_label=issue.suggested_label,
        )
        for issue in issues
    ]
    if output and output.suffix == ".html":
        write_audit_page(output, dataset, features, issues)
    elif output:
        write_result_manifest(output, dataset, list(AuditRow.__annotations__), (list(row.values()) for row in rows))
    result = AuditResult(
        images=len(features), findings=rows, out=str(output.path) if output else None, skipped=features.decoded.skipped
    )
    return create_result("audit", result, dataset)


def _parse_optional_labels(dataset: ImageDataset, task: TaskName | None, model: Encoder) -> ImageDataset:
    """Read the labels if possible. The other checks need none, so only an explicit `task` makes a failure an error."""
    try:
        return parse_task_labels(dataset, task, model)
    except TwinviewError as error:
        if task is not None:
            raise
        logger.warning(f"Labels are not checked. {error}")
        return dataset
