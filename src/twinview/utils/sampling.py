"""Reproducible random sampling of indices."""

import numpy as np

from twinview.utils.typing import IntArray


def sample_indices(
    population_size: int, max_count: int | None = None, *, seed: int | np.random.Generator = 0, sort: bool = False
) -> IntArray:
    """Sample indices without replacement.

    The sample is a prefix of one seeded permutation, so with the same seed a larger sample contains every smaller one.

    Args:
        population_size: The number of elements to sample from.
        max_count: The sample size. If it is None or exceeds `population_size`, every index is returned.
        seed: A seed, or a generator to draw from.
        sort: Whether to return the sample in ascending order instead of random order.

    Returns:
        Distinct indices in [0, population_size), of shape (min(max_count, population_size),).
    """
    indices = np.random.default_rng(seed).permutation(population_size)[:max_count]
    return np.sort(indices) if sort else indices
