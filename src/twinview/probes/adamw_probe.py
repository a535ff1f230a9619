"""The linear probe of the SimCLR tutorial on STL-10, trained with AdamW."""

import torch
from torch import Tensor
from torch.nn import functional as F

# These are the tutorial's hyperparameters, so that accuracies are comparable with the ones that it reports.
EPOCH_COUNT = 100
BATCH_SIZE = 64
LEARNING_RATE = 1e-3
WEIGHT_DECAY = 1e-3
LR_DECAY_EPOCHS = (60, 80)
LR_DECAY_FACTOR = 0.1


def compute_adamw_probe_logits(
    train_features: Tensor, targets: Tensor, class_count: int, queries: Tensor, seed: int
) -> Tensor:
    """Train the probe and classify `queries`.

    The logits are those of the last epoch. The tutorial instead selects its best epoch on the test set.

    Args:
        train_features: Shape (M, D).
        targets: Their class indices, of shape (M,).
        class_count: The number of classes, K.
        queries: Shape (N, D).
        seed: Seeds the initial weights and the batch order.

    Returns:
        Logits of shape (N, K).
    """
    generator = torch.Generator().manual_seed(seed)
    feature_dim = train_features.shape[1]
    initial_parameters = (2 * torch.rand(class_count, feature_dim + 1, generator=generator) - 1) / feature_dim**0.5
    weight = initial_parameters[:, :-1].to(train_features.device).contiguous().requires_grad_()
    bias = initial_parameters[:, -1].to(train_features.device).contiguous().requires_grad_()
    optimizer = torch.optim.AdamW([weight, bias], lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    with torch.enable_grad():
        for epoch in range(EPOCH_COUNT):
            decay_count = sum(epoch >= decay_epoch for decay_epoch in LR_DECAY_EPOCHS)
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * LR_DECAY_FACTOR**decay_count
            for indices in torch.randperm(len(train_features), generator=generator).split(BATCH_SIZE):
                optimizer.zero_grad()
                F.cross_entropy(F.linear(train_features[indices], weight, bias), targets[indices]).backward()
                optimizer.step()
    return F.linear(queries, weight, bias).detach()
