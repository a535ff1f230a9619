"""Format the results of `embed`, `predict` and `export`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from twinview.utils.text import format_count

if TYPE_CHECKING:
    from twinview.commands.embed import EmbedResult
    from twinview.commands.export import ExportResult
    from twinview.commands.predict import PredictResult


def format_embed_result(result: EmbedResult) -> Iterator[str]:
    """Format the result of `embed`.

    Args:
        result: The return value of `twinview.embed`.

    Yields:
        The row count and the output path.
    """
    yield f"Wrote {format_count(result['images'], 'row')} to {result['out']}."
    yield "Next: twinview search MODEL DATA --query IMAGE"


def format_predict_result(result: PredictResult) -> Iterator[str]:
    """Format the result of `predict`.

    Args:
        result: The return value of `twinview.predict`.

    Yields:
        The row count, the output path and the fraction of out-of-distribution images.
    """
    yield f"Wrote {format_count(result['images'], 'row')} to {result['out']}."
    if "sort_into" in result:
        counts = ", ".join(f"{name} ({count:,})" for name, count in result["sorted_images"].items())
        yield f"Sorted into {result['sort_into']}: {counts}."
    if result["unfamiliar_images"]:
        yield (
            f"Out of distribution (column `unfamiliar`): {result['unfamiliar_images'] / result['images']:.1%}. "
            "Their predictions are unreliable. Up to 3% is typical of in-distribution images."
        )
    if result["above_chance"] is False:
        yield "Next, to label more images: twinview pick MODEL IMAGES --count 20 --out sheet.html"
    else:
        yield "Next: twinview export MODEL --out classifier.onnx, or twinview distill for a faster model"


def format_export_result(result: ExportResult) -> Iterator[str]:
    """Format the result of `export`.

    Args:
        result: The return value of `twinview.export`.

    Yields:
        The files written, the verification errors, the expected input and the usage code.
    """
    yield f"Wrote {result['out']}. After reloading, its relative error is {result['relative_error']:.0e}."
    for path in result["extra_files"]:
        yield f"Also wrote {path}, which the code below needs."
    if result["file_error"] is not None:
        files = format_count(result["files_checked"], "file")
        yield f"On {files}, the code below differs from twinview by at most {result['file_error']:.2%}."
    if result["labels_changed"] is not None:
        yield f"It gives the same label as predict for {result['files_checked'] - result['labels_changed']} of them."
    if result["value_error"] is not None:
        yield f"Its values and intervals differ from those of predict by at most {result['value_error']:.2g}."
    yield from _describe_export_thresholds(result)
    yield _describe_export_input(result)
    yield "Next, without twinview:"
    yield ""
    yield result["load_with"]


def _describe_export_thresholds(result: ExportResult) -> Iterator[str]:
    if result["anomaly_flags_changed"] is not None:
        agreeing_count = result["files_checked"] - result["anomaly_flags_changed"]
        yield f"It gives the same is_anomalous as twinview anomalies for {agreeing_count} of them."
    if "anomaly_threshold" in result:
        yield (
            f"is_anomalous is true above an anomaly score of {result['anomaly_threshold']:.2f}, which about "
            f"{100 * result['false_positive_rate']:g}% of normal images are expected to exceed."
        )
    if threshold := result.get("decision_threshold"):
        yield (
            f"class_index selects {threshold['positive_class']!r} from a probability of "
            f"{threshold['probability']:.3g}. Use it instead of the largest logit."
        )


def _describe_export_input(result: ExportResult) -> str:
    preprocessing = result["preprocessing"]
    value_range = "in [0, 1]"
    if result["input"] == "standardized":
        value_range += f", standardized with mean {preprocessing['mean']} and std {preprocessing['std']}"
    if result["strides"]:
        return f"Feature maps: {result['channels']} channels at strides {result['strides']}, for images {value_range}."
    if result["input"] == "pixels":
        return "It takes decoded pixels (N, H, W, C) of any size, with color in RGB order. Do not resize or scale them."
    region = "whole image" if preprocessing["fit"] == "whole" else f"central {preprocessing['center_crop']:.1%}"
    height, width = preprocessing.get("input_shape", [preprocessing["image_size"]] * 2)
    return f"It takes the {region} at {width} x {height} px {value_range}."
