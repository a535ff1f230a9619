"""The computation of every output that an export can have."""

from torch import Tensor

from twinview.models.encoder import Encoder


def compute_outputs(model: Encoder, images: Tensor, anomaly_threshold: float | None) -> dict[str, Tensor]:
    """Run a model once, with operations that can be exported.

    Args:
        model: A model in eval mode.
        images: Images of shape (B, C, H, W) in [0, 1].
        anomaly_threshold: The score above which `is_anomalous` is true, or None to omit the anomaly outputs.

    Returns:
        The embeddings, and the outputs of any supervised head and of the detectors, by name.
    """
    standardized_images = (images - model.mean) / model.std  # `standardize` would also change the memory format.
    outputs: dict[str, Tensor] = {}
    if anomaly_threshold is None:
        features = model.forward_features(standardized_images)
    else:
        features, (scores, maps, _) = model.forward_with_anomalies(standardized_images)
        outputs |= {"anomaly_score": scores, "anomaly_map": maps, "is_anomalous": scores > anomaly_threshold}
    outputs["embeddings"] = model.compute_embeddings(features)
    if model.classes:
        head_output = model.head(outputs["embeddings"])
        outputs |= {model.task.head_output_name: head_output} | model.task.decode_outputs(head_output)
    if model.ood_detector is not None:
        # Its distances are scaled so that the threshold is 1.
        outputs["unfamiliar"] = model.ood_detector(model.select_image_features(features)) > 1
    return outputs
