"""Fitting of a `PatchAnomalyDetector` to the patch tokens of a sample of images, which may include defective ones.

`tokens` has shape (N, T, P, L, D), as in `anomaly_detector`. It takes most of the memory, so the functions take the
indices of the images to use and never copy more than a batch of it.
"""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from twinview.models.anomaly_detector import MAX_CALIBRATION_COUNT, PatchAnomalyDetector
from twinview.models.anomaly_memory import BASIS_TOKEN_COUNT
from twinview.ops.linalg import matmul_transposed
from twinview.utils.sampling import sample_indices
from twinview.utils.typing import IntArray

BATCH_TOKEN_COUNT = 4096  # Bounds the temporary tensors.
# The numbers of sampled patches from which a covariance, and the moments of a distance or a projection, are estimated.
COVARIANCE_TOKEN_COUNT = 25_000
MOMENT_TOKEN_COUNT = 4000
MEMORY_CANDIDATE_COUNT = 25_000  # The number of sampled patches from which the memory bank is selected.
COVARIANCE_SHRINKAGE = 0.01  # Added to each eigenvalue, relative to the mean eigenvalue.
# The final model is fitted on this fraction of the images, those with the lowest scores.
INLIER_FRACTION = 0.75
# The direction is estimated from this fraction of the images, those with the highest scores.
OUTLIER_FRACTION = 0.1
DIRECTION_WEIGHT = 0.5  # The largest standard deviation of the projection on inliers. That of a layer's distance is 1.
# The weight is multiplied by this power of the cosine similarity of the directions from two halves of the outliers.
# On Kolektor and ELPV, the similarity is 0.71 to 0.88 with defects, and 0.25 to 0.60 without.
AGREEMENT_EXPONENT = 2
FOLD_COUNT = 4
# In h, the logarithm of the score and the mean token each have this fraction of the image vector's squared norm. They
# inform a classifier, without dominating the cosine similarities by which images are clustered and searched.
SUMMARY_WEIGHT = 0.125
# These keep every divisor positive if all images are identical.
MIN_VARIANCE = 1e-8
MIN_STD = 1e-3
MIN_SUMMARY_STD = 0.1


def fit_detector(
    detector: PatchAnomalyDetector, tokens: Tensor, indices: Tensor, *, is_reference: bool, seed: int = 0
) -> None:
    """Fit the buffers that determine a detector's scores.

    Args:
        detector: The detector, which is modified in place.
        tokens: Patch tokens of shape (N, T, P, L, D).
        indices: The images to fit on, on the CPU.
        is_reference: Whether the images are known to be normal. If not, the highest-scoring ones are left out.
        seed: Seed of the sampled patches.
    """
    generator = torch.Generator().manual_seed(seed)
    detector.is_reference.fill_(is_reference)
    detector.direction.zero_()
    _fit_gaussians(detector, tokens, indices, generator)
    inlier_count = max(2, round(INLIER_FRACTION * len(indices)))
    if is_reference or inlier_count >= len(indices):
        _fit_memory(detector, tokens, indices, generator)
        return
    scores, _ = _score_with_gaussians(detector, tokens, indices)
    sorted_indices = indices[scores.argsort(stable=True)]
    inlier_indices = sorted_indices[:inlier_count]
    _fit_gaussians(detector, tokens, inlier_indices, generator)
    _fit_memory(detector, tokens, inlier_indices, generator)

    outlier_count = round(OUTLIER_FRACTION * len(indices))
    if outlier_count < 2:  # Each half needs an image.
        return
    trimmed_indices = sorted_indices[inlier_count:]
    scores, top_indices = _score_with_gaussians(detector, tokens, trimmed_indices)
    positions = scores.topk(outlier_count).indices
    _fit_direction(detector, tokens, trimmed_indices[positions], top_indices[positions], inlier_indices, generator)


def compute_summaries(detector: PatchAnomalyDetector, tokens: Tensor, indices: Tensor) -> Tensor:
    """Compute patch summaries in bounded memory.

    Args:
        detector: A fitted detector.
        tokens: Patch tokens of shape (N, T, P, L, D).
        indices: The M images to score.

    Returns:
        Summaries of shape (M, output_dim). Column 0 is the anomaly score.
    """
    return torch.cat([detector(batch).summaries for batch in iterate_token_batches(tokens, indices)])


def compute_held_out_scores(
    detector: PatchAnomalyDetector, tokens: Tensor, group_ids: IntArray, *, is_reference: bool, seed: int = 0
) -> Tensor:
    """Score each image with a detector that was fitted without it, since a fit lowers the scores of its own images.

    Args:
        detector: Supplies the shapes. It is not modified.
        tokens: Patch tokens of at least two images, of shape (N, T, P, L, D).
        group_ids: The group of each image, of shape (N,). A group stays in one fold if there is a group for each fold.
        is_reference: Whether the images are known to be normal.
        seed: Seed of the folds and of the sampled patches.

    Returns:
        Scores of shape (N,).
    """
    unique_ids, group_indices = np.unique(group_ids, return_inverse=True)
    if len(unique_ids) < FOLD_COUNT:
        group_indices = np.arange(len(tokens))
    shuffled_groups = sample_indices(int(group_indices.max()) + 1, seed=seed)
    fold_ids = torch.from_numpy(shuffled_groups[group_indices] % FOLD_COUNT)
    indices = torch.arange(len(tokens))
    fold_detector = copy.deepcopy(detector)
    scores = tokens.new_empty(len(tokens))
    for fold_id in range(int(fold_ids.max()) + 1):
        held_out_indices = indices[fold_ids == fold_id]
        fit_detector(fold_detector, tokens, indices[fold_ids != fold_id], is_reference=is_reference, seed=seed)
        scores[held_out_indices] = compute_summaries(fold_detector, tokens, held_out_indices)[:, 0]
    return scores


def calibrate_detector(
    detector: PatchAnomalyDetector, scores: Tensor, summaries: Tensor, image_vector_dim: int
) -> None:
    """Fit the buffers that determine a detector's threshold, and the scale of the patch summary in h.

    Args:
        detector: A fitted detector, which is modified in place.
        scores: Held-out scores of at most `MAX_CALIBRATION_COUNT` images.
        summaries: Patch summaries of shape (M, output_dim).
        image_vector_dim: The number of other columns in h. An adapter gives each a mean square of 1.
    """
    detector.calibration_scores.copy_(F.pad(scores, (0, MAX_CALIBRATION_COUNT - len(scores)), value=-torch.inf))
    detector.summary_mean.zero_()
    detector.summary_scale.fill_(1)
    columns = detector.standardize_summaries(summaries)
    variances = columns.var(0, correction=0)
    part_variances = torch.cat([variances[:1], variances[1:].sum().expand(len(variances) - 1)])
    part_stds = part_variances.sqrt().clamp(min=MIN_SUMMARY_STD)
    detector.summary_mean.copy_(columns.mean(0))
    detector.summary_scale.copy_((SUMMARY_WEIGHT * image_vector_dim) ** 0.5 / part_stds)


def iterate_token_batches(tokens: Tensor, indices: Tensor) -> Iterator[Tensor]:
    """Yield the tokens of some images, in batches of about `BATCH_TOKEN_COUNT` patches or of one image.

    Args:
        tokens: Patch tokens of shape (N, T, P, L, D).
        indices: The images, in order.

    Yields:
        Tokens of shape (B, T, P, L, D).
    """
    batch_size = max(1, BATCH_TOKEN_COUNT // (tokens.shape[1] * tokens.shape[2]))
    for batch_indices in indices.split(batch_size):
        yield tokens[batch_indices]


def _fit_gaussians(detector: PatchAnomalyDetector, tokens: Tensor, indices: Tensor, generator: torch.Generator) -> None:
    """Fit each layer's position means, its covariance, and the moments of its Mahalanobis distance."""
    tile_count = len(indices) * tokens.shape[1]
    position_means = torch.zeros_like(tokens[0, 0])  # (P, L, D)
    for index in indices.tolist():
        position_means += tokens[index].sum(0) / tile_count
    image_indices, tile_indices, patch_indices = _sample_patches(tokens, indices, COVARIANCE_TOKEN_COUNT, generator)
    for layer_index, position_mean in enumerate(position_means.unbind(1)):
        sampled_tokens = tokens[image_indices, tile_indices, patch_indices, layer_index]  # (S, D)
        # James-Stein shrinkage: the position means count only as far as they exceed their sampling variance.
        global_mean = position_mean.mean(0)
        within_variance = F.mse_loss(sampled_tokens, position_mean[patch_indices])
        between_variance = (position_mean - global_mean).square().mean().clamp(min=MIN_VARIANCE)
        position_weight = (1 - within_variance / max(tile_count - 1, 1) / between_variance).clamp(min=0)
        mean = global_mean + position_weight * (position_mean - global_mean)

        residuals = sampled_tokens.sub_(mean[patch_indices])
        covariance = residuals.T @ residuals / len(residuals)
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance.cpu())  # MPS lacks this operation.
        eigenvalues = eigenvalues.clamp(min=0) + COVARIANCE_SHRINKAGE * eigenvalues.mean() + MIN_VARIANCE
        whitening = (eigenvectors * eigenvalues.rsqrt() @ eigenvectors.T).to(tokens.device)
        distances = matmul_transposed(residuals[:MOMENT_TOKEN_COUNT], whitening).norm(dim=1)
        detector.mean[layer_index] = mean
        detector.whitening[layer_index] = whitening
        detector.distance_mean[layer_index] = distances.mean()
        detector.distance_std[layer_index] = distances.std(correction=0).clamp(min=MIN_STD)


def _fit_memory(detector: PatchAnomalyDetector, tokens: Tensor, indices: Tensor, generator: torch.Generator) -> None:
    """Fit the detector's memory bank, if it has one."""
    memory = detector.memory
    if memory is None:
        return
    memory.fit_projection(tokens[_sample_patches(tokens, indices, BASIS_TOKEN_COUNT, generator)].flatten(1), generator)
    candidates = _sample_patches(tokens, indices, MEMORY_CANDIDATE_COUNT, generator)
    batches = zip(*(axis_indices.split(BATCH_TOKEN_COUNT) for axis_indices in candidates), strict=True)
    points = torch.cat([memory.project_tokens(tokens[batch].flatten(1)) for batch in batches])
    memory.fit_entries(points, candidates[0], generator)


def _score_with_gaussians(detector: PatchAnomalyDetector, tokens: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scores (M,) of the images `indices`, and the indices (M, K) of their top patches, on the CPU."""
    batches = iterate_token_batches(tokens, indices)
    patch_scores = torch.cat([detector.score_patches(batch, uses_memory=False) for batch in batches])
    scores, top_indices = detector.pool_patch_scores(patch_scores)
    return scores.cpu(), top_indices.cpu()


def _fit_direction(
    detector: PatchAnomalyDetector,
    tokens: Tensor,
    outlier_indices: Tensor,
    top_indices: Tensor,
    inlier_indices: Tensor,
    generator: torch.Generator,
) -> None:
    """Set `detector.direction` to the mean whitened direction of the outliers' top patches, `top_indices` (M, K).

    Without defects, the direction is mostly noise, which raises the scores of the images that it was estimated from. So
    it is scaled by the agreement of two halves of those images.
    """

    def whiten_patches(image_indices: Tensor, tile_indices: Tensor, patch_indices: Tensor) -> Tensor:
        residuals = tokens[image_indices, tile_indices, patch_indices].transpose(0, 1) - detector.mean[:, patch_indices]
        return (residuals @ detector.whitening).transpose(0, 1).flatten(1)  # (S, L * D)

    tile_indices, patch_indices = torch.unravel_index(top_indices.flatten(), tokens.shape[1:3])
    outliers = whiten_patches(outlier_indices.repeat_interleave(top_indices.shape[1]), tile_indices, patch_indices)
    image_directions = F.normalize(outliers).unflatten(0, top_indices.shape).mean(1)  # (M, L * D)
    direction = image_directions.mean(0)
    # The outliers are sorted by score, so alternating gives halves with similar scores.
    similarity = F.cosine_similarity(image_directions[::2].mean(0), image_directions[1::2].mean(0), dim=0)
    weight = DIRECTION_WEIGHT * similarity.clamp(min=0) ** AGREEMENT_EXPONENT
    inliers = whiten_patches(*_sample_patches(tokens, inlier_indices, MOMENT_TOKEN_COUNT, generator))
    projection_std = (inliers @ direction).std(correction=0).clamp(min=MIN_STD)
    detector.direction.copy_((weight * direction / projection_std).view_as(detector.direction))


def _sample_patches(
    tokens: Tensor, indices: Tensor, max_count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Sample patches of the images `indices` without replacement. Return their image, tile and patch indices."""
    shape = (len(indices), tokens.shape[1], tokens.shape[2])
    flat_indices = torch.randperm(shape[0] * shape[1] * shape[2], generator=generator)[:max_count]
    positions, tile_indices, patch_indices = torch.unravel_index(flat_indices, shape)
    return indices[positions], tile_indices, patch_indices
