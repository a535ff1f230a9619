"""Quantization of an ONNX network to int8, which is accepted only if it is faster and its outputs are preserved."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from twinview.errors import TwinviewError, format_parameter
from twinview.exporters.request import ExportRequest
from twinview.models.embedding import decode_dataset
from twinview.models.encoder import Encoder
from twinview.models.input_batches import convert_to_model_input
from twinview.utils.logging import logger
from twinview.utils.sampling import sample_indices
from twinview.utils.typing import Array

Feed = dict[str, Array]  # One batch, by input name.
Outputs = dict[str, Array]  # A network's outputs for all feeds, by name.

BATCH_SIZE = 8  # Images per feed. Calibration and validation are split between whole feeds.
CALIBRATION_FRACTION = 0.25  # These images set the activation ranges, and the others validate the result.
MIN_IMAGE_COUNT = 32  # The smallest count that gives one feed for calibration and three for validation.
# The documented acceptance limits: the fraction of a classifier's predictions that must be unchanged, the mean cosine
# similarity of an encoder's centered embeddings, and the speed relative to float32 that justifies any loss.
MIN_AGREEMENT = 0.97
MIN_COSINE_SIMILARITY = 0.98
MIN_SPEEDUP = 1.1
# The root-mean-square change of anomaly scores or regression outputs, relative to their standard deviation. As
# independent noise it gives a correlation of `MIN_COSINE_SIMILARITY`, but it also bounds a common shift.
MAX_SCORE_ERROR = 0.2
MIN_SCORE_STD = 1e-12  # Avoids a division by zero if all scores are equal.


def create_cpu_session(path: Path) -> Any:
    """Load an ONNX file for inference on the CPU.

    Args:
        path: The file.

    Returns:
        An `onnxruntime.InferenceSession`.
    """
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def quantize_network(float_path: Path, request: ExportRequest, has_external_data: bool) -> Path:
    """Quantize a network, and compare it with the float32 one on images that were not used for calibration.

    Args:
        float_path: The float32 network, without preprocessing. Its shape annotations are removed in place.
        request: The export, which supplies the images.
        has_external_data: Whether the weights are too large to embed in the file.

    Returns:
        The path of the quantized network, beside `float_path`.

    Raises:
        TwinviewError: If there are too few images, or the result is too inaccurate or not fast enough.
    """
    if len(request.images) < MIN_IMAGE_COUNT:
        raise TwinviewError(
            f"{format_parameter('int8', True)} needs at least {MIN_IMAGE_COUNT} real images for calibration and "
            f"validation, got {len(request.images)}. Set {format_parameter('data')} to more images."
        )
    network = onnx.load(float_path, load_external_data=False)
    del network.graph.value_info[:]  # The quantizer changes some shapes, and would then reject these annotations.
    onnx.save(network, float_path)
    feeds = _create_feeds(request, input_name=network.graph.input[0].name)
    calibration_count = max(1, round(CALIBRATION_FRACTION * len(feeds)))
    validation_feeds = feeds[calibration_count:]
    float_outputs, float_seconds = _run_network(float_path, validation_feeds)

    int8_path = float_path.with_name("int8.onnx")
    _run_quantizer(
        float_path, int8_path, feeds[:calibration_count], request.model.spec.is_transformer, has_external_data
    )
    int8_outputs, int8_seconds = _run_network(int8_path, validation_feeds)

    is_accurate, accuracy_description = _compare_outputs(request.model, float_outputs, int8_outputs)
    speedup = float_seconds / int8_seconds
    description = f"int8 gives {accuracy_description}, at {speedup:.1f} times the speed of float32 on this machine"
    if not is_accurate or speedup < MIN_SPEEDUP:
        raise TwinviewError(
            f"{description} ({MIN_SPEEDUP} required), so the export was not written. Omit {format_parameter('int8')}."
        )
    logger.info(f"{description}.")
    return int8_path


class _FeedReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    """Supplies a list of feeds to the calibrator."""

    def __init__(self, feeds: list[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def _create_feeds(request: ExportRequest, input_name: str) -> list[Feed]:
    decoded = decode_dataset(request.model, request.images)
    batches = np.array_split(sample_indices(len(decoded)), len(decoded) // BATCH_SIZE)
    return [
        {input_name: convert_to_model_input(decoded[indices], request.model.device).contiguous().numpy()}
        for indices in batches
    ]


def _run_quantizer(
    float_path: Path, int8_path: Path, calibration_feeds: list[Feed], is_transformer: bool, has_external_data: bool
) -> None:
    options = {"per_channel": True, "reduce_range": True, "use_external_data_format": has_external_data}
    with _suppress_root_warnings():
        if is_transformer:  # Its activations have no fixed range, so they are quantized at run time.
            quantization.quantize_dynamic(float_path, int8_path, op_types_to_quantize=["MatMul"], **options)
        else:
            quantization.quantize_static(
                float_path,
                int8_path,
                _FeedReader(calibration_feeds),
                op_types_to_quantize=["Conv", "Relu", "Add"],
                activation_type=quantization.QuantType.QUInt8,
                **options,
            )


@contextmanager
def _suppress_root_warnings() -> Iterator[None]:
    """Hide the advice that the quantizer logs with `logging.warning`, and leave the logging config as it was."""
    previous_level = logging.root.manager.disable
    handler = logging.NullHandler()  # If the root logger has no handler, `logging.warning` installs a permanent one.
    logging.root.addHandler(handler)
    logging.disable(max(previous_level, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(previous_level)
        logging.root.removeHandler(handler)


def _run_network(path: Path, feeds: list[Feed]) -> tuple[Outputs, float]:
    """Return each output for all feeds, and the seconds that they took after a warm-up run."""
    session = create_cpu_session(path)
    session.run(None, feeds[0])
    start_time = time.perf_counter()
    batch_outputs = [session.run(None, feed) for feed in feeds]
    seconds = time.perf_counter() - start_time
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(np.concatenate, zip(*batch_outputs, strict=True)), strict=True)), seconds


def _compare_outputs(model: Encoder, float_outputs: Outputs, int8_outputs: Outputs) -> tuple[bool, str]:
    """Return whether every output is within its limit, and a phrase that gives the measurements."""
    if "head_output" in float_outputs:
        comparisons = [_compare_scores(float_outputs["head_output"], int8_outputs["head_output"], "values")]
    elif model.classes:
        comparisons = [_compare_predictions(model, float_outputs, int8_outputs)]
    else:
        comparisons = [_compare_embeddings(float_outputs["embeddings"], int8_outputs["embeddings"])]
    if "anomaly_score" in float_outputs:
        comparisons.append(
            _compare_scores(float_outputs["anomaly_score"], int8_outputs["anomaly_score"], "anomaly scores")
        )
        comparisons.append(
            _check_agreement(float_outputs["is_anomalous"] == int8_outputs["is_anomalous"], "anomaly flag")
        )
    results, descriptions = zip(*comparisons, strict=True)
    return all(results), ", ".join(descriptions)


def _compare_predictions(model: Encoder, float_outputs: Outputs, int8_outputs: Outputs) -> tuple[bool, str]:
    """Return whether enough labels and out-of-distribution flags are unchanged, and a phrase that says how many."""
    float_labels, int8_labels = (
        model.task.predict(outputs["logits"]).labels for outputs in (float_outputs, int8_outputs)
    )
    is_unchanged = np.array(float_labels) == np.array(int8_labels)
    if "unfamiliar" in float_outputs:
        is_unchanged &= float_outputs["unfamiliar"] == int8_outputs["unfamiliar"]
    return _check_agreement(is_unchanged, "prediction")


def _check_agreement(is_unchanged: Array, output_description: str) -> tuple[bool, str]:
    """Return whether enough of the mask `is_unchanged` (N,) is true, and a phrase that says how much."""
    agreement = float(is_unchanged.mean())
    description = (
        f"the same {output_description} for {agreement:.1%} of {len(is_unchanged)} images "
        f"({MIN_AGREEMENT:.0%} required)"
    )
    return agreement >= MIN_AGREEMENT, description


def _compare_scores(float_scores: Array, int8_scores: Array, output_description: str) -> tuple[bool, str]:
    """Return whether the scores (N,) changed little enough, and a phrase that says how much."""
    error = float(np.sqrt(np.square(int8_scores - float_scores).mean()) / max(float_scores.std(), MIN_SCORE_STD))
    description = f"{output_description} that differ by {error:.2f} standard deviations ({MAX_SCORE_ERROR} allowed)"
    return error <= MAX_SCORE_ERROR, description


def _compare_embeddings(float_embeddings: Array, int8_embeddings: Array) -> tuple[bool, str]:
    """Return whether the embeddings are similar enough, and a phrase that says how similar."""
    mean = float_embeddings.mean(0)  # A component that all embeddings share would hide their errors.
    expected = float_embeddings - mean
    actual = int8_embeddings - mean
    similarities = (expected * actual).sum(1) / np.linalg.norm(expected, axis=1) / np.linalg.norm(actual, axis=1)
    similarity = float(similarities.mean())
    description = (
        f"centered embeddings with a mean cosine similarity of {similarity:.3f} ({MIN_COSINE_SIMILARITY} required)"
    )
    return similarity >= MIN_COSINE_SIMILARITY, description
