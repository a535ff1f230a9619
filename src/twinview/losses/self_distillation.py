"""The losses without negatives in which one view predicts the network's own, detached output for another view."""

from torch import Tensor

from twinview.config.types import PositiveFloat
from twinview.losses.validation import detach_targets, disable_autocast
from twinview.ops.linalg import normalize_rows, promote_to_float32
from twinview.utils.validation import validate_argument


def simsiam(predictions: Tensor, targets: Tensor) -> Tensor:
    """Compute SimSiam's negative cosine similarity (Chen and He, "Exploring Simple Siamese...", 2021, Equation 1).

    Args:
        predictions: The predictor's outputs for one view, of shape (N, D).
        targets: The projections of another view, of shape (N, D), or of T views, (T, N, D). They get no gradient.

    Returns:
        The mean loss, from -1 to 1, as a scalar tensor.

    Raises:
        TwinviewError: If the shapes are inconsistent.
    """
    return -(normalize_rows(detach_targets(predictions, targets)) * normalize_rows(predictions)).sum(-1).mean()


def byol(predictions: Tensor, targets: Tensor) -> Tensor:
    """Compute BYOL's squared distance of unit vectors (Grill et al., "Bootstrap Your Own Latent", 2020, Equation 2).

    Args:
        predictions: The predictor's outputs for one view, of shape (N, D).
        targets: The momentum encoder's projections of another view, of shape (N, D), or of T views, (T, N, D). They
            get no gradient.

    Returns:
        The mean of `2 - 2 cos`, from 0 to 4, as a scalar tensor.

    Raises:
        TwinviewError: If the shapes are inconsistent.
    """
    return 2 + 2 * simsiam(predictions, targets)


@disable_autocast
def dino(
    student_logits: Tensor,
    teacher_logits: Tensor,
    center: Tensor,
    *,
    temperature: float = 0.1,
    teacher_temperature: float = 0.04,
) -> Tensor:
    """Compute DINO's cross-entropy to a centered, sharpened teacher (Caron et al., 2021, Algorithm 1).

    Args:
        student_logits: The student's scores of K prototypes for one view, of shape (N, K).
        teacher_logits: The teacher's scores for another view, of shape (N, K), or for T views, (T, N, K). They get no
            gradient.
        center: A moving average of the teacher's scores, of shape (K,).
        temperature: The student's temperature, above 0.
        teacher_temperature: The teacher's temperature, above 0.

    Returns:
        The mean loss, as a scalar tensor.

    Raises:
        TwinviewError: If the shapes are inconsistent, or a temperature is out of range.
    """
    temperature = float(validate_argument("temperature", temperature, PositiveFloat))
    teacher_temperature = float(validate_argument("teacher_temperature", teacher_temperature, PositiveFloat))
    centered_logits = detach_targets(student_logits, teacher_logits) - center.detach()
    # The cross-entropy is linear in its target, so the teacher's views are averaged first.
    target_probabilities = (centered_logits / teacher_temperature).softmax(-1).mean(0)
    log_probabilities = (promote_to_float32(student_logits) / temperature).log_softmax(-1)
    return -(target_probabilities * log_probabilities).sum(-1).mean()
