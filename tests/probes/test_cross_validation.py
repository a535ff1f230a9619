import numpy as np
from helpers.gaussian_blobs import create_gaussian_blobs

from twinview.probes.cross_validation import cross_validate
from twinview.probes.self_training import NeighborGraph


def find_held_out_indices(features, targets, is_testable):
    graph = NeighborGraph.from_features(features, features[:0])
    held_out = cross_validate(features, targets, np.arange(len(targets)), targets.max() + 1, graph, is_testable)
    return sorted(held_out.indices)


def test_cross_validate_holds_out_each_testable_label_once():
    features, targets = create_gaussian_blobs([15, 15])
    is_testable = np.arange(30) % 3 > 0
    assert find_held_out_indices(features, targets, is_testable) == list(np.flatnonzero(is_testable))


def test_cross_validate_skips_the_only_label_of_a_class():
    features, targets = create_gaussian_blobs([10, 10, 1])
    assert find_held_out_indices(features, targets, np.ones(21, bool)) == list(np.flatnonzero(targets < 2))
