from contextlib import closing

import numpy as np
import pytest
import torch
from helpers.synthetic_data import write_smooth_images

import twinview
from twinview.data.decoded_dataset import load_decoded_dataset
from twinview.data.factory import load_dataset
from twinview.data.preprocessing import Preprocessing
from twinview.training.batch_loader import BatchLoader

IMAGE_COUNT = 10
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Images of 24 x 32 pixels."""
    return load_dataset(write_smooth_images(tmp_path_factory.mktemp("images"), IMAGE_COUNT))


@pytest.fixture(scope="module")
def dataset(images):
    return load_decoded_dataset(images, Preprocessing(24, 32, 3))


def load_batch(dataset, step, local_slice):
    with closing(
        BatchLoader(dataset, twinview.Recipe(batch_size=4)).iterate_batches(step, local_slice, CPU)
    ) as batches:
        return next(batches)


def test_get_batch_indices_does_not_repeat_images_within_epoch(dataset):
    loader = BatchLoader(dataset, twinview.Recipe(batch_size=3))
    indices = np.concatenate([loader.get_batch_indices(step) for step in range(loader.steps_per_epoch)])
    assert len(set(indices)) == 9


def test_iterate_batches_depends_only_on_step(dataset):
    with closing(BatchLoader(dataset, twinview.Recipe(batch_size=4)).iterate_batches(0, slice(0, 4), CPU)) as batches:
        expected = [next(batches) for _ in range(4)][-1]
    torch.testing.assert_close(load_batch(dataset, 3, slice(0, 4)), expected, atol=0, rtol=0)


def test_iterate_batches_gives_shard_the_parameters_of_whole_batch(dataset):
    whole_parameters = load_batch(dataset, 0, slice(0, 4)).augmentation_parameters
    expected = {name: values[:, 2:] for name, values in whole_parameters.items()}
    torch.testing.assert_close(load_batch(dataset, 0, slice(2, 4)).augmentation_parameters, expected, atol=0, rtol=0)


@pytest.mark.parametrize(("fit", "center_crop"), [("whole", None), ("crop", 1.0), ("crop", 0.5)])
def test_create_evaluation_views_matches_inference_preprocessing(images, dataset, fit, center_crop):
    indices = np.arange(IMAGE_COUNT)
    loader = BatchLoader(dataset, twinview.Recipe(fit=fit, center_crop=center_crop or 1.0, interpolation="bilinear"))
    preprocessing = Preprocessing(12, 12, 3, center_crop=center_crop, interpolation="bilinear")
    expected = torch.from_numpy(load_decoded_dataset(images, preprocessing)[indices]).permute(0, 3, 1, 2) / 255
    assert (loader.create_evaluation_views(indices, 12) - expected).abs().mean() < 0.01
