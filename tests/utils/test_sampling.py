"""Seeded sampling of indices."""

import numpy as np
import pytest

from twinview.utils.sampling import sample_indices


@pytest.mark.parametrize("max_count", [None, 10, 11])
def test_sample_indices_returns_whole_population_without_smaller_limit(max_count):
    assert sorted(sample_indices(10, max_count)) == list(range(10))


def test_sample_indices_keeps_the_draw_that_saved_runs_depend_on():
    assert sample_indices(10, 4).tolist() == [4, 6, 2, 7]


def test_sample_indices_extends_smaller_sample():
    assert sample_indices(100, 20, seed=3)[:5].tolist() == sample_indices(100, 5, seed=3).tolist()


def test_sample_indices_depends_on_seed():
    assert sample_indices(100, 5, seed=1).tolist() != sample_indices(100, 5, seed=2).tolist()


def test_sample_indices_sorts_after_sampling():
    assert sample_indices(10, 4, sort=True).tolist() == [2, 4, 6, 7]


def test_sample_indices_advances_generator_like_permutation():
    generator = np.random.default_rng(1)
    reference_generator = np.random.default_rng(1)
    sample_indices(10, 3, seed=generator)
    reference_generator.permutation(10)
    assert generator.random() == reference_generator.random()
