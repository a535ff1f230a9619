"""The contrastive objective: views of one image are positives, and views of other images are negatives."""

from typing import override

import torch
from torch import Tensor

from twinview import metrics
from twinview.checkpoint.metadata import MetricsRecord
from twinview.config.recipe import Recipe
from twinview.config.schema import LossConfig
from twinview.data.image_dataset import ImageDataset
from twinview.losses.contrastive import compute_chance_loss, contrastive_loss
from twinview.losses.memory_bank import MemoryBank
from twinview.models.encoder import Encoder
from twinview.training.objectives.base import BatchOutputs, Objective
from twinview.training.objectives.embedding_metrics import compute_embedding_metrics
from twinview.utils.typing import IntArray


class ContrastiveObjective(Objective):
    """One of the built-in contrastive losses.

    Args:
        config: Selects the loss and its hyperparameters.
        groups: Group id of every image in the dataset, of shape (N,), or None if the images have no groups.
        bank: A memory bank that supplies the negatives. Each call of `compute_loss` updates it.
    """

    has_monitor_metrics = True
    groups: Tensor | None

    def __init__(self, config: LossConfig, groups: IntArray | None = None, bank: MemoryBank | None = None) -> None:
        super().__init__()
        self.config = config
        self.bank = bank
        self.register_buffer("groups", None if groups is None else torch.from_numpy(groups), persistent=False)

    @classmethod
    def from_recipe(cls, recipe: Recipe, encoder: Encoder, dataset: ImageDataset) -> ContrastiveObjective:
        """Create the objective of a run.

        Args:
            recipe: Selects the loss, and whether it has a memory bank.
            encoder: Gives the dimension of the bank's vectors.
            dataset: The training set, which gives the groups and the size of the bank.

        Returns:
            The objective, on the CPU.
        """
        bank = MemoryBank(len(dataset), encoder.get_output_dim("z"), recipe.bank_momentum) if recipe.bank else None
        return cls(recipe, dataset.encode_groups(), bank)

    @override
    def compute_loss(self, batch: BatchOutputs, local_slice: slice) -> Tensor:
        groups = self.groups
        if groups is not None and self.bank is None:  # With a bank, the negatives come from the whole dataset.
            groups = groups[batch.indices]
        loss = contrastive_loss(
            batch.outputs, self.config, groups=groups, bank=self.bank, indices=batch.indices, rows=local_slice
        )
        if self.bank is not None:
            self.bank.update(batch.indices, *batch.outputs)
        return loss

    @override
    def compute_step_metrics(self, batch: BatchOutputs) -> MetricsRecord:
        view_count, batch_size, _ = batch.outputs.shape
        bank_size = None if self.bank is None else len(self.bank.vectors)
        record = {"chance": compute_chance_loss(self.config, view_count, batch_size, bank_size)}
        if self.config.loss == "nt-xent" and self.config.normalize:
            if bank_size is None:
                record["orthogonal"] = metrics.orthogonal_loss(batch_size, self.config.temperature, view_count)
            else:
                record["orthogonal"] = metrics.orthogonal_loss(bank_size, self.config.temperature, 1)
        if self.bank is not None and view_count == 1:  # The positive is the image's entry in the bank.
            return record | metrics.positive_rank(batch.outputs[0], self.bank.vectors[batch.indices])
        return record | metrics.positive_rank(*batch.outputs)

    @override
    def compute_monitor_metrics(self, encoder: Encoder, views: Tensor) -> MetricsRecord:
        return compute_embedding_metrics(encoder, views, self.config.temperature)
