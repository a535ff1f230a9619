"""The `predict` command."""

from functools import partial
from typing import NotRequired, TypedDict, cast

import numpy as np

from twinview.checkpoint.loading import EncoderLike
from twinview.checkpoint.run_directory import RunDirectory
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
from twinview.data.factory import DataSource
from twinview.data.image_dataset import ImageDataset
from twinview.data.label_format import NO_TAGS
from twinview.inference.job import open_inference_job
from twinview.inference.part_computation import Computation
from twinview.inference.result_table import Columns, ResultTable
from twinview.inference.sorted_directory import SortedDirectory
from twinview.models.encoder import Encoder
from twinview.models.serving import check_is_classifier
from twinview.models.tasks import PREDICTED_LABEL_FORMAT, Task
from twinview.reporting.label_studio_tasks import TASK_FILE_SUFFIX, write_label_studio_tasks
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device
from twinview.utils.logging import logger
from twinview.utils.output_file import OutputFile
from twinview.utils.typing import FloatArray, PathLike

OUTPUT_SUFFIXES = (".csv", ".parquet", TASK_FILE_SUFFIX)


class PredictResult(TypedDict):
    """The result of `predict`.

    Attributes:
        images: Number of classified images, N.
        task: What the model predicts: one class, a set of tags or a value.
        classes: The names of the K classes or tags. For regression, only "value".
        unfamiliar_images: Number of out-of-distribution images.
        above_chance: Whether the classifier scored above chance when it was trained, if that is known.
        skipped: The reason for skipping each unreadable file, by path.
        out: The file or directory that was written.
        sort_into: The directory of class directories, if it was filled.
        sorted_images: The number of images in each of those, by its name.
        paths: Without `out`, the path of each image.
        labels: Without `out`, the predicted class of each image, or its tags joined by ";".
        unfamiliar: Without `out`, whether each image is out of distribution. None if the model has no detector.
        probabilities: Without `out`, the probabilities, of shape (N, K), in the order of `classes`.
        values: For regression without `out`, in place of `labels` and `probabilities`, the values, of shape (N,).
        lower: The lower bounds of their 90% intervals.
        upper: The upper bounds.
    """

    images: int
    task: TaskName
    classes: list[str]
    unfamiliar_images: int
    above_chance: bool | None
    skipped: dict[str, str]
    out: NotRequired[str]
    sort_into: NotRequired[str]
    sorted_images: NotRequired[dict[str, int]]
    paths: NotRequired[list[str]]
    labels: NotRequired[list[str]]
    unfamiliar: NotRequired[list[bool | None]]
    probabilities: NotRequired[FloatArray]
    values: NotRequired[FloatArray]
    lower: NotRequired[FloatArray]
    upper: NotRequired[FloatArray]


@manage_cpu_resources
def predict(
    model: EncoderLike,
    data: DataSource,
    out: OptionalOutputPath = None,
    *,
    sort_into: PathLike | None = None,
    image_size: ImageSize = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> PredictResult:
    """Predict each image's class, tags or value, and whether it is out of distribution.

    The class is the most probable one, unless the classifier has a decision threshold from `finetune`.
    Under `torchrun`, a call with `out` divides the images among the processes, which must all make the same call.

    Args:
        model: A classifier from `finetune` or `distill`, as a run directory or an `Encoder`.
        data: A directory of images, a manifest, the name of a benchmark, or images in memory.
        out: A table (.csv or .parquet), Label Studio tasks (.json), or a directory that ends in "/" for Parquet parts,
            which a rerun resumes. If None, the result holds the predictions.
        sort_into: A directory that receives one subdirectory for each class or tag, with links to its images or
            copies of them. No input is moved or changed.
        image_size: Input size of the model in pixels. Default: its saved size.
        path_column: The manifest column that holds the image paths, if its header is not recognized.
        label_column: The manifest column that holds the labels, or several one-hot columns.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        device: "cpu", "cuda", "cuda:N" or "mps". Default: the fastest available.
        overwrite: Replace an output file that twinview did not write, or that has been edited since.

    Returns:
        A dict with `images`, `task`, `classes`, `unfamiliar_images`, `above_chance` and `skipped`. If `out` is None,
        it also has `paths`, `unfamiliar`, and either `labels` and `probabilities` or `values`, `lower` and `upper`.

    Raises:
        TwinviewError: If `model` is not a classifier, no image can be read, or `out` must not be replaced.
    """
    source_options = {"path_column": path_column, "label_column": label_column, "annotations": annotations, "fps": fps}
    with open_inference_job(model, data, out, OUTPUT_SUFFIXES, source_options, device, overwrite) as job:
        classifier = job.load_model(model, image_size)
        check_is_classifier(classifier)
        sorted_directory = None
        if sort_into is not None and job.distributed.is_main_process:
            sorted_directory = SortedDirectory(sort_into, classifier.task, job.data.dataset)
        if not classifier.ood_detector:
            logger.warning(
                f"The `unfamiliar` column stays empty, because {classifier.name} has no out-of-distribution detector "
                "for this input size. A finished `finetune` run has one for its saved size."
            )
        compute_columns = partial(_compute_columns, classifier, as_fields=out is None)
        computation = Computation(classifier, classifier.default_precision, compute_columns, settings=())
        names = list(computation.create_empty_columns())

        def finish(table: ResultTable) -> PredictResult:
            flags = (np.ma.filled(chunk["unfamiliar"], False) for chunk in table.iterate_chunks(["unfamiliar"]))
            result = PredictResult(
                images=table.row_count,
                task=classifier.task.name,
                classes=classifier.classes,
                unfamiliar_images=sum(int(np.count_nonzero(chunk)) for chunk in flags),
                above_chance=_check_above_chance(classifier),
                skipped=table.skipped,
            )
            if out is None:
                fields = table.read_columns(names)
                fields |= {"paths": fields.pop("path"), "unfamiliar": fields["unfamiliar"].tolist()}
                result = cast(PredictResult, {**result, **fields})
            elif job.output and job.output.suffix == TASK_FILE_SUFFIX:
                _write_task_file(job.output, table, job.data.dataset, classifier.task)
                result["out"] = str(job.output.path)
            else:
                result["out"] = job.write_table(table, names)
            if sorted_directory is not None:
                labels = _read_labels(table, "labels" if out is None else "label")
                result["sorted_images"] = sorted_directory.fill(table.find_source_indices(job.data.dataset), labels)
                result["sort_into"] = str(sorted_directory.path)
            return result

        # A server may pass a new image on every call, so in-memory images never reach the disk.
        use_cache = job.can_use_cache and not job.data.dataset.is_in_memory
        return create_result("predict", job.run(computation, finish, use_cache), job.data.listed_dataset)


def _compute_columns(classifier: Encoder, features: FloatArray, as_fields: bool) -> Columns:
    """Compute the columns of an output table or, if `as_fields`, the entries of a result that is returned."""
    predictions = classifier.task.predict(classifier.apply_head(classifier.apply_adapter(features)))
    is_ood = classifier.detect_ood(features) if classifier.ood_detector else np.ma.masked_all(len(features), bool)
    if as_fields:
        return {**predictions.fields, "unfamiliar": is_ood}
    return {**predictions.columns, "unfamiliar": is_ood, **predictions.probability_columns}


def _read_labels(table: ResultTable, column_name: str) -> list[str]:
    return [cell or NO_TAGS for (cell,) in table.iterate_rows([column_name])]


def _write_task_file(output: OutputFile, table: ResultTable, dataset: ImageDataset, task: Task) -> None:
    """Write the predictions as Label Studio tasks."""
    if task.has_classes:
        labels = _read_labels(table, "label")
    else:
        labels = [format(value, PREDICTED_LABEL_FORMAT) for (value,) in table.iterate_rows(["value"])]
    scores = table.read_columns(["confidence"])["confidence"] if task.name == "single-label" else [None] * len(labels)
    images = dataset.select_subset(table.find_source_indices(dataset))
    choices = task.classes if task.has_classes else []
    write_label_studio_tasks(output, images, task.name, choices, list(zip(labels, scores, strict=True)))


def _check_above_chance(classifier: Encoder) -> bool | None:
    """Return whether the classifier's saved scores are above chance, and warn if they are not."""
    if not classifier.provenance.run_directory:
        return None
    is_above_chance = RunDirectory(classifier.provenance.run_directory).read_above_chance()
    if is_above_chance is False:
        logger.warning(
            f"{classifier.name} was not shown to be better than chance when it was trained. Check its predictions."
        )
    return is_above_chance
