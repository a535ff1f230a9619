"""The objectives of feature distillation."""

from typing import override

from torch import Tensor
from torch.nn import functional as F

from twinview.checkpoint.metadata import MetricsRecord
from twinview.training.objectives.base import BatchOutputs, Objective

MIN_OUTPUT_STD = 1e-6  # Keeps the loss finite if an output of the teacher's head is constant.


class DistillationObjective(Objective):
    """Cosine distance between the student's embedding of a view and the teacher's centered embedding of the image.

    The cosine leaves the student's scale free, as Muon requires. A least-squares fit of the student's projection sets
    the scale after training.

    Args:
        targets: The teacher's embedding of every image in the dataset, of shape (N, D).
        head_weight: The weight of the teacher's classifier, of shape (K, D), if it has one. It adds the cosine
            distance between the centered logits, which emphasizes the directions that determine the class.
    """

    targets: Tensor
    head_weight: Tensor | None

    def __init__(self, targets: Tensor, head_weight: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("targets", targets - targets.mean(0), persistent=False)
        if head_weight is not None:
            head_weight = self._normalize_head_weight(head_weight)
        self.register_buffer("head_weight", head_weight, persistent=False)

    @override
    def compute_loss(self, batch: BatchOutputs, local_slice: slice) -> Tensor:
        view_count, batch_size, _ = batch.outputs.shape
        targets = self.targets[batch.indices[local_slice]]
        embeddings = batch.outputs[:, local_slice].to(targets.dtype)
        distances = 1 - F.cosine_similarity(embeddings, targets[None], dim=-1)
        if self.head_weight is not None:
            distances = self._add_head_distances(distances, embeddings, targets, self.head_weight)
        return distances.sum() / (view_count * batch_size)

    @override
    def compute_step_metrics(self, batch: BatchOutputs) -> MetricsRecord:
        similarities = F.cosine_similarity(batch.outputs.float(), self.targets[batch.indices][None], dim=-1)
        return {"cosine": float(similarities.mean())}

    def _normalize_head_weight(self, head_weight: Tensor) -> Tensor:
        return head_weight - head_weight.mean(0)  # A softmax ignores a common offset.

    def _add_head_distances(
        self, distances: Tensor, embeddings: Tensor, targets: Tensor, head_weight: Tensor
    ) -> Tensor:
        """Add a term to `distances` (V, B), from the student's `embeddings` (V, B, D) and the `targets` (B, D)."""
        return distances + 1 - F.cosine_similarity(embeddings @ head_weight.T, (targets @ head_weight.T)[None], dim=-1)


class OutputDistillationObjective(DistillationObjective):
    """Adds the squared error of each head output instead, because each tag or value has a meaning of its own.

    The outputs are those of the normalized embeddings, so the student's scale is still free. Each is divided by its
    standard deviation in the teacher, which gives the term the range of a cosine distance.
    """

    @override
    def _normalize_head_weight(self, head_weight: Tensor) -> Tensor:
        output_std = (F.normalize(self.targets) @ head_weight.T).std(0, correction=0)
        return head_weight / output_std.clamp(min=MIN_OUTPUT_STD)[:, None]

    @override
    def _add_head_distances(
        self, distances: Tensor, embeddings: Tensor, targets: Tensor, head_weight: Tensor
    ) -> Tensor:
        errors = (F.normalize(embeddings, dim=-1) - F.normalize(targets)) @ head_weight.T
        return distances + errors.square().mean(-1) / 2
