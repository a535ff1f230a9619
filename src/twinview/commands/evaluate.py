"""The `evaluate` command."""

import os
from collections.abc import Sequence
from typing import Literal, TypedDict, cast

from twinview.checkpoint.loading import EncoderLike, resolve_encoder
from twinview.commands.result import create_result
from twinview.commands.types import (
    AnnotationsPath,
    ClassListPath,
    FrameRate,
    ImageSize,
    LabelColumn,
    Overwrite,
    PathColumn,
)
from twinview.config.types import PositiveInt, Precision, TaskName
from twinview.curation.task_labels import can_predict_labels, parse_task_labels
from twinview.data.factory import DataSource, load_dataset
from twinview.data.image_dataset import ImageDataset
from twinview.errors import TwinviewError, format_parameter
from twinview.evaluation.baselines import Baseline, load_pretrained_baseline
from twinview.evaluation.classification_report import ClassificationReport, evaluate_classifier
from twinview.evaluation.evaluator import EncoderEvaluation, Evaluator, ProbeName, TaskEncoderEvaluation
from twinview.evaluation.inferred_labels import select_ground_truth_images
from twinview.evaluation.splits import sample_stratified
from twinview.evaluation.task_report import RegressionReport, TagReport, evaluate_task_model
from twinview.evaluation.task_scoring import TASK_SCORERS
from twinview.methods.finetuning.supervised import train_sgd_probe
from twinview.models.encoder import Encoder
from twinview.reporting.review.evaluation_page import write_evaluation_page
from twinview.reporting.review.warning_log import record_warnings
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device
from twinview.utils.logging import logger
from twinview.utils.output_file import OutputFile
from twinview.utils.typing import PathLike
from twinview.utils.validation import validate_argument


class _ModelEvaluationFields(TypedDict):
    """What `evaluate` adds to the report of a model that can predict a dataset's labels.

    Attributes:
        out: The path of the page of its errors, if one was written.
        as_encoder: The linear evaluation of the model's features, if a baseline or a probe was named.
    """

    out: str | None
    as_encoder: EncoderEvaluation | TaskEncoderEvaluation | None


class ClassifierEvaluation(ClassificationReport, _ModelEvaluationFields):
    """The result of `evaluate` for a classifier on a dataset that has some of its classes."""


class TagEvaluation(TagReport, _ModelEvaluationFields):
    """The result of `evaluate` for a multi-label classifier on a dataset that has some of its tags."""


class RegressionEvaluation(RegressionReport, _ModelEvaluationFields):
    """The result of `evaluate` for a regression model."""


ModelEvaluation = ClassifierEvaluation | TagEvaluation | RegressionEvaluation
Evaluation = EncoderEvaluation | TaskEncoderEvaluation | ModelEvaluation


class MultiDatasetEvaluation(TypedDict):
    """The result of `evaluate` for several datasets.

    Attributes:
        data_sets: One result for each dataset, in the order of the arguments.
    """

    data_sets: list[Evaluation]


@manage_cpu_resources
@record_warnings()
def evaluate(
    model: EncoderLike,
    data: DataSource,
    *more_data: DataSource,
    out: PathLike | None = None,
    task: TaskName | None = None,
    baseline: EncoderLike | Sequence[EncoderLike] = (),
    probe: Literal["lbfgs", "sgd", "tutorial", "wang-liu"] = "lbfgs",
    probe_epochs: float | None = None,
    sample: int | None = None,
    image_size: ImageSize = None,
    baseline_size: int | None = None,
    precision: Precision | None = None,
    classes: ClassListPath = None,
    seed: int = 0,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> Evaluation | MultiDatasetEvaluation:
    """Measure a model's accuracy on labeled images.

    An encoder's features are scored with k-NN, a linear probe and few-shot probes, and compared with baselines. A
    classifier is scored on its predictions, if the dataset has any of its classes. With two classes or a decision
    threshold, the key "detection" has the AUROC, the precision-recall curve and the false-positive rate at the target
    recall. Tags are scored by their mean average precision, and values by their mean absolute error.

    Args:
        model: A run directory, a model file, a timm name or an `Encoder`.
        data: Labeled images. An encoder is scored on their test or validation split, or else on a random fifth.
        *more_data: Further labeled datasets, each of which is evaluated separately.
        out: For a trained model, an .html page on which to review its largest errors. It has the
            precision-recall curve if there is a positive class, and heat maps if there is an anomaly model.
        task: What the labels are: "single-label", "multi-label" or "regression". The default is the task of a trained
            model, and is otherwise inferred from the labels.
        baseline: One or more models to compare with, or "none". The default is DINOv2-S on a sample of the images.
        probe: The linear probe: L-BFGS on cached features, SGD on augmented images as in SimCLR or in Wang & Liu, or
            AdamW as in the STL-10 tutorial.
        probe_epochs: The number of epochs of an SGD probe. The default is the paper's.
        sample: Use only this many labeled images, for a faster and less precise result. Every class is kept.
        image_size: The input size of `model` in pixels. The default is its saved size.
        baseline_size: The input size of the models in `baseline`, in pixels.
        precision: The precision of the features. "bf16" is faster on hardware that supports it, but other commands
            reuse only the cached features of the default precision.
        classes: A text file that lists the classes to keep.
        seed: The seed of the split and of the few-shot draws.
        path_column: The manifest column that holds the image paths.
        label_column: The manifest column or columns that hold the labels.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        device: The device to run on. The default is the fastest available one.
        overwrite: Replace `out` even if twinview did not write it, or if it was edited.

    Returns:
        The scores and a conclusion. With `more_data`, the key "data_sets" lists one such result for each dataset.

    Raises:
        TwinviewError: If an argument is invalid, if a dataset has too few usable labels, or if `out` is set and there
            is not exactly one classifier result.
    """
    probe = validate_argument("probe", probe, ProbeName)
    evaluator = Evaluator(probe, probe_epochs, precision, seed, train_sgd_probe)
    datasets = [
        load_dataset(source, path_column=path_column, label_column=label_column, annotations=annotations, fps=fps)
        for source in (data, *more_data)
    ]
    task = task and validate_argument("task", task, TaskName)
    encoder = resolve_encoder(model, device, image_size)
    complete_datasets = [parse_task_labels(load_dataset(dataset, classes), task, encoder) for dataset in datasets]
    datasets = [select_ground_truth_images(dataset) for dataset in complete_datasets]
    if sample is not None:
        sample_size = validate_argument("sample", sample, PositiveInt)
        datasets = [sample_stratified(dataset, sample_size) for dataset in datasets]
    baseline_sources = [baseline] if isinstance(baseline, str | os.PathLike | Encoder) else baseline
    user_baselines = [
        Baseline.from_model(resolve_encoder(source, encoder.device, baseline_size))
        for source in baseline_sources
        if source != "none"
    ]
    output_file = None if out is None else _open_report_file(out, overwrite, encoder, datasets)
    pretrained_baseline = None
    if not baseline_sources and not all(can_predict_labels(encoder, dataset) for dataset in datasets):
        pretrained_baseline = load_pretrained_baseline(encoder)

    results: list[Evaluation] = []
    for dataset in datasets:
        if can_predict_labels(encoder, dataset):
            evaluate_model = evaluate_task_model if dataset.task in TASK_SCORERS else evaluate_classifier
            result = evaluate_model(encoder, dataset)
            if output_file:
                write_evaluation_page(output_file, complete_datasets[0], encoder, result)
            as_encoder = None
            if user_baselines or probe != "lbfgs":
                as_encoder = evaluator.evaluate_encoder(encoder, dataset, user_baselines)
            fields = _ModelEvaluationFields(out=str(output_file.path) if output_file else None, as_encoder=as_encoder)
            results.append(cast(ModelEvaluation, {**result.report, **fields}))
            continue
        if encoder.classes:
            missing = (
                "none of the classes" if dataset.task == encoder.task.name else "labels for another task than that"
            )
            logger.warning(f"{dataset.name} has {missing} of {encoder.name}, so only its features are evaluated.")
        results.append(evaluator.evaluate_encoder(encoder, dataset, user_baselines, pretrained_baseline))
    if more_data:
        return create_result("evaluate", MultiDatasetEvaluation(data_sets=results))
    return create_result("evaluate", results[0], datasets[0])


def _open_report_file(path: PathLike, overwrite: bool, model: Encoder, datasets: list[ImageDataset]) -> OutputFile:
    """Check the path of the error report before any image is embedded."""
    if len(datasets) > 1 or not can_predict_labels(model, datasets[0]):
        raise TwinviewError(
            f"{format_parameter('out', path)} is for a page of misclassified images, which requires a classifier and "
            f"exactly one dataset with its classes. Remove {format_parameter('out')}."
        )
    return OutputFile.from_argument(path, [".html"], overwrite)
