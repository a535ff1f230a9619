"""The `anomalies` command."""

import heapq
from collections.abc import Iterable
from itertools import chain
from operator import itemgetter
from typing import Annotated, Literal, NotRequired, TypedDict

from annotated_types import Interval

from twinview.checkpoint.loading import EncoderLike, list_model_files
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
from twinview.data.factory import DataSource, load_unlabeled_dataset
from twinview.data.image_dataset import ImageDataset
from twinview.inference.job import InferenceJob, open_inference_job
from twinview.inference.result_table import ResultTable
from twinview.methods.shared_anomaly_model import fit_shared_anomaly_model
from twinview.models.anomaly_threshold import DEFAULT_FALSE_POSITIVE_RATE
from twinview.models.encoder import Encoder
from twinview.reporting.anomaly_outputs import AnomalyOutputs
from twinview.reporting.heatmaps import assign_heatmap_names
from twinview.reporting.review.warning_log import record_warnings
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device
from twinview.utils.output_file import OutputDirectory
from twinview.utils.typing import FloatArray, PathLike
from twinview.utils.validation import validate_argument

OUTPUT_SUFFIXES = (".csv", ".parquet", ".html")
COLUMN_NAMES = ("path", "anomaly_score", "is_anomalous")
RESULT_TOP_COUNT = 10  # The number of highest scores that the result lists even if the rest went to a file.

FalsePositiveRate = Annotated[float, Interval(gt=0, lt=1)]
DetectorSource = Literal["model", "data", "reference"]


class ScoredImage(TypedDict):
    """One image, which is also one row of the CSV.

    Attributes:
        path: The image.
        anomaly_score: Higher is worse.
        is_anomalous: Whether the score exceeds the threshold.
    """

    path: str
    anomaly_score: float
    is_anomalous: bool


class AnomaliesResult(TypedDict):
    """The result of `anomalies`.

    Attributes:
        images: Number of scored images, N.
        anomalous_images: Number of images whose score exceeds `threshold`.
        threshold: The score that `false_positive_rate` of the normal images are expected to exceed.
        false_positive_rate: The requested rate.
        detector_source: Whether the anomaly model came with "model", or was fitted on "data" or on "reference".
        highest: The images with the 10 highest scores, in descending order.
        skipped: The reason for skipping each file, by path.
        heatmaps: The directory of the heat maps, if they were written.
        out: The file or directory that was written.
        paths: Without `out`, the path of each image.
        anomaly_scores: Without `out`, the scores, of shape (N,).
        is_anomalous: Without `out`, whether each score exceeds `threshold`.
    """

    images: int
    anomalous_images: int
    threshold: float
    false_positive_rate: float
    detector_source: DetectorSource
    highest: list[ScoredImage]
    skipped: dict[str, str]
    heatmaps: str | None
    out: NotRequired[str]
    paths: NotRequired[list[str]]
    anomaly_scores: NotRequired[FloatArray]
    is_anomalous: NotRequired[list[bool]]


@manage_cpu_resources
@record_warnings()
def anomalies(
    model: EncoderLike,
    data: DataSource,
    out: OptionalOutputPath = None,
    *,
    reference: DataSource | None = None,
    false_positive_rate: float = DEFAULT_FALSE_POSITIVE_RATE,
    heatmaps: PathLike | None = None,
    image_size: ImageSize = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> AnomaliesResult:
    """Score each image by how unusual its most unusual region is. No labels are needed.

    It uses the anomaly model of `model`. If there is none, it fits one on `data`, which may include some defects.
    Under `torchrun`, a call with `out` divides the images among the processes, which must all make the same call.

    Args:
        model: A run directory, the timm name of a pretrained model, or an `Encoder`. It is not modified.
        data: A directory of images, a manifest, the name of a benchmark, or images in memory.
        out: A table (.csv or .parquet) with a row for each image, a directory that ends in "/" for Parquet parts, which
            a rerun resumes, or a page (.html) that shows the highest scores with their heat maps. If None,
            the result holds the scores.
        reference: Images that are known to be normal. If set, a new anomaly model is fitted on them.
        false_positive_rate: The fraction of new normal images that should exceed the threshold.
        heatmaps: A directory that receives one 8-bit grayscale PNG per image, at the image's size, named by its
            relative path plus ".png". The gray scale depends only on the anomaly model.
        image_size: Input size of the model in pixels. Default: its saved size. It must be unset if `model` has an
            anomaly model.
        path_column: The manifest column that holds the image paths, if its header is not recognized.
        label_column: The manifest column that holds the labels. They do not affect the scores.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        device: "cpu", "cuda", "cuda:N" or "mps". Default: the fastest available.
        overwrite: Replace output files that twinview did not write, or that have been edited since.

    Returns:
        A dict with `images`, `anomalous_images`, `threshold`, `false_positive_rate`, `detector_source`, `highest`,
        `skipped` and `heatmaps`. If `out` is None, it also has `paths`, `anomaly_scores` and `is_anomalous`.

    Raises:
        TwinviewError: If an argument is invalid, too few images can be read, or an output must not be replaced.
    """
    false_positive_rate = validate_argument("false_positive_rate", false_positive_rate, FalsePositiveRate)
    reference_dataset = None if reference is None else load_unlabeled_dataset(reference, path_column)
    source_options = {"path_column": path_column, "label_column": label_column, "annotations": annotations, "fps": fps}
    reference_files = _iterate_input_files(reference_dataset)
    with open_inference_job(
        model, data, out, OUTPUT_SUFFIXES, source_options, device, overwrite, reference_files
    ) as job:
        heatmap_directory = None
        if heatmaps is not None and job.distributed.is_main_process:
            input_files = chain(
                list_model_files(model), *map(_iterate_input_files, [job.data.dataset, reference_dataset])
            )
            names = assign_heatmap_names(job.data.dataset)
            heatmap_directory = OutputDirectory(heatmaps, "heatmaps", names, overwrite, input_files)
        encoder, detector_source = _resolve_detector(job, job.load_model(model, image_size), reference_dataset)
        outputs = AnomalyOutputs(job, encoder, false_positive_rate, heatmap_directory)

        def finish(table: ResultTable) -> AnomaliesResult:
            highest_rows = heapq.nlargest(RESULT_TOP_COUNT, table.iterate_rows(COLUMN_NAMES), key=itemgetter(1))
            result = AnomaliesResult(
                images=table.row_count,
                anomalous_images=sum(
                    int(chunk["is_anomalous"].sum()) for chunk in table.iterate_chunks(["is_anomalous"])
                ),
                threshold=outputs.threshold,
                false_positive_rate=false_positive_rate,
                detector_source=detector_source,
                highest=[
                    ScoredImage(path=path, anomaly_score=float(score), is_anomalous=bool(is_anomalous))
                    for path, score, is_anomalous in highest_rows
                ],
                skipped=table.skipped,
                heatmaps=str(heatmap_directory.path) if heatmap_directory else None,
            )
            if out is None:
                paths, scores, flags = table.read_columns(COLUMN_NAMES).values()
                return {**result, "paths": paths, "anomaly_scores": scores, "is_anomalous": flags.tolist()}
            return {**result, "out": str(outputs.page.path) if outputs.page else job.write_table(table, COLUMN_NAMES)}

        return create_result("anomalies", outputs.run(finish), job.data.listed_dataset)


def _iterate_input_files(dataset: ImageDataset | None) -> Iterable[PathLike]:
    return () if dataset is None else dataset.iterate_input_files()


def _resolve_detector(
    job: InferenceJob, encoder: Encoder, reference_dataset: ImageDataset | None
) -> tuple[Encoder, DetectorSource]:
    """Return an encoder that has an anomaly detector, and the parameter that the detector came from."""
    if reference_dataset is not None:
        return fit_shared_anomaly_model(job, encoder, reference_dataset), "reference"
    if encoder.anomaly_detector is not None:
        return encoder, "model"
    return fit_shared_anomaly_model(job, encoder, None), "data"
