import numpy as np
import pytest
import torch

from twinview import TwinviewError
from twinview.data.factory import load_dataset


@pytest.mark.parametrize(
    ("array", "image_count"),
    [(np.zeros((20, 20, 13)), 1), (torch.zeros(3, 20, 30), 1), (np.zeros((8, 8, 8)), 8), (np.zeros((5, 20, 30)), 5)],
)
def test_load_dataset_distinguishes_image_from_batch(array, image_count):
    assert len(load_dataset(array)) == image_count


@pytest.mark.parametrize("shape", [(3, 20, 20), (20, 30, 13), (20, 20, 30)])
def test_load_dataset_rejects_array_that_could_be_image_or_batch(shape):
    with pytest.raises(TwinviewError, match=r"list\(array\)"):
        load_dataset(np.zeros(shape))
