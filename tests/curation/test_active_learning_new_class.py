import numpy as np
import torch
from helpers.gaussian_blobs import create_gaussian_blobs

from twinview.curation.active_learning import compute_margin_uncertainty, select_representative_indices
from twinview.models.ood_detector import SubspaceOODDetector
from twinview.probes.self_training import NeighborGraph, fit_semi_supervised_probe

UNLABELED_CLASS = 3


def test_uncertainty_sampling_finds_a_rare_class_without_labels():
    features, targets = create_gaussian_blobs([200, 200, 200, 25])
    labeled_indices = np.flatnonzero(targets != UNLABELED_CLASS)[:24]
    unlabeled_indices = np.setdiff1d(np.arange(len(targets)), labeled_indices)
    graph = NeighborGraph.from_features(features[labeled_indices], features)
    probe = fit_semi_supervised_probe(features[labeled_indices], torch.tensor(targets[labeled_indices]), 3, graph)
    is_ood = SubspaceOODDetector.from_features(features[labeled_indices])(features[unlabeled_indices]) > 1
    uncertainty = compute_margin_uncertainty(probe(features[unlabeled_indices]), is_ood)
    order = np.concatenate([labeled_indices, unlabeled_indices])
    picked_indices = order[select_representative_indices(features[order], len(labeled_indices), 3, uncertainty)]
    assert UNLABELED_CLASS in targets[picked_indices]
