import numpy as np

from twinview.ops.graph import find_connected_components, link_equal_keys


def test_link_equal_keys_links_repeats_to_the_first_occurrence():
    assert link_equal_keys(np.array([7, 3, 7, 5, 3, 7])).tolist() == [[2, 0], [4, 1], [5, 0]]


def test_find_connected_components_follows_chains_of_edges():
    assert find_connected_components(5, np.array([[0, 3], [4, 3]])).tolist() == [0, 1, 2, 0, 0]


def test_find_connected_components_isolates_nodes_without_edges():
    assert find_connected_components(3, np.empty((0, 2), int)).tolist() == [0, 1, 2]
