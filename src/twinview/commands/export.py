"""The `export` command."""

import copy
from dataclasses import replace
from typing import Literal

from twinview.checkpoint.loading import EncoderLike, list_model_files, resolve_encoder
from twinview.commands.result import create_result
from twinview.commands.types import (
    AnnotationsPath,
    ExportFormat,
    ExportInput,
    FrameRate,
    ImageSize,
    LabelColumn,
    Overwrite,
    PathColumn,
)
from twinview.data.factory import DataSource, load_dataset
from twinview.errors import TwinviewError, format_parameter
from twinview.exporters.base import ExportMetadata
from twinview.exporters.pipeline import COMPLETE_FORMATS, ExportDestination, export_model, find_unsupported_component
from twinview.exporters.request import ExportOptions
from twinview.models.anomaly_threshold import DEFAULT_FALSE_POSITIVE_RATE
from twinview.models.encoder import Encoder
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.local_paths import parse_local_path
from twinview.utils.logging import logger
from twinview.utils.typing import PathLike
from twinview.utils.validation import validate_argument

FORMAT_BY_SUFFIX: dict[str, ExportFormat] = {".onnx": "onnx", ".pt2": "torch"}

InputKind = Literal["pixels", "tensor", "standardized"]


class ExportResult(ExportMetadata):
    """The result of `export`, in addition to the keys of `ExportMetadata`.

    Attributes:
        out: The file or directory that was written.
        format: The export format.
        input: What the export takes: decoded "pixels" (N, H, W, C), a "tensor" (N, C, H, W) in [0, 1], or such a
            tensor "standardized" with the model's mean and std.
        outputs: The names of its outputs, in order.
        strides: The stride of each feature map. It is empty without `maps`.
        channels: The channel count of each feature map. It is empty without `maps`.
        relative_error: The largest relative error of the exported network, on random images.
        file_error: The largest relative error of `load_with` on a real file, or None if no file was checked.
        files_checked: The number of real files that `load_with` was run on.
        labels_changed: For a classifier, the number of those files that `load_with` labels differently from `predict`.
        value_error: For a regression model, the largest difference from `predict`'s values and bounds on those files.
        anomaly_score_error: Like `file_error`, for the anomaly score. None if it was not checked.
        anomaly_map_error: Like `file_error`, for the anomaly map. None if it was not checked.
        anomaly_flags_changed: The number of those files whose `is_anomalous` differs from that of `anomalies`.
        extra_files: Files that `load_with` needs besides `out`.
        load_with: Python code that loads the export without twinview, and runs it on an image file.
    """

    out: str
    format: str
    input: InputKind
    outputs: list[str]
    strides: list[int]
    channels: list[int]
    relative_error: float
    file_error: float | None
    files_checked: int
    labels_changed: int | None
    value_error: float | None
    anomaly_score_error: float | None
    anomaly_map_error: float | None
    anomaly_flags_changed: int | None
    extra_files: list[str]
    load_with: str


@manage_cpu_resources
def export(
    model: EncoderLike,
    out: PathLike,
    format: ExportFormat | None = None,
    *,
    input: ExportInput = "pixels",
    maps: bool = False,
    int8: bool = False,
    false_positive_rate: float | None = None,
    data: DataSource = None,
    image_size: ImageSize = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    overwrite: Overwrite = False,
) -> ExportResult:
    """Save a model in a format that loads without twinview. An encoder returns embeddings, and a classifier logits.

    A model with a decision threshold also returns the class index, a multi-label classifier its tags, and a regression
    model the value and its interval. One with an anomaly detector also returns the anomaly score, the anomaly map, and
    whether the score exceeds the threshold.

    The export is written only if its usage code, run on real files, reproduces the model's outputs.

    Args:
        model: A run directory, a model file, a timm model name or an `Encoder`.
        out: The file to write, or for timm and transformers the directory.
        format: The library that will load the export. The default is "onnx" for a .onnx file, "torch" for a .pt2
            file, and otherwise "timm", or "transformers" for a model with an adapter or an anomaly detector.
        input: What an ONNX export takes: decoded "pixels" (N, H, W, C) of any size, or a preprocessed "tensor"
            (N, C, H, W) in [0, 1].
        maps: Whether to export the backbone's feature maps, for detection and segmentation. The export then takes a
            tensor of any height and width.
        int8: Whether to quantize an ONNX export. This fails unless the result is faster on this machine and its
            outputs agree with the model's.
        false_positive_rate: The fraction of good images that may exceed the anomaly threshold. The default is 0.01.
        data: Images to verify the export on. The default is the run's training images.
        image_size: The input size in pixels. The default is the model's.
        path_column: The column of a manifest that holds the image paths.
        label_column: The column of a manifest that holds the labels.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        overwrite: Whether to replace files that twinview did not write, or that were edited since.

    Returns:
        The export's preprocessing, its measured errors and its usage code.

    Raises:
        TwinviewError: If the format cannot represent the model, or the export does not reproduce its outputs.
    """
    path = parse_local_path("out", out)
    encoder = resolve_encoder(copy.deepcopy(model), "cpu", image_size).eval()
    directory_format = "transformers" if find_unsupported_component(encoder) and not maps else "timm"
    default_format = FORMAT_BY_SUFFIX.get(path.suffix.lower(), directory_format)
    export_format = validate_argument("format", format or default_format, ExportFormat)
    options = _create_options(export_format, validate_argument("input", input, ExportInput), maps, int8)
    destination = ExportDestination(path, export_format, overwrite, list_model_files(model))
    options = replace(options, false_positive_rate=_resolve_false_positive_rate(encoder, maps, false_positive_rate))
    dataset = (
        None
        if data is None
        else load_dataset(data, path_column=path_column, label_column=label_column, annotations=annotations, fps=fps)
    )

    summary = export_model(encoder, destination, options, dataset)
    verification = summary.verification
    if not verification.file_count:
        logger.warning(
            f"The export was verified on synthetic images only. Set {format_parameter('data')} to verify it on real "
            "files."
        )
    extractor = encoder.feature_maps() if maps else None
    result = ExportResult(
        **summary.metadata,
        out=str(path),
        format=export_format,
        input=_get_input_kind(export_format, options),
        outputs=summary.output_names,
        strides=extractor.strides if extractor else [],
        channels=extractor.channels if extractor else [],
        relative_error=verification.network_error,
        file_error=verification.file_error,
        files_checked=verification.file_count,
        labels_changed=verification.changed_label_count,
        value_error=verification.value_error,
        anomaly_score_error=verification.anomaly_score_error,
        anomaly_map_error=verification.anomaly_map_error,
        anomaly_flags_changed=verification.changed_flag_count,
        extra_files=[str(extra_path) for extra_path in summary.extra_paths],
        load_with=summary.usage_code,
    )
    return create_result("export", result)


def _create_options(export_format: str, export_input: str, maps: bool, int8: bool) -> ExportOptions:
    """Check that the command's options are compatible, and combine them."""
    if int8 and export_format != "onnx":
        raise TwinviewError(
            f"{format_parameter('int8', True)} requires {format_parameter('format', 'onnx')}, "
            f"got {format_parameter('format', export_format)}."
        )
    if int8 and maps:
        raise TwinviewError(
            f"{format_parameter('int8', True)} cannot be combined with {format_parameter('maps', True)}."
        )
    if maps and export_format in ("torchvision", "transformers"):
        raise TwinviewError(
            f"{format_parameter('maps', True)} requires the format timm, torch or onnx, "
            f"got {format_parameter('format', export_format)}."
        )
    includes_preprocessing = export_format == "onnx" and export_input == "pixels" and not maps
    return ExportOptions(outputs_feature_maps=maps, includes_preprocessing=includes_preprocessing, is_quantized=int8)


def _resolve_false_positive_rate(model: Encoder, maps: bool, false_positive_rate: float | None) -> float | None:
    """Return the rate that sets the anomaly threshold, or None if the export has no anomaly outputs."""
    if model.anomaly_detector is not None and not maps:
        return DEFAULT_FALSE_POSITIVE_RATE if false_positive_rate is None else false_positive_rate
    if false_positive_rate is None:
        return None
    argument = format_parameter("false_positive_rate", false_positive_rate)
    if maps:
        raise TwinviewError(f"{argument} cannot be combined with {format_parameter('maps', True)}.")
    raise TwinviewError(
        f"{argument} requires an anomaly detector, and {model.name} has none. "
        f"Run `twinview adapt` with {format_parameter('patches', True)}."
    )


def _get_input_kind(export_format: str, options: ExportOptions) -> InputKind:
    if options.includes_preprocessing:
        return "pixels"
    return "tensor" if export_format in COMPLETE_FORMATS else "standardized"
