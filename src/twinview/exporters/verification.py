"""Verification that an export reproduces the model: on synthetic images, and through its usage code on real files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from twinview.errors import TwinviewError, format_parameter
from twinview.exporters.base import ExportedModel
from twinview.exporters.decision_checks import count_changed_flags, count_changed_labels, measure_value_error
from twinview.exporters.file_sample import FileSample
from twinview.exporters.request import ExportRequest
from twinview.exporters.usage_code import InferenceResult, UsageCode
from twinview.feature_cache import extract_features, stream_anomaly_maps
from twinview.models.anomaly_detector import select_top_patches
from twinview.models.encoder import Encoder
from twinview.models.input_batches import convert_to_model_input

Network = Callable[[Tensor], Tensor | Sequence[Tensor]]
# Outputs of shape (N, D), each with its own scale and so its own error: the embeddings, the logits or all feature maps,
# followed by any anomaly scores and anomaly maps.
OutputGroups = list[Tensor]

GROUP_DESCRIPTIONS = ("export", "export's anomaly score", "export's anomaly map")
NETWORK_TOLERANCE = 1e-3  # The relative error that another runtime's float32 arithmetic may always cause.
# A deep network that is barely trained amplifies rounding. Weights perturbed by this relative amount show how much
# another order of summation may change its output, and its export may differ by this multiple of that change.
WEIGHT_PERTURBATION = 1e-6
PERTURBATION_MARGIN = 10
# The documented limits for a real file: a relative error, or this multiple of the error that half an 8-bit level of
# pixel noise causes, whichever is larger.
FILE_TOLERANCE = 0.01
NOISE_MARGIN = 3
# The synthetic batch differs from the traced example in every dynamic dimension, to show that they are dynamic.
SYNTHETIC_BATCH_SIZE = 3
SYNTHETIC_HEIGHT_MARGIN = 32
SYNTHETIC_WIDTH_MARGIN = 64
MIN_OUTPUT_SCALE = 1e-12  # Avoids a division by zero if the outputs are all zero.
MAX_RUNTIME_ERROR_LENGTH = 200  # A runtime's message may include a whole graph.


@dataclass(frozen=True)
class VerificationResult:
    """How closely an export matches its model.

    Attributes:
        network_error: The largest relative error of the network alone, on synthetic images.
        file_error: The largest relative error of the usage code against `predict` or `embed`, if files were checked.
        file_count: The number of files that were checked.
        changed_label_count: For a classifier, the number of those files whose label differs from `predict`'s.
        value_error: For a regression model, the largest difference from `predict`'s values and bounds, in their unit.
        anomaly_score_error: Like `file_error`, for the anomaly score against that of `anomalies`.
        anomaly_map_error: Like `file_error`, for the anomaly map.
        changed_flag_count: The number of those files whose anomaly flag differs from that of `anomalies`.
    """

    network_error: float
    file_error: float | None = None
    file_count: int = 0
    changed_label_count: int | None = None
    value_error: float | None = None
    anomaly_score_error: float | None = None
    anomaly_map_error: float | None = None
    changed_flag_count: int | None = None


@torch.no_grad()
def verify_export(request: ExportRequest, exported: ExportedModel) -> VerificationResult:
    """Compare a staged export with its model.

    Args:
        request: The export, with the model and the files to compare on.
        exported: The export, loaded back from its staged files.

    Returns:
        The measured errors.

    Raises:
        TwinviewError: If the export fails to run, an error exceeds its limit, or it misapplies a threshold.
    """
    network = _create_reference_network(request)
    network_error = _verify_network(request, exported, network)
    sample = request.file_sample
    if sample is None:
        return VerificationResult(network_error)

    images = convert_to_model_input(sample.decoded[np.arange(len(sample.paths))], request.model.device).contiguous()
    expected = _compute_expected_outputs(request, sample, network, images)
    results = _run_usage_code(exported.usage_code, sample)
    actual = _concatenate_groups([_group_outputs(request, result.values) for result in results])
    errors = _compute_file_errors(actual, expected)
    limited_errors = errors if request.anomaly_threshold is None else _mask_tie_errors(errors, actual, expected)
    if limited_errors.max() > FILE_TOLERANCE:
        # Another library's resize rounds some pixels the other way, and some networks are sensitive to that. The
        # noise error also includes what int8, or a lower precision in `predict`, accounts for.
        reference = exported.forward if request.options.is_quantized else network
        _check_file_errors(limited_errors, _compute_noise_errors(request, reference, images, expected), sample)
    file_error, *anomaly_errors = errors.amax(1).tolist()
    anomaly_score_error, anomaly_map_error = anomaly_errors or (None, None)
    return VerificationResult(
        network_error=network_error,
        file_error=file_error,
        file_count=len(sample.paths),
        changed_label_count=count_changed_labels(request, results, actual[0], expected[0]),
        value_error=measure_value_error(request, results, actual[0], expected[0]),
        anomaly_score_error=anomaly_score_error,
        anomaly_map_error=anomaly_map_error,
        changed_flag_count=count_changed_flags(request, results, actual[1:], expected[1:]),
    )


class _AnomalyNetwork(nn.Module):
    """Returns a model's embeddings or logits, its anomaly scores and its anomaly maps."""

    def __init__(self, model: Encoder) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> list[Tensor]:
        model = self.model
        features, (scores, maps, _) = model.forward_with_anomalies(model.standardize(images))
        embeddings = model.compute_embeddings(features)
        return [model.head(embeddings) if model.classes else embeddings, scores, maps]


def _create_reference_network(request: ExportRequest) -> nn.Module:
    """Return twinview's own module for `request.value_output_names`."""
    if request.options.outputs_feature_maps:
        return request.model.feature_maps()
    return request.model if request.anomaly_threshold is None else _AnomalyNetwork(request.model)


def _verify_network(request: ExportRequest, exported: ExportedModel, network: nn.Module) -> float:
    """Check the exported network on random images, and return its largest relative error."""
    height, width = request.input_shape
    if request.accepts_any_size:
        height += SYNTHETIC_HEIGHT_MARGIN
        width += SYNTHETIC_WIDTH_MARGIN
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(SYNTHETIC_BATCH_SIZE, request.model.spec.bands, height, width, generator=generator)
    expected = _group_outputs(request, network(images))
    try:
        outputs = _group_outputs(request, exported.forward(images))
        actual = [output.view_as(expected_output) for output, expected_output in zip(outputs, expected, strict=True)]
    except Exception as error:  # Each runtime has different exceptions.
        raise TwinviewError(
            f"The export fails to run, so it was not written: {str(error)[:MAX_RUNTIME_ERROR_LENGTH]}"
        ) from error

    errors = _compute_max_errors(actual, expected)
    # Quantization has separate limits.
    if request.options.is_quantized or all(group_error <= NETWORK_TOLERANCE for group_error in errors):
        return max(errors)
    perturbed = _group_outputs(request, _run_with_perturbed_weights(network, images))
    rounding_errors = _compute_max_errors(perturbed, expected)
    for description, group_error, rounding_error in zip(GROUP_DESCRIPTIONS, errors, rounding_errors, strict=False):
        limit = max(NETWORK_TOLERANCE, PERTURBATION_MARGIN * rounding_error)
        if not group_error <= limit:  # The negation also rejects NaN.
            raise TwinviewError(
                f"The {description} differs from the model by {group_error:.1%}, where the limit is {limit:.1%}, so it "
                "was not written."
            )
    return max(errors)


def _compute_max_errors(actual: OutputGroups, expected: OutputGroups) -> list[float]:
    return [
        float((actual_output - expected_output).abs().max() / expected_output.abs().max().clamp(min=MIN_OUTPUT_SCALE))
        for actual_output, expected_output in zip(actual, expected, strict=True)
    ]


def _run_with_perturbed_weights(network: nn.Module, images: Tensor) -> Tensor | Sequence[Tensor]:
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: weight * (1 + WEIGHT_PERTURBATION * torch.randn(weight.shape, generator=generator))
        for name, weight in network.named_parameters()
    }
    outputs: Tensor | Sequence[Tensor] = torch.func.functional_call(network, weights, images)
    return outputs


def _compute_expected_outputs(
    request: ExportRequest, sample: FileSample, network: nn.Module, images: Tensor
) -> OutputGroups:
    """Compute twinview's outputs for the sampled files, by the same path as `predict`, `embed` and `anomalies`."""
    if request.options.outputs_feature_maps:
        return _run_per_image(request, network, images)
    anomaly_outputs = []
    if request.anomaly_threshold is not None:
        _, scores, maps = zip(*stream_anomaly_maps(request.model, sample.decoded), strict=True)
        anomaly_outputs = [np.concatenate(scores), np.concatenate(maps)]
    features = extract_features(request.model, sample.decoded)
    first_output = features.compute_head_outputs() if request.classes else features.to_numpy()
    return _group_outputs(request, [torch.from_numpy(output) for output in (first_output, *anomaly_outputs)])


def _run_usage_code(usage_code: UsageCode, sample: FileSample) -> list[InferenceResult]:
    """Run the usage code on each of the sampled files."""
    results = []
    for path, name in zip(sample.paths, sample.decoded.images.paths, strict=True):
        try:
            results.append(usage_code.run_inference(path))
        except Exception as error:  # Each runtime and decoder has different exceptions.
            raise TwinviewError(
                f"The export's usage code fails on image {name}, so the export was not written: "
                f"{str(error)[:MAX_RUNTIME_ERROR_LENGTH]}"
            ) from error
    return results


def _compute_file_errors(actual: OutputGroups, expected: OutputGroups) -> Tensor:
    """Compute the relative error (G, N) of each of G groups on each file. It is infinite if the output holds NaN."""
    errors = []
    for actual_output, expected_output in zip(actual, expected, strict=True):
        norms = expected_output.norm(dim=1)
        # Logits near a decision boundary are close to zero, so dividing by their norm would inflate the error.
        scales = norms.clamp(min=max(float(norms.median()), MIN_OUTPUT_SCALE))
        errors.append((actual_output - expected_output).norm(dim=1) / scales)
    return torch.nan_to_num(torch.stack(errors), nan=torch.inf)


def _mask_tie_errors(errors: Tensor, actual: OutputGroups, expected: OutputGroups) -> Tensor:
    """Return `errors` (G, N) with zero for the embeddings or logits of a file whose top patches differ.

    The patch summary averages the tokens of the top patches, so it is discontinuous where two patches are tied. The
    limit on the anomaly map still applies to such a file, and shows that the difference is a tie.
    """
    _, actual_indices = select_top_patches(actual[-1])
    _, expected_indices = select_top_patches(expected[-1])
    has_tie = (actual_indices.sort().values != expected_indices.sort().values).any(1)
    return torch.cat([errors[:1].masked_fill(has_tie, 0), errors[1:]])


def _compute_noise_errors(request: ExportRequest, network: Network, images: Tensor, expected: OutputGroups) -> Tensor:
    """Compute the relative error (G, N) that uniform noise of up to half an 8-bit level causes."""
    noise = (torch.rand(images.shape, generator=torch.Generator().manual_seed(0)) - 0.5) / 255
    return _compute_file_errors(_run_per_image(request, network, images + noise), expected)


def _check_file_errors(errors: Tensor, noise_errors: Tensor, sample: FileSample) -> None:
    """Raise if an error exceeds its limit, which is per file so that one sensitive image cannot loosen all limits."""
    median_errors = noise_errors.median(dim=1, keepdim=True).values
    limits = (NOISE_MARGIN * torch.maximum(noise_errors, median_errors)).clamp(min=FILE_TOLERANCE)
    group_index, file_index = divmod(int((errors / limits).argmax()), errors.shape[1])
    error = errors[group_index, file_index]
    limit = limits[group_index, file_index]
    if error <= limit:
        return
    raise TwinviewError(
        f"On real files the {GROUP_DESCRIPTIONS[group_index]} differs from the model by {error:.1%} (image "
        f"{sample.decoded.images.paths[file_index]}), where the limit is {limit:.1%}, so it was not written. "
        f"Try another {format_parameter('format')}, or {format_parameter('input', 'tensor')}."
    )


def _run_per_image(request: ExportRequest, network: Network, images: Tensor) -> OutputGroups:
    return _concatenate_groups([_group_outputs(request, network(image)) for image in images.split(1)])


def _concatenate_groups(batches: list[OutputGroups]) -> OutputGroups:
    return [torch.cat(outputs) for outputs in zip(*batches, strict=True)]


def _group_outputs(request: ExportRequest, outputs: Tensor | Sequence[Tensor]) -> OutputGroups:
    """Flatten each of a network's outputs to (N, D). Feature maps are concatenated into one group."""
    if isinstance(outputs, Tensor):
        outputs = [outputs]
    flattened = [output.reshape(len(output), -1) for output in outputs]
    return [torch.cat(flattened, dim=1)] if request.options.outputs_feature_maps else flattened
