"""A direct implementation of every loss, one anchor and one positive at a time, with gradients from autograd."""

import math

import torch
from torch.nn import functional as F


def compute_loss_and_gradient(compute_loss, embeddings):
    """Return `compute_loss(embeddings)` and its gradient with respect to `embeddings`."""
    embeddings = embeddings.clone().requires_grad_()
    loss = compute_loss(embeddings)
    [gradient] = torch.autograd.grad(loss, embeddings)
    return loss.detach(), gradient


def compute_reference_loss(embeddings, config, groups=None, bank_vectors=None, indices=None):
    """Compute what `contrastive_loss` does, for `embeddings` of shape (V, N, D)."""
    view_count, image_count, _ = embeddings.shape
    if config.normalize:
        embeddings = F.normalize(embeddings, dim=-1)
    if groups is None:
        groups = torch.arange(image_count if bank_vectors is None else len(bank_vectors))
    image_groups = groups if bank_vectors is None else groups[indices]
    has_group_positives = config.group_role == "positive"
    has_same_view_negatives = not config.loss.startswith(("nt-logistic", "triplet"))
    batch_keys = [(view, image) for view in range(view_count) for image in range(image_count)]

    loss_sum = embeddings.sum() * 0  # This keeps a graph for autograd even if no anchor has a negative.
    for anchor_view, anchor_image in batch_keys:
        anchor = embeddings[anchor_view, anchor_image]
        anchor_group = image_groups[anchor_image]
        if view_count > 1:
            positives = [
                embeddings[view, image]
                for view, image in batch_keys
                if (view, image) != (anchor_view, anchor_image)
                and (image == anchor_image or (has_group_positives and image_groups[image] == anchor_group))
            ]
        else:
            positives = [
                vector
                for index, vector in enumerate(bank_vectors)
                if index == indices[anchor_image] or (has_group_positives and groups[index] == anchor_group)
            ]
        if bank_vectors is None:
            negatives = [
                embeddings[view, image]
                for view, image in batch_keys
                if image_groups[image] != anchor_group and (has_same_view_negatives or view != anchor_view)
            ]
        else:
            negatives = list(bank_vectors[groups != anchor_group])
        if negatives:
            negative_similarities = torch.stack(negatives) @ anchor
            pair_losses = [_compute_pair_loss(vector @ anchor, negative_similarities, config) for vector in positives]
            loss_sum = loss_sum + sum(pair_losses) / len(pair_losses)
    return loss_sum / len(batch_keys)


def _compute_pair_loss(positive, negatives, config):
    """Return the loss of one positive similarity against a vector of negative similarities."""
    temperature = config.temperature
    if config.loss.startswith("hard"):
        hard_count = config.hard_count or math.ceil(round(config.hard_share * len(negatives), 9))
        negatives = negatives.sort(descending=True).values[:hard_count]
    if config.loss.endswith("semi-hard"):
        negatives = negatives[(negatives < positive) & (negatives > positive - config.margin)].sort().values[-1:]
    negative_count = max(1, len(negatives))
    if config.loss in ("nt-xent", "hard"):
        return -torch.cat([positive[None], negatives]).div(temperature).log_softmax(0)[0]
    if config.loss == "decoupled":
        return -positive / temperature + (negatives / temperature).logsumexp(0)
    if config.loss.endswith("simple"):
        return -positive + (config.negative_weight or 1 / negative_count) * negatives.sum()
    if config.loss.startswith("nt-logistic"):
        return -F.logsigmoid(positive / temperature) - F.logsigmoid(-negatives / temperature).sum() / negative_count
    return (negatives - positive + config.margin).relu().sum() / negative_count
