import json
import math

import pytest
import torch
from helpers.random_tensors import create_random_embeddings
from helpers.reference_losses import compute_loss_and_gradient, compute_reference_loss

from twinview import TwinviewError, losses
from twinview.config.schema import LossConfig

# One anchor's similarities: to its positive, and then to five negatives.
SIMILARITIES = torch.tensor([0.7, 0.5, 0.8, -0.2, 0.1, -0.6], dtype=torch.float64)


def compute_nt_xent(embeddings, **options):
    """Return NT-Xent of `embeddings` (V, N, D), and its gradient."""
    return compute_loss_and_gradient(lambda z: losses.nt_xent(*z, **options), embeddings)


def compute_single_anchor_loss(loss_function, **options):
    """Return the loss of `SIMILARITIES`, and its gradient. A bank of basis vectors makes them the anchor's values."""
    bank = losses.MemoryBank(6, 6)
    bank.vectors = torch.eye(6, dtype=torch.float64)
    return compute_loss_and_gradient(
        lambda anchor: loss_function(anchor[None], bank=bank, indices=[0], normalize=False, **options), SIMILARITIES
    )


@pytest.mark.parametrize(
    ("temperature", "normalize", "official_loss", "official_gradient"),
    [
        (0.5, True, 4.460812, [0.012419, -0.394918, -0.140862, 0.547675]),
        (0.1, True, 13.089462, [0.924136, -1.938756, 0.209134, 4.342635]),
        (10, False, 3.296641, [0.009793, 0.035644, -0.074928, 0.069585]),
    ],
)
def test_nt_xent_is_half_of_official_loss(temperature, normalize, official_loss, official_gradient):
    """The values come from objective.py of google-research/simclr, which adds the means of the two views."""
    embeddings = torch.arange(24.0).square().sin().view(2, 3, 4)
    loss, gradient = compute_nt_xent(embeddings, temperature=temperature, normalize=normalize)
    assert 2 * float(loss) == pytest.approx(official_loss, abs=1e-5)
    assert (2 * gradient[0, 0]).tolist() == pytest.approx(official_gradient, abs=1e-5)


def test_nt_xent_matches_shared_official_values(shared_data_directory):
    for case in json.loads((shared_data_directory / "official_values.json").read_text())["nt_xent"]:
        embeddings = torch.tensor(case["z"]).unflatten(0, (2, -1))
        loss, gradient = compute_nt_xent(embeddings, temperature=case["temperature"], normalize=case["normalize"])
        assert float(loss) == pytest.approx(case["loss"], rel=1e-5)
        torch.testing.assert_close(gradient.flatten(0, 1), torch.tensor(case["grad"]), atol=2e-4, rtol=1e-4)


def test_nt_xent_matches_lightly(monkeypatch):
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")
    from lightly.loss import NTXentLoss

    embeddings = create_random_embeddings(2, 20, 8, dtype=torch.float32)
    expected = compute_loss_and_gradient(lambda z: NTXentLoss(0.2)(*z), embeddings)
    torch.testing.assert_close(compute_nt_xent(embeddings, temperature=0.2), expected)


def test_nt_xent_with_three_views_matches_pytorch_metric_learning():
    from pytorch_metric_learning.losses import NTXentLoss

    embeddings = create_random_embeddings(3, 20, 8, dtype=torch.float32)
    labels = torch.arange(20).repeat(3)
    expected = compute_loss_and_gradient(lambda z: NTXentLoss(0.2)(z.flatten(0, 1), labels), embeddings)
    torch.testing.assert_close(compute_nt_xent(embeddings, temperature=0.2), expected)


@pytest.mark.parametrize(
    ("loss_function", "options", "config_fields"),
    [
        (losses.decoupled, {"temperature": 0.3}, {"loss": "decoupled", "temperature": 0.3}),
        (losses.nt_logistic, {"semi_hard": True}, {"loss": "nt-logistic-semi-hard", "temperature": 0.5}),
        (losses.nt_logistic, {}, {"loss": "nt-logistic", "temperature": 0.5}),
        (losses.triplet, {"margin": 0.8}, {"loss": "triplet", "margin": 0.8}),
        (losses.triplet, {"semi_hard": True}, {"loss": "triplet-semi-hard"}),
        (losses.simple, {"weight": 0.1}, {"loss": "simple", "negative_weight": 0.1}),
        (losses.hard, {"k": 3}, {"loss": "hard", "hard_count": 3, "temperature": 0.5}),
        (losses.hard_simple, {"share": 0.4}, {"loss": "hard-simple", "hard_share": 0.4}),
    ],
)
def test_loss_function_with_string_groups_matches_reference(loss_function, options, config_fields):
    embeddings = create_random_embeddings(2, 6, 4)
    expected = compute_reference_loss(embeddings, LossConfig(**config_fields), torch.tensor([0, 0, 1, 2, 2, 3]))
    torch.testing.assert_close(loss_function(*embeddings, groups=["a", "a", "b", "c", "c", "d"], **options), expected)


# The next four tests check the properties of NT-Xent that Wang & Liu derive.


def test_nt_xent_positive_gradient_balances_negative_gradients():
    _, gradient = compute_single_anchor_loss(losses.nt_xent, temperature=0.3)
    assert float(-gradient[0]) == pytest.approx(float(gradient[1:].sum()))


def test_nt_xent_negative_gradients_follow_softmax():
    _, gradient = compute_single_anchor_loss(losses.nt_xent, temperature=0.3)
    torch.testing.assert_close(gradient[1:] / -gradient[0], (SIMILARITIES[1:] / 0.3).softmax(0))


def test_nt_xent_at_low_temperature_is_triplet_loss_on_nearest_negative():
    temperature = 1e-4
    loss, gradient = compute_single_anchor_loss(losses.nt_xent, temperature=temperature)
    assert float(temperature * loss) == pytest.approx(0.8 - 0.7)
    assert (temperature * gradient).tolist() == pytest.approx([-1, 0, 1, 0, 0, 0], abs=1e-9)


def test_nt_xent_at_high_temperature_is_simple_loss():
    temperature = 1e5
    loss, gradient = compute_single_anchor_loss(losses.nt_xent, temperature=temperature)
    simple_loss, simple_gradient = compute_single_anchor_loss(losses.simple)
    scale = temperature * 6 / 5
    assert float(scale * (loss - math.log(6))) == pytest.approx(float(simple_loss), rel=1e-4)
    torch.testing.assert_close(scale * gradient, simple_gradient, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([torch.ones(4, 3), torch.ones(5, 3)], {}, r"\(4, 3\), \(5, 3\)"),
        ([torch.ones(1, 3)] * 2, {}, "no negatives"),
        ([torch.ones(4, 3)], {}, "two or more views"),
        ([torch.ones(4, 3), torch.ones(4, 3), 0.5], {}, "by keyword"),
        ([torch.ones(4, 3)] * 2, {"temperature": 0}, "greater than 0"),
        ([torch.ones(4, 3)] * 2, {"groups": [1, 2]}, r"`groups` of shape \(4,\).*got \(2,\)"),
        ([torch.ones(4, 3)], {"bank": losses.MemoryBank(9, 3)}, r"`indices` of shape \(4,\).*got None"),
        ([torch.ones(4, 3)], {"bank": losses.MemoryBank(9, 5), "indices": range(4)}, r"size=5.*dimension 3"),
    ],
)
def test_nt_xent_rejects_invalid_arguments(arguments, options, message):
    with pytest.raises(TwinviewError, match=message):
        losses.nt_xent(*arguments, **options)
