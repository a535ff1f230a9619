"""The commands that apply, evaluate and export a model. Each docstring is the command's `--help` text."""

from dataclasses import asdict
from typing import Literal

import twinview
from twinview.cli.formatters.evaluation import format_evaluation_result
from twinview.cli.formatters.inference import format_embed_result, format_export_result, format_predict_result
from twinview.cli.output import print_result
from twinview.cli.parameters import (
    DEFAULT_SOURCE_OPTIONS,
    ClassListOption,
    DataArgument,
    DeviceCountOption,
    DeviceOption,
    Flag,
    ImageSizeOption,
    JsonFlag,
    ModelArgument,
    OverwriteFlag,
    SourceOptions,
)
from twinview.cli.workers import launch_workers_if_requested
from twinview.commands.types import ExportFormat, ExportInput
from twinview.config.types import OutputLayer, Precision, ResizeMode, TaskName


def embed(
    model: ModelArgument,
    data: DataArgument,
    /,
    *,
    out: str,
    layer: OutputLayer = "h",
    image_size: ImageSizeOption = None,
    fit: ResizeMode | None = None,
    precision: Precision | None = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    device: DeviceOption = None,
    devices: DeviceCountOption = 1,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """Write one embedding per image.

    Args:
        out: A file (.npz, .csv or .parquet), or a directory that ends in / for Parquet parts, which a rerun resumes.
        layer: h for the representation, or z for the output of the projection head.
        fit: Resize the whole image, or crop its center. Default: as in training.
        precision: bf16 is faster on hardware that supports it, and accurate to 2 or 3 digits. Default: fp16 on CUDA.
            Elsewhere it is fp32, or the fastest precision for an adapted model.
    """
    launch_workers_if_requested(devices, device)
    result = twinview.embed(
        model,
        data,
        out,
        layer=layer,
        image_size=image_size,
        fit=fit,
        precision=precision,
        device=device,
        overwrite=overwrite,
        **asdict(source_options),
    )
    print_result(result, format_embed_result, json)


def predict(
    model: ModelArgument,
    data: DataArgument,
    /,
    *,
    out: str,
    sort_into: str | None = None,
    image_size: ImageSizeOption = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    device: DeviceOption = None,
    devices: DeviceCountOption = 1,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """Write each image's predicted class, tags or value, and whether it is out of distribution.

    Args:
        out: A table (.csv or .parquet), Label Studio tasks (.json), or a directory that ends in / for Parquet parts,
            which a rerun resumes.
        sort_into: A directory that receives one subdirectory for each class or tag, with links to its images or
            copies of them. No input is moved or changed.
    """
    launch_workers_if_requested(devices, device)
    result = twinview.predict(
        model,
        data,
        out,
        sort_into=sort_into,
        image_size=image_size,
        device=device,
        overwrite=overwrite,
        **asdict(source_options),
    )
    print_result(result, format_predict_result, json)


def evaluate(
    model: ModelArgument,
    data: DataArgument,
    /,
    *more_data: str,
    out: str | None = None,
    task: TaskName | None = None,
    baseline: list[str] | None = None,
    probe: Literal["lbfgs", "sgd", "tutorial", "wang-liu"] = "lbfgs",
    probe_epochs: float | None = None,
    sample: int | None = None,
    image_size: ImageSizeOption = None,
    baseline_size: int | None = None,
    precision: Precision | None = None,
    classes: ClassListOption = None,
    seed: int = 0,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    device: DeviceOption = None,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """Evaluate an encoder against baselines, or a classifier's predictions, on labeled images.

    An encoder is scored by a linear probe, by kNN and with few labels. A classifier gets its accuracy, per-class
    precision and recall, and calibration error. Tags get their mean average precision, and values their mean absolute
    error.

    Args:
        more_data: Additional labeled datasets to evaluate on.
        out: For a classifier, a page (.html) that shows its most confident errors.
        task: What the labels are. Default: the task of a trained model, or else inferred from the labels.
        baseline: A timm name or a run to compare with, or none. May be repeated. Default: DINOv2-S on a sample.
        probe: The linear probe: L-BFGS on cached features, the SGD protocol of SimCLR or of Wang & Liu with crops and
            flips, or that of the STL-10 tutorial.
        probe_epochs: Epochs of an SGD probe. Default: the paper's.
        sample: Use at most this many labeled images, from every class, for a faster and less precise result.
        baseline_size: Input size of the baselines in pixels.
        precision: bf16 is faster on hardware that supports it. Other commands reuse only features that were cached at
            the default precision.
        seed: Seed of the split and of the few-label subsets.
    """
    result = twinview.evaluate(
        model,
        data,
        *more_data,
        out=out,
        baseline=baseline or (),
        probe=probe,
        probe_epochs=probe_epochs,
        sample=sample,
        image_size=image_size,
        baseline_size=baseline_size,
        precision=precision,
        classes=classes,
        seed=seed,
        task=task,
        device=device,
        overwrite=overwrite,
        **asdict(source_options),
    )
    print_result(result, format_evaluation_result, json)


def export(
    model: ModelArgument,
    /,
    *,
    out: str,
    format: ExportFormat | None = None,
    input: ExportInput = "pixels",
    maps: Flag = False,
    int8: Flag = False,
    false_positive_rate: float | None = None,
    data: str | None = None,
    image_size: ImageSizeOption = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """Export a model that runs without twinview. An encoder outputs h, and a classifier its logits.

    A model with an anomaly model also outputs the anomaly score, the anomaly map and whether the image is anomalous.
    The export is written only if the printed usage code reproduces the model's outputs on real files.

    Args:
        out: The output file, or for timm and transformers the output directory.
        format: The library that will load it. Default: onnx for a .onnx file, torch for .pt2, and otherwise timm, or
            transformers for a model with an adapter or an anomaly model.
        input: The input of an ONNX model: decoded pixels (N, H, W, C) of any size, or a preprocessed tensor
            (N, C, H, W) in [0, 1].
        maps: Output the backbone's feature maps for a tensor of any size, for detection and segmentation.
        int8: Quantize an ONNX model. It is written only if it is faster on this machine and its outputs agree.
        false_positive_rate: The fraction of normal images that may exceed the anomaly threshold. Default: 0.01.
        data: The images to verify the export on. Default: the run's training images.
    """
    result = twinview.export(
        model,
        out,
        format,
        input=input,
        maps=maps,
        int8=int8,
        false_positive_rate=false_positive_rate,
        data=data,
        image_size=image_size,
        overwrite=overwrite,
        **asdict(source_options),
    )
    print_result(result, format_export_result, json)
