"""The `report` command."""

import os
from collections.abc import Sequence
from pathlib import Path

from twinview.checkpoint.loading import EncoderLike, resolve_encoder
from twinview.checkpoint.run_directory import RunDirectory
from twinview.commands.result import create_result
from twinview.commands.types import AnnotationsPath, FrameRate, LabelColumn, Overwrite, PathColumn
from twinview.data.factory import DataSource, load_dataset, source_exists
from twinview.data.image_dataset import ImageDataset
from twinview.data.storage.urls import is_url
from twinview.errors import TwinviewError, format_parameter
from twinview.experiments.run_comparison import ComparedRun, ComparisonResult, write_run_comparison
from twinview.models.backbones.registry import get_backbone_builder
from twinview.models.encoder import Encoder
from twinview.reporting.training_report import REPORT_FILENAME, ReportResult, write_training_report
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device
from twinview.utils.local_paths import parse_local_path
from twinview.utils.logging import logger
from twinview.utils.output_file import OutputFile
from twinview.utils.typing import PathLike

COMPARISON_FILENAME = "comparison.html"


@manage_cpu_resources
def report(
    run: EncoderLike | Sequence[EncoderLike],
    out: PathLike | None = None,
    *,
    data: DataSource = None,
    images: bool | None = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> ReportResult | ComparisonResult:
    """Diagnose a run or compare several, and write a self-contained HTML report.

    If the encoder or its images are not available, the report shows only the logged metrics, and a warning says why.

    Args:
        run: The directory of a run of `pretrain` or `adapt`, or the `Encoder` that was loaded from it. A list
            of them gives one page with their curves and scores.
        out: The page to write (.html). By default it is report.html in the run directory or, for several runs,
            comparison.html in the working directory.
        data: The images to measure the encoder on. By default they are the (first) run's. Labels add accuracies.
        images: Show training images. By default only a page outside the run directory does, because run directories
            are often shared.
        path_column: The manifest column that holds the image paths. By default it is detected.
        label_column: The manifest column, or columns, that hold the labels. By default they are detected.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        device: The device to run on, such as "cpu" or "cuda". By default it is the fastest available.
        overwrite: Replace `out` even if twinview did not write it or it has been edited.

    Returns:
        The diagnosis that the page shows or, for several runs, a dict with one of `runs` for each.

    Raises:
        TwinviewError: If `run` is a classifier or a student, its metrics cannot be read, or `out` cannot be written.
    """
    runs = [run] if isinstance(run, str | os.PathLike | Encoder) else list(run)
    directories = [_open_self_supervised_run(source) for source in runs]
    if not runs or len({directory.path.resolve() for directory in directories}) < len(runs):
        raise TwinviewError(f"{format_parameter('run')} must name one or more runs, each of them once.")
    is_comparison = len(runs) > 1
    if is_comparison:
        output = OutputFile.from_argument(out or COMPARISON_FILENAME, [".html"], overwrite)
    else:
        output = _create_output_file(directories[0], out, overwrite)

    def load_images() -> ImageDataset | None:
        if data is not None:
            return load_dataset(
                data, path_column=path_column, label_column=label_column, annotations=annotations, fps=fps
            )
        manifest = directories[0].read_manifest()
        if _warn_if_unavailable(_explain_unavailable_images(manifest.source)):
            return None
        return load_dataset(
            manifest.source,
            path_column=path_column or manifest.path_column,
            label_column=label_column,
            annotations=annotations or manifest.annotations,
            fps=fps or manifest.fps,
        )

    models = [
        None
        if _warn_if_unavailable(_explain_unavailable_encoder(source, directory))
        else resolve_encoder(source, device)
        for source, directory in zip(runs, directories, strict=True)
    ]
    dataset = load_images() if any(model is not None for model in models) else None
    if is_comparison:
        compared_runs = list(map(ComparedRun, directories, models, strict=True))
        return create_result("report", write_run_comparison(compared_runs, dataset, output))
    is_outside_run = not output.path.resolve().is_relative_to(directories[0].path.resolve())
    include_images = is_outside_run if images is None else images
    result = write_training_report(directories[0], output, models[0], dataset, include_images=include_images)
    return create_result("report", result)


def _warn_if_unavailable(reason: str | None) -> bool:
    if reason is not None:
        logger.warning(f"The report shows only the logged metrics, because {reason}")
    return reason is not None


def _open_self_supervised_run(run: EncoderLike) -> RunDirectory:
    if isinstance(run, Encoder):
        run_directory = RunDirectory(run.provenance.run_directory or Path(run.name))
    else:
        run_directory = RunDirectory(parse_local_path("run", run))
    metadata = run_directory.read_metadata()
    if metadata.is_supervised or metadata.has_teacher:
        model_type = "classifier" if metadata.is_supervised else "student"
        raise TwinviewError(
            f"{format_parameter('run', run_directory.path)} is a {model_type}. A report needs a run of `pretrain` or "
            "`adapt`, so pass the run that it was trained from."
        )
    return run_directory


def _create_output_file(run_directory: RunDirectory, out: PathLike | None, overwrite: bool) -> OutputFile:
    default_path = run_directory.path / REPORT_FILENAME
    if out is None or Path(out).resolve() == default_path.resolve():
        return OutputFile(default_path, overwrite, use_local_registry=True)
    return OutputFile.from_argument(out or default_path, [".html"], overwrite)


def _explain_unavailable_encoder(run: EncoderLike, run_directory: RunDirectory) -> str | None:
    """Return why the run's encoder cannot be loaded and what to do, or None if it can."""
    builder = get_backbone_builder(run_directory.read_metadata().model_config.architecture.encoder)
    if isinstance(run, Encoder) or builder.is_rebuildable:
        return None
    return (
        f"{run_directory.path} has a custom encoder. For the full report, pass the result of "
        "`twinview.load(run, encoder=module)` to `twinview.report`."
    )


def _explain_unavailable_images(source: str) -> str | None:
    """Return why the run's images cannot be read from `source` and what to do, or None if they can."""
    if not (is_url(source) or Path(source).is_absolute()):
        return f"the run's images were given in Python ({source}). Pass them with {format_parameter('data')}."
    if not source_exists(source):
        return f"{source} no longer exists. Give the images' new location with {format_parameter('data')}."
    return None
