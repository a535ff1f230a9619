"""Real runs with one planted fault each, and what `report` says about them."""

import pytest
import torch
from helpers.synthetic_data import QUICK_SETTINGS

import twinview


@pytest.fixture
def diagnose_settings(labeled_directory, tmp_path):
    """Return a function that pretrains with the given settings, and lists the names of the report's findings."""

    def list_finding_names(**settings):
        # 30 images are too few to measure color invariance, which no run this short would have learned.
        twinview.pretrain(labeled_directory / "test", tmp_path, **QUICK_SETTINGS | {"steps": 12} | settings)
        return [finding["name"] for finding in twinview.report(tmp_path)["findings"]]

    return list_finding_names


def test_report_finds_no_fault_with_default_hyperparameters(diagnose_settings):
    assert diagnose_settings()[0] == "healthy"


def test_report_detects_a_loss_at_chance(diagnose_settings):
    # Views that are pure noise share no information, so no encoder can match them.
    assert diagnose_settings(augment=torch.rand_like) == ["at-chance"]


@pytest.mark.parametrize(
    ("settings", "expected_name"),
    [
        ({"temperature": 0.01}, "temperature-low"),
        ({"temperature": 5.0}, "temperature-high"),
        ({"lr": 20.0}, "rate-high"),
    ],
)
def test_report_detects_a_bad_hyperparameter(diagnose_settings, settings, expected_name):
    assert expected_name in diagnose_settings(**settings)
