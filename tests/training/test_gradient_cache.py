import pytest
import torch
from helpers.step_cases import METHOD_CASES, STEP_CASES, VIEW_SIZE, compute_step_tensors, create_step_and_batch
from torch import nn


def create_backbone_without_batch_norm(dropout=0.0):
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Sequential(nn.Upsample(VIEW_SIZE), nn.Flatten()),
        nn.Linear(3 * VIEW_SIZE**2, 20),
        nn.Tanh(),
        nn.Dropout(dropout),
    )


@pytest.fixture(scope="module")
def chunk_image_ids():
    """For each forward pass of a step with two chunks, the first pixel value of each of its images."""
    train_step, batch = create_step_and_batch(chunk_size=7)
    create_views = train_step.eager_functions.create_views
    image_ids = []

    def record_images(pixels, parameters):
        image_ids.append(pixels[:, 0, 0, 0].tolist())
        return create_views(pixels, parameters)

    train_step.compute_gradients(train_step.eager_functions._replace(create_views=record_images), batch)
    return image_ids


@pytest.mark.parametrize("case", ["nt-xent", "three views", "bank", "groups as positives", *METHOD_CASES])
def test_gradient_cache_matches_full_batch_without_batch_norm(case):
    def run_step(chunk_size):
        settings = STEP_CASES[case] | {"head_bn": False, "chunk_size": chunk_size}
        return compute_step_tensors(*create_step_and_batch(backbone=create_backbone_without_batch_norm(), **settings))

    torch.testing.assert_close(run_step(chunk_size=3), run_step(chunk_size=None), atol=1e-6, rtol=1e-5)


def test_gradient_cache_replays_dropout_masks():
    """The gradient matches finite differences only if both passes drop the same units."""

    def run_step(bias_offset):
        backbone = create_backbone_without_batch_norm(dropout=0.5)
        train_step, batch = create_step_and_batch(backbone=backbone, head_bn=False, chunk_size=4)
        train_step.module.encoder.backbone[1].bias.data += bias_offset
        return compute_step_tensors(train_step, batch)

    finite_difference = (run_step(1e-6)["loss"] - run_step(-1e-6)["loss"]) / 2e-6
    assert float(run_step(0)["encoder.backbone.1.bias"].sum()) == pytest.approx(float(finite_difference), rel=1e-4)


def test_gradient_cache_repeats_chunks_in_second_pass(chunk_image_ids):
    assert chunk_image_ids[:2] == chunk_image_ids[2:]


def test_gradient_cache_assigns_views_to_chunks_individually(chunk_image_ids):
    first_chunk, second_chunk = chunk_image_ids[:2]
    assert set(first_chunk) & set(second_chunk), "the views of each image are in one chunk"
    assert sorted(first_chunk) != sorted(second_chunk), "each chunk holds one view of every image"


def test_gradient_cache_updates_running_statistics_once():
    chunked = compute_step_tensors(*create_step_and_batch(chunk_size=7))
    full_batch = compute_step_tensors(*create_step_and_batch())
    prefix = "encoder.backbone.conv_stem.bn."
    assert chunked[prefix + "num_batches_tracked"] == 1
    torch.testing.assert_close(chunked[prefix + "running_mean"], full_batch[prefix + "running_mean"], atol=1e-6, rtol=0)
