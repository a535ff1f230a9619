"""An anomaly model that is fast to trace, and a classifier on it whose weights and decision threshold are known."""

from dataclasses import replace

import torch
from helpers.local_timm_models import write_local_timm_model

import twinview
from twinview.data.factory import load_dataset
from twinview.feature_cache import extract_features
from twinview.methods.anomaly_model import fit_anomaly_model
from twinview.models.config import DecisionThreshold

DEFECT_CLASSES = ["defect", "good"]


def fit_shallow_detector(data_directory, working_directory, anomaly_config):
    """Fit an anomaly model on a random transformer of one block."""
    source = twinview.load(write_local_timm_model(working_directory, "test_vit"), "cpu")
    arguments = source.spec.backbone_arguments | {"depth": 1}
    spec = replace(source.spec, backbone_arguments=arguments, anomaly=anomaly_config)
    return fit_anomaly_model(source.clone_with_random_weights(spec), load_dataset(data_directory))


def create_defect_classifier(encoder, directory):
    """Return a classifier on the log anomaly score of `encoder`, which separates the parts in `directory`.

    Its largest logit is always that of "good", so only the decision threshold ever gives "defect".
    """
    features = extract_features(encoder, load_dataset(directory))
    column_index = encoder.embedding_dim - encoder.patch_summary_dim
    log_scores = features.to_tensor()[:, column_index]
    is_defect = torch.tensor(["defect_" in path for path in features.images.paths])
    boundary = (log_scores[is_defect].min() + log_scores[~is_defect].max()) / 2
    slope = 2 / (log_scores.max() - boundary)
    boundary_logit = torch.tensor(-4.0)
    threshold = DecisionThreshold("defect", float(boundary_logit.sigmoid()), target_recall=0.9)
    classifier = encoder.clone_with_config(replace(encoder.spec, classes=DEFECT_CLASSES, decision_threshold=threshold))
    weight = torch.zeros(2, encoder.embedding_dim)
    weight[0, column_index] = slope
    bias = torch.tensor([boundary_logit - slope * boundary, 0])
    classifier.head.load_state_dict({"weight": weight, "bias": bias})
    classifier.fit_ood_detector(features.read_backbone_features(torch.arange(len(features)).numpy()))
    return classifier
