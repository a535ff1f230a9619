"""Undirected graphs over sample indices, stored as edge lists."""

import numpy as np

from twinview.utils.typing import Array, IntArray


def link_equal_keys(keys: Array) -> IntArray:
    """Link each repeated key to its first occurrence.

    Args:
        keys: Sortable values of shape (N,).

    Returns:
        Edges of shape (E, 2), each as (index, index of the first equal key). There are no self-loops.
    """
    _, first_indices, key_ids = np.unique(keys, return_index=True, return_inverse=True)
    edges = np.stack([np.arange(len(keys)), first_indices[key_ids]], axis=1)
    return np.asarray(edges[edges[:, 0] != edges[:, 1]])


def find_connected_components(node_count: int, edges: IntArray) -> IntArray:
    """Label each node with its connected component.

    Args:
        node_count: The number of nodes, N.
        edges: Pairs of node indices, of shape (E, 2).

    Returns:
        Component ids of shape (N,), which are equal for nodes that a path joins.
    """
    if not len(edges):
        return np.arange(node_count)
    from scipy.sparse import coo_array, csgraph  # SciPy is slow to import, and most datasets have no edges.

    adjacency = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(node_count, node_count))
    _, component_ids = csgraph.connected_components(adjacency, directed=False)
    return np.asarray(component_ids)
