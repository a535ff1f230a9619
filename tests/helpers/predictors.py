"""Untrained models with a supervised head of each task."""

import torch
from helpers.encoders import create_encoder

from twinview.models.value_mapping import ValueMapping


def create_predictor(task="single-label", classes=("cat", "dog", "fox"), images=None):
    """Create a small model whose predictions vary among `images`, with a detector that is fitted on them."""
    fields = {"classes": list(classes)}
    if task == "regression":
        fields = {"classes": ["value"], "value_mapping": ValueMapping([-9.0, 9.0], [0.0, 1800.0], 0.5)}
    model = create_encoder(image_size=16, task=task, **fields)
    if images is not None:
        features = torch.from_numpy(model.embed(images))
        with torch.no_grad():
            model.head.weight /= model.head(features).std(0)[:, None]
            model.head.bias -= model.head(features).mean(0)
        model.fit_ood_detector(features)
    return model
